/* Devices and their properties. */
#include "internal.h"

#include <stddef.h>

#if CUDA_MAJOR >= 13
#define UNTIL_12(fields)
#define SINCE_13(fields) fields
enum { PROPERTIES_BYTES = 1008 };
#else
#define UNTIL_12(fields) fields
#define SINCE_13(fields)
enum { PROPERTIES_BYTES = 1032 };
#endif

/* How cudaDeviceProp begins. */
typedef struct {
	char name[256], uuid[16], luid[8];
	unsigned luid_mask;
	size_t memory;
} identity;

enum { ATTRIBUTES = 160 };

static size_t put(char *out, size_t offset, const void *value, size_t size) {
	offset = (offset + size - 1) / size * size;
	memcpy(out + offset, value, size);
	return offset + size;
}

cudaError_t cudaGetDeviceProperties(char *out, int device) {
	NOT_NULL(out);
	int attributes[ATTRIBUTES];
	memset(out, 0, PROPERTIES_BYTES);
	TRY(CALL(Describe, (word)out, (word)attributes, device));
	size_t offset = sizeof(identity);
#define INT(attribute) offset = put(out, offset, &attributes[attribute], sizeof(int));
#define SIZE(attribute) offset = put(out, offset, &(size_t){attributes[attribute]}, sizeof(size_t));
#include "properties.def"
	return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(word count) {
	load_nvrtc();
	return CALL(Count, count);
}

cudaError_t cudaGetDevice(int *device) { return device && (*device = tutti_private_device()) >= 0 ? cudaSuccess : CALL(GetDevice, (word)device); }
cudaError_t cudaSetDevice(int device) { return CALL(SetDevice, device); }
cudaError_t cudaDeviceGetAttribute(word value, int attribute, int device) { return CALL(Attribute, value, attribute, device); }
cudaError_t cudaDeviceSynchronize(void) { return CALL(SyncDevice, 0); }
cudaError_t cudaDeviceReset(void) { return CALL(Reset, 0); }
cudaError_t cudaSetDeviceFlags(unsigned flags) { return CALL(SetDeviceFlags, flags); }
cudaError_t cudaGetDeviceFlags(word flags) { return CALL(DeviceFlags, flags); }
cudaError_t cudaDriverGetVersion(word version) { return CALL(DriverVersion, version); }

cudaError_t cudaRuntimeGetVersion(int *version) {
	NOT_NULL(version);
	*version = CUDA_MAJOR * 1000;
	return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char *text, int room, int device) {
	enum { BUS = 33, SLOT = 34, DOMAIN = 50 };
	NOT_NULL(text);
	int a[ATTRIBUTES];
	TRY(CALL(Describe, (word)&(identity){.memory = 0}, (word)a, device));
	int length = snprintf(text, room > 0 ? room : 0, "%04X:%02X:%02X.0", a[DOMAIN], a[BUS], a[SLOT]);
	return length < room ? cudaSuccess : FAIL(cudaErrorInvalidValue, "the address needs %d bytes, not %d", length + 1, room);
}

/* A stream is ordinary or urgent. */
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
	if (least) *least = 0;
	if (greatest) *greatest = -1;
	return cudaSuccess;
}

cudaError_t check_devices(const char *function, int a, int b) {
	TRY(forward(function, RUNTIME_CALL(Attribute, (word)&(int){0}, 1, a)));
	return forward(function, RUNTIME_CALL(Attribute, (word)&(int){0}, 1, b));
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
	NOT_NULL(can);
	*can = 0;
	return check_devices(__func__, device, peer);
}

/* As in CUDA with no profiler attached. */
cudaError_t cudaProfilerStart(void) { return cudaSuccess; }
cudaError_t cudaProfilerStop(void) { return cudaSuccess; }

#if CUDA_MAJOR < 13
cudaError_t cudaGetDeviceProperties_v2(char *out, int device) { return cudaGetDeviceProperties(out, device); }
cudaError_t cudaThreadSynchronize(void) { return cudaDeviceSynchronize(); }
cudaError_t cudaThreadExit(void) { return cudaDeviceReset(); }
#endif

/* It only fills a struct, and has no way to fail. The functions that take one are refused. */
typedef struct { int x, y, z, w, kind; } channel_format;
channel_format cudaCreateChannelDesc(int x, int y, int z, int w, int kind) { return (channel_format){x, y, z, w, kind}; }
