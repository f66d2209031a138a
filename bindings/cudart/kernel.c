/* Launching kernels, and asking about them. */
#include "internal.h"

#define FIND_KERNEL(host) \
	word kernel;      \
	TRY(find_symbol(__func__, host, 1, &kernel))

/* What stands between <<< and >>>. The arguments that follow may launch kernels of their own. */
typedef struct { dim3 blocks, threads; size_t shared_bytes; word stream; } shape;
static _Thread_local shape pushed[32];
static _Thread_local size_t depth;

unsigned __cudaPushCallConfiguration(dim3 blocks, dim3 threads, size_t shared_bytes, word stream) {
	if (depth == sizeof pushed / sizeof *pushed) return FAIL(cudaErrorNotSupported, "launches are nested more than %zu deep", depth);
	pushed[depth++] = (shape){blocks, threads, shared_bytes, stream};
	return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *blocks, dim3 *threads, size_t *shared_bytes, word *stream) {
	if (depth == 0) return FAIL(cudaErrorMissingConfiguration, "a kernel was called without <<< >>>");
	const shape *s = &pushed[--depth];
	*blocks = s->blocks, *threads = s->threads, *shared_bytes = s->shared_bytes, *stream = s->stream;
	return cudaSuccess;
}

static cudaError_t launch(const char *function, const void *host, shape s, word arguments, launch_options o) {
	/* The error for a shape that the GPU cannot run. */
	const word bad_shape = CUDA_MAJOR < 13 ? cudaErrorInvalidConfiguration : cudaErrorInvalidValue;
	word kernel;
	TRY(find_symbol(function, host, 1, &kernel));
	return forward(function, RUNTIME_CALL(Launch, kernel, s.stream, arguments, s.blocks.x, s.blocks.y, s.blocks.z,
							    s.threads.x, s.threads.y, s.threads.z, s.shared_bytes, o.cooperative, bad_shape,
							    o.cluster[0], o.cluster[1], o.cluster[2]));
}

#define LAUNCHER(name, together)                                                                                       \
	ON_STREAM(name, (const void *host, dim3 blocks, dim3 threads, word arguments, size_t shared_bytes, word stream), \
		  return launch(__func__, host, (shape){blocks, threads, shared_bytes, STREAM(stream)}, arguments, (launch_options){.cooperative = together});)

LAUNCHER(cudaLaunchKernel, 0)
LAUNCHER(__cudaLaunchKernel, 0)
LAUNCHER(cudaLaunchCooperativeKernel, 1)

/* A cudaKernel_t is the kernel's address on the host, so each serves in the place of the other. */
cudaError_t __cudaGetKernel(const void **handle, const void *host) {
	*handle = host;
	return cudaSuccess;
}

cudaError_t cudaGetKernel(const void **handle, const void *host) {
	NOT_NULL(handle);
	FIND_KERNEL(host);
	return __cudaGetKernel(handle, host);
}

typedef struct { shape shape; const launch_attribute *attributes; unsigned count; } launch_config;

static cudaError_t launch_with(const char *function, const launch_config *config, const void *host, word arguments, word implied) {
	if (!config || (config->count && !config->attributes)) return fail(function, cudaErrorInvalidValue, "the configuration, or its list, is NULL");
	launch_options o = read_launch_attributes(config->attributes, config->count);
	if (o.refused) return fail(function, cudaErrorNotSupported, "launch attribute %d is not supported on a remote GPU", o.refused);
	shape s = config->shape;
	s.stream = STREAM(s.stream);
	return launch(function, host, s, arguments, o);
}

ON_STREAM(cudaLaunchKernelExC, (const launch_config *config, const void *host, word arguments),
	  return launch_with(__func__, config, host, arguments, implied);)

typedef struct {
	size_t shared_bytes, constant_bytes, local_bytes;
	int others[11]; /* the most threads, and then the driver's attributes 4 to 13 */
	int cluster_policy, large_clusters;
	int reserved[16];
} kernel_attributes;

cudaError_t cudaFuncGetAttributes(kernel_attributes *out, const void *host) {
	NOT_NULL(out);
	FIND_KERNEL(host);
	int a[16];
	TRY(CALL(KernelAttributes, (word)a, kernel));
	*out = (kernel_attributes){a[1], a[2], a[3], {a[0]}, .cluster_policy = a[15], .large_clusters = a[14]};
	memcpy(out->others + 1, a + 4, sizeof out->others - sizeof *a);
	return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void *host, int attribute, int value) {
	FIND_KERNEL(host);
	return CALL(SetKernelAttribute, kernel, attribute, value);
}

/* CUDA too is free to pass over this preference. */
cudaError_t cudaFuncSetCacheConfig(const void *host, unsigned preference) {
	FIND_KERNEL(host);
	return preference <= 3 ? cudaSuccess : FAIL(cudaErrorInvalidValue, "there is no cache preference %u", preference);
}

cudaError_t cudaFuncGetName(const char **name, const void *host) {
	NOT_NULL(name);
	FIND_KERNEL(host);
	*name = ((const symbol *)kernel)->name;
	return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(word blocks, const void *host, int threads, size_t shared_bytes) {
	FIND_KERNEL(host);
	return CALL(Occupancy, blocks, kernel, threads, shared_bytes);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(word blocks, const void *host, int threads, size_t shared_bytes, unsigned flags) {
	if (flags) return FAIL(cudaErrorNotSupported, "flags are not supported on a remote GPU");
	return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, host, threads, shared_bytes);
}
