/* What NCCL's interface leaves to CUDA to say: the current device, and where a pointer points. */
#include "internal.h"

#include <dlfcn.h>

static struct {
	int present;
	int (*cuInit)(unsigned);
	int (*cuCtxGetDevice)(int *);
	int (*cuPointerGetAttributes)(unsigned, const int *, void **, const void *);
	int (*cuDevicePrimaryCtxRetain)(void **, int);
	int (*cuCtxPushCurrent_v2)(void *);
	int (*cuCtxPopCurrent_v2)(void **);
	int (*cuEventCreate)(void **, unsigned);
	int (*cuEventRecord)(void *, cudaStream_t);
	int (*cuStreamWaitEvent)(cudaStream_t, void *, unsigned);
	int (*cuEventDestroy_v2)(void *);
} cuda;

/* Constants of cuda.h. */
enum { MEMORY_TYPE = 2, DEVICE_ORDINAL = 9, HOST_MEMORY = 1, NO_TIMING = 2 };

static void load(void) {
	void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
#define FIND(name) (cuda.name = dlsym(library, #name))
	cuda.present = library && FIND(cuInit) && FIND(cuCtxGetDevice) && FIND(cuPointerGetAttributes) &&
		       FIND(cuDevicePrimaryCtxRetain) && FIND(cuCtxPushCurrent_v2) && FIND(cuCtxPopCurrent_v2) &&
		       FIND(cuEventCreate) && FIND(cuEventRecord) && FIND(cuStreamWaitEvent) && FIND(cuEventDestroy_v2);
}

static int has_driver(void) {
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	pthread_once(&once, load);
	return cuda.present;
}

int has_gpu(void) { return has_driver() && cuda.cuInit(0) == 0; }

int current_device(void) {
	int device;
	return has_driver() && cuda.cuCtxGetDevice(&device) == 0 ? device : 0;
}

/* Pinned host memory counts as the GPU's, since calls on it are ordered on the stream too. */
tutti_place place_of(const void *memory, int device, cudaStream_t stream) {
	int type = 0, owner = 0;
	if (has_driver()) cuda.cuPointerGetAttributes(2, (int[]){MEMORY_TYPE, DEVICE_ORDINAL}, (void *[]){&type, &owner}, memory);
	if (type == 0) return (tutti_place){0};
	return (tutti_place){1, type == HOST_MEMORY ? device : owner, stream};
}

ncclResult_t follow(int device, cudaStream_t later, cudaStream_t earlier) {
	void *context, *event;
	int error = cuda.cuDevicePrimaryCtxRetain(&context, device);
	if (!error && !(error = cuda.cuCtxPushCurrent_v2(context))) {
		if (!(error = cuda.cuEventCreate(&event, NO_TIMING))) {
			if (!(error = cuda.cuEventRecord(event, earlier))) error = cuda.cuStreamWaitEvent(later, event, 0);
			cuda.cuEventDestroy_v2(event);
		}
		cuda.cuCtxPopCurrent_v2(&context);
	}
	return error ? fail(ncclUnhandledCudaError, "ordering the streams of a group: CUDA error %d", error) : ncclSuccess;
}
