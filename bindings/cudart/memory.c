/* Allocating, copying and filling. */
#include "internal.h"

cudaError_t cudaMalloc(word memory, size_t bytes) { return CALL(Malloc, memory, bytes); }
cudaError_t cudaFree(word memory) { return CALL(Free, memory); }
cudaError_t cudaMemGetInfo(word free, word total) { return CALL(MemoryInfo, free, total); }

cudaError_t cudaMallocPitch(word memory, size_t *pitch, size_t width, size_t height) {
	NOT_NULL(pitch);
	size_t bytes;
	*pitch = (width + 511) & ~(size_t)511;
	if (*pitch < width || __builtin_mul_overflow(*pitch, height, &bytes)) bytes = SIZE_MAX;
	return CALL(Malloc, memory, bytes);
}

ON_STREAM(cudaMallocAsync, (word memory, size_t bytes, word stream), return CALL(MallocOnStream, memory, bytes, STREAM(stream));)
ON_STREAM(cudaFreeAsync, (word memory, word stream), return CALL(FreeOnStream, memory, STREAM(stream));)

cudaError_t cudaMallocHost(word memory, size_t bytes) { return CALL(HostAlloc, memory, bytes, 0); }
cudaError_t cudaHostAlloc(word memory, size_t bytes, unsigned flags) { return CALL(HostAlloc, memory, bytes, flags); }
cudaError_t cudaFreeHost(word memory) { return CALL(HostFree, memory); }
cudaError_t cudaHostRegister(word memory, size_t bytes, unsigned flags) { return CALL(HostRegister, memory, bytes, flags); }
cudaError_t cudaHostUnregister(word memory) { return CALL(HostUnregister, memory); }
cudaError_t cudaHostGetFlags(word flags, word memory) { return CALL(HostFlags, flags, memory); }

cudaError_t cudaHostGetDevicePointer(word address, word memory, unsigned flags) {
	return flags ? FAIL(cudaErrorInvalidValue, "the flags must be 0") : CALL(HostAddress, address, memory);
}

typedef struct {
	int type, device;
	word on_device, on_host;
#if CUDA_MAJOR >= 13
	long reserved[8];
#endif
} pointer_attributes;

cudaError_t cudaPointerGetAttributes(pointer_attributes *out, word memory) {
	NOT_NULL(out);
	*out = (pointer_attributes){0};
	return CALL(Pointer, (word)out, memory);
}

enum { QUEUE, WAIT };
#define COPY(dst, dst_pitch, src, src_pitch, width, rows, kind, stream, how) \
	return CALL(Copy, dst, dst_pitch, src, src_pitch, width, rows, kind, stream, how);
#define COPY_ROW(dst, src, bytes, kind, stream, how) COPY(dst, bytes, src, bytes, bytes, 1, kind, stream, how)

ON_DEFAULT_STREAM(cudaMemcpy, (word dst, word src, size_t bytes, int kind), COPY_ROW(dst, src, bytes, kind, implied, WAIT))
ON_STREAM(cudaMemcpyAsync, (word dst, word src, size_t bytes, int kind, word stream), COPY_ROW(dst, src, bytes, kind, STREAM(stream), QUEUE))
ON_DEFAULT_STREAM(cudaMemcpy2D, (word dst, size_t dst_pitch, word src, size_t src_pitch, size_t width, size_t rows, int kind),
		  COPY(dst, dst_pitch, src, src_pitch, width, rows, kind, implied, WAIT))
ON_STREAM(cudaMemcpy2DAsync, (word dst, size_t dst_pitch, word src, size_t src_pitch, size_t width, size_t rows, int kind, word stream),
	  COPY(dst, dst_pitch, src, src_pitch, width, rows, kind, STREAM(stream), QUEUE))

enum { HOST_TO_DEVICE = 1, DEVICE_TO_HOST, DEVICE_TO_DEVICE, INFERRED };

/* An address says which GPU it is on, so the numbers need only exist. */
cudaError_t cudaMemcpyPeer(word dst, int dst_device, word src, int src_device, size_t bytes) {
	TRY(check_devices(__func__, dst_device, src_device));
	COPY_ROW(dst, src, bytes, DEVICE_TO_DEVICE, LEGACY_STREAM, WAIT)
}

cudaError_t cudaMemcpyPeerAsync(word dst, int dst_device, word src, int src_device, size_t bytes, word stream) {
	TRY(check_devices(__func__, dst_device, src_device));
	COPY_ROW(dst, src, bytes, DEVICE_TO_DEVICE, stream, QUEUE)
}

#define FILL(dst, pitch, value, width, rows, stream, how) return CALL(Fill, dst, pitch, value, width, rows, stream, how);

ON_DEFAULT_STREAM(cudaMemset, (word dst, int value, size_t bytes), FILL(dst, bytes, value, bytes, 1, implied, WAIT))
ON_STREAM(cudaMemsetAsync, (word dst, int value, size_t bytes, word stream), FILL(dst, bytes, value, bytes, 1, STREAM(stream), QUEUE))
ON_DEFAULT_STREAM(cudaMemset2D, (word dst, size_t pitch, int value, size_t width, size_t rows), FILL(dst, pitch, value, width, rows, implied, WAIT))
ON_STREAM(cudaMemset2DAsync, (word dst, size_t pitch, int value, size_t width, size_t rows, word stream),
	  FILL(dst, pitch, value, width, rows, STREAM(stream), QUEUE))

static cudaError_t locate(const char *function, const void *host, word *address, size_t *bytes) {
	word variable, found[2];
	if (!address || !bytes) return fail(function, cudaErrorInvalidValue, "the place for the answer is NULL");
	TRY(find_symbol(function, host, 0, &variable));
	TRY(forward(function, RUNTIME_CALL(Variable, (word)found, variable)));
	*address = found[0], *bytes = found[1];
	return cudaSuccess;
}

cudaError_t cudaGetSymbolAddress(word *address, const void *host) { return locate(__func__, host, address, &(size_t){0}); }
cudaError_t cudaGetSymbolSize(size_t *bytes, const void *host) { return locate(__func__, host, &(word){0}, bytes); }

/* Finds the part of a variable that a copy reads or writes; with_host is the kind of such a copy that involves the host. */
static cudaError_t part_of(const char *function, const void *host, size_t offset, size_t bytes, int kind, int with_host, word *address) {
	size_t size;
	TRY(locate(function, host, address, &size));
	if (offset > size || bytes > size - offset)
		return fail(function, cudaErrorInvalidValue, "%zu bytes at offset %zu do not lie in a variable of %zu", bytes, offset, size);
	if (kind != with_host && kind != DEVICE_TO_DEVICE && kind != INFERRED)
		return fail(function, cudaErrorInvalidMemcpyDirection, "a copy of kind %d has no GPU at the variable's end", kind);
	*address += offset;
	return cudaSuccess;
}

#define TO_VARIABLE(stream, how)                                                \
	word dst;                                                               \
	TRY(part_of(__func__, host, offset, bytes, kind, HOST_TO_DEVICE, &dst)); \
	COPY_ROW(dst, src, bytes, kind, stream, how)
#define FROM_VARIABLE(stream, how)                                              \
	word src;                                                               \
	TRY(part_of(__func__, host, offset, bytes, kind, DEVICE_TO_HOST, &src)); \
	COPY_ROW(dst, src, bytes, kind, stream, how)

ON_DEFAULT_STREAM(cudaMemcpyToSymbol, (const void *host, word src, size_t bytes, size_t offset, int kind), TO_VARIABLE(implied, WAIT))
ON_DEFAULT_STREAM(cudaMemcpyFromSymbol, (word dst, const void *host, size_t bytes, size_t offset, int kind), FROM_VARIABLE(implied, WAIT))
ON_STREAM(cudaMemcpyToSymbolAsync, (const void *host, word src, size_t bytes, size_t offset, int kind, word stream), TO_VARIABLE(STREAM(stream), QUEUE))
ON_STREAM(cudaMemcpyFromSymbolAsync, (word dst, const void *host, size_t bytes, size_t offset, int kind, word stream), FROM_VARIABLE(STREAM(stream), QUEUE))
