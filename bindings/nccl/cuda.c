/* What NCCL's interface leaves to CUDA to say: the current device, and where a pointer points. The driver says
 * it, or for a remote GPU the runtime that libcudart has in the Go core. */
#include "internal.h"

#include <dlfcn.h>

static struct {
	int present, remote;
	int (*cuInit)(unsigned);
	int (*cuDeviceGetCount)(int *);
	int (*cuCtxGetDevice)(int *);
	int (*cuPointerGetAttributes)(unsigned, const int *, void **, const void *);
	int (*cuDevicePrimaryCtxRetain)(void **, int);
	int (*cuCtxPushCurrent_v2)(void *);
	int (*cuCtxPopCurrent_v2)(void **);
	int (*cuEventCreate)(void **, unsigned);
	int (*cuEventRecord)(void *, cudaStream_t);
	int (*cuStreamIsCapturing)(cudaStream_t, int *);
	int (*cuStreamWaitEvent)(cudaStream_t, void *, unsigned);
	int (*cuEventDestroy_v2)(void *);
} cuda;

/* Constants of cuda.h. */
enum { MEMORY_TYPE = 2, DEVICE_ORDINAL = 9, HOST_MEMORY = 1, NO_TIMING = 2, LEGACY_STREAM = 1, PER_THREAD_STREAM = 2 };

static void load(void) {
	const char *server = getenv("TUTTI_GPU");
	if ((cuda.remote = server && *server)) return;
	void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
#define FIND(name) (cuda.name = dlsym(library, #name))
	cuda.present = library && FIND(cuInit) && FIND(cuDeviceGetCount) && FIND(cuCtxGetDevice) && FIND(cuPointerGetAttributes) &&
		       FIND(cuDevicePrimaryCtxRetain) && FIND(cuCtxPushCurrent_v2) && FIND(cuCtxPopCurrent_v2) && FIND(cuStreamIsCapturing) &&
		       FIND(cuEventCreate) && FIND(cuEventRecord) && FIND(cuStreamWaitEvent) && FIND(cuEventDestroy_v2);
}

static int has_driver(void) {
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	pthread_once(&once, load);
	return cuda.present;
}

static int is_remote(void) { return !has_driver() && cuda.remote; }

static int ask(const runtime_call *call) {
	int error;
	return tutti_private_runtime(call, &error) != TUTTI_OK || error;
}

#define ASK(name, ...) ask(RUNTIME_CALL(name, __VA_ARGS__))
#define WORD(pointer) ((uintptr_t)(pointer))

static ncclResult_t outcome(int failed) { return failed ? fail(ncclUnhandledCudaError, "%s", tutti_error() + strlen("tutti: ")) : ncclSuccess; }

/* A server that cannot be reached counts as a GPU, so that using it says what is wrong. */
int count_devices(void) {
	int count = 0;
	if (is_remote()) return ASK(Count, WORD(&count)) ? 1 : count;
	return has_driver() && cuda.cuInit(0) == 0 && cuda.cuDeviceGetCount(&count) == 0 ? count : 0;
}

int current_device(void) {
	int device;
	if (is_remote()) return ASK(GetDevice, WORD(&device)) ? 0 : device;
	return has_driver() && cuda.cuCtxGetDevice(&device) == 0 ? device : 0;
}

static int is_captured(cudaStream_t stream) {
	int status;
	return has_driver() && WORD(stream) > PER_THREAD_STREAM && cuda.cuStreamIsCapturing(stream, &status) == 0 && status;
}

/* Pinned host memory counts as the GPU's, since calls on it are ordered on the stream too. So does all memory in a capture,
 * since the driver knows of what a graph allocates only from its launch on. */
tutti_place place_of(const void *memory, int device, cudaStream_t stream) {
	tutti_place place = {0};
	if (is_remote()) return ASK(Place, WORD(&place), WORD(memory), device, WORD(stream)) ? (tutti_place){1, device, stream} : place;
	int type = 0, owner = 0;
	if (has_driver()) cuda.cuPointerGetAttributes(2, (int[]){MEMORY_TYPE, DEVICE_ORDINAL}, (void *[]){&type, &owner}, memory);
	if (type == 0) return is_captured(stream) ? (tutti_place){1, device, stream} : place;
	/* Another thread may queue the call. The legacy stream is ordered with the caller's own, both ways. */
	if (WORD(stream) == PER_THREAD_STREAM) stream = (cudaStream_t)LEGACY_STREAM;
	return (tutti_place){1, type == HOST_MEMORY ? device : owner, stream};
}

ncclResult_t follow(int device, cudaStream_t later, cudaStream_t earlier) {
	if (is_remote()) return outcome(ASK(Follow, device, WORD(later), WORD(earlier)));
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

int can_capture(const tutti_place *place) {
	int status;
	return is_remote() && WORD(place->stream) > LEGACY_STREAM && !ASK(CaptureStatus, WORD(&status), 0, WORD(place->stream)) && status;
}

ncclResult_t capture(const tutti_place *place, runtime_replay replay, const void *data, size_t bytes) {
	return outcome(ASK(CaptureCall, WORD(place->stream), WORD(replay), WORD(data), bytes));
}
