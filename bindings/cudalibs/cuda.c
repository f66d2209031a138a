/* The part of the driver's interface with which programs load and launch code at run time.
 *
 * There are only primary contexts. A thread's current one is that of its current device in the runtime. */
#include "internal.h"

static const statuses own = {.invalid = INVALID_VALUE, .unsupported = NOT_SUPPORTED, .failed = 999};

#include "cuda.def"

static int describe_error(int error, const char **out, int in_words) {
	static const struct { int number; const char *name, *text; } errors[] = {
#define E(number, name, text) {number, "CUDA_" #name, text},
		E(0, SUCCESS, "no error")
		E(1, ERROR_INVALID_VALUE, "invalid argument")
		E(2, ERROR_OUT_OF_MEMORY, "out of memory")
		E(3, ERROR_NOT_INITIALIZED, "initialization error")
		E(46, ERROR_DEVICE_UNAVAILABLE, "the GPU server has been lost")
		E(100, ERROR_NO_DEVICE, "the GPU server cannot be used")
		E(101, ERROR_INVALID_DEVICE, "invalid device ordinal")
		E(200, ERROR_INVALID_IMAGE, "device kernel image is invalid")
		E(201, ERROR_INVALID_CONTEXT, "invalid device context")
		E(209, ERROR_NO_BINARY_FOR_GPU, "no kernel image is available for the device")
		E(218, ERROR_INVALID_PTX, "the PTX cannot be compiled")
		E(301, ERROR_FILE_NOT_FOUND, "file not found")
		E(400, ERROR_INVALID_HANDLE, "invalid resource handle")
		E(500, ERROR_NOT_FOUND, "named symbol not found")
		E(700, ERROR_ILLEGAL_ADDRESS, "an illegal memory access was encountered")
		E(710, ERROR_ASSERT, "device-side assert triggered")
		E(719, ERROR_LAUNCH_FAILED, "unspecified launch failure")
		E(801, ERROR_NOT_SUPPORTED, "operation not supported")
		E(999, ERROR_UNKNOWN, "an error that tutti has printed the reason for")
	};
	NOT_NULL(out);
	size_t i = 0;
	while (i + 1 < sizeof errors / sizeof *errors && errors[i].number != error) i++;
	*out = in_words ? errors[i].text : errors[i].name;
	return SUCCESS;
}

int cuGetErrorName(int error, const char **name) { return describe_error(error, name, 0); }
int cuGetErrorString(int error, const char **text) { return describe_error(error, text, 1); }

int cuInit(unsigned flags) { return flags ? FAIL(INVALID_VALUE, "the flags must be 0") : CALL(Count, (word)&(int){0}); }
int cuDriverGetVersion(word version) { return CALL(DriverVersion, version); }
int cuDeviceGetCount(word count) { return CALL(Count, count); }
int cuDeviceGetAttribute(word value, int attribute, int device) { return CALL(Attribute, value, attribute, device); }

int cuDeviceGet(int *device, int ordinal) {
	NOT_NULL(device);
	TRY(CALL(Attribute, (word)&(int){0}, 1, ordinal));
	*device = ordinal;
	return SUCCESS;
}

/* A context's handle is its device's number, counted from here. */
enum { FIRST_CONTEXT = 0x1000, CONTEXTS = 0x1000 };

int cuDevicePrimaryCtxRetain(word *context, int device) {
	NOT_NULL(context);
	TRY(cuDeviceGet(&device, device));
	*context = FIRST_CONTEXT + device;
	return SUCCESS;
}

int cuDevicePrimaryCtxRelease_v2(int device) { return cuDeviceGet(&device, device); }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
	NOT_NULL(flags);
	NOT_NULL(active);
	static _Atomic int latest = -1; /* a device that is open, as it stays */
	_Bool open = device >= 0 && device == latest;
	if (!open) TRY(CALL(IsOpen, (word)&open, device));
	if (open) latest = device;
	*flags = 0, *active = open;
	return SUCCESS;
}

int cuCtxGetDevice(word device) { return CALL(GetDevice, device); }
int cuCtxSynchronize(void) { return CALL(SyncDevice, 0); }

int cuCtxGetCurrent(word *context) {
	NOT_NULL(context);
	int device = tutti_private_device();
	if (device < 0) TRY(CALL(GetDevice, (word)&device));
	*context = FIRST_CONTEXT + device;
	return SUCCESS;
}

int cuCtxSetCurrent(word context) {
	if (!context) return SUCCESS;
	return context - FIRST_CONTEXT < CONTEXTS ? CALL(SetDevice, context - FIRST_CONTEXT) : FAIL(INVALID_CONTEXT, "%#zx is no context", context);
}

int cuPointerGetAttribute(void *value, int attribute, word pointer) {
	enum { MEMORY_TYPE = 2, DEVICE_POINTER = 3, DEVICE_ORDINAL = 9 };
	NOT_NULL(value);
	struct { int kind, device; word on_device, on_host; } info;
	TRY(CALL(Pointer, (word)&info, pointer));
	if (info.kind == 0) return INVALID_VALUE; /* which is how programs tell ordinary memory */
	if (attribute == MEMORY_TYPE) *(int *)value = info.kind;
	else if (attribute == DEVICE_POINTER) *(word *)value = info.on_device;
	else if (attribute == DEVICE_ORDINAL) *(int *)value = info.device;
	else return FAIL(NOT_SUPPORTED, "a remote GPU does not support pointer attribute %d", attribute);
	return SUCCESS;
}

int cuModuleLoad(word module, word path) { return CALL(LoadFile, module, path); }
int cuModuleLoadData(word module, word image) { return CALL(LoadImage, module, image); }
int cuModuleUnload(word module) { return CALL(Unload, module); }
int cuModuleGetFunction(word function, word module, word name) { return CALL(Function, function, module, name); }

int cuModuleLoadDataEx(word module, word image, unsigned options) {
	return options ? FAIL(NOT_SUPPORTED, "a remote GPU does not support options for the compiler") : CALL(LoadImage, module, image);
}

int cuFuncGetAttribute(word value, int attribute, word function) {
	NOT_NULL(value);
	return CALL(FunctionAttribute, value, function, attribute);
}

int cuFuncSetAttribute(word function, int attribute, int value) { return CALL(SetFunctionAttribute, function, attribute, value); }

/* CUDA too is free to pass over this preference. */
int cuFuncSetCacheConfig(word function, unsigned preference) {
	return preference <= 3 ? CALL(FunctionAttribute, (word)&(int){0}, function, 0) : FAIL(INVALID_VALUE, "there is no cache preference %u", preference);
}

int cuOccupancyMaxActiveBlocksPerMultiprocessor(word blocks, word function, int threads, size_t shared_bytes) {
	return CALL(FunctionOccupancy, blocks, function, threads, shared_bytes);
}

typedef struct {
	unsigned blocks[3], threads[3], shared_bytes;
	word stream;
	const launch_attribute *attributes;
	unsigned count;
} launch_config;

static int launch(const char *caller, const launch_config *c, word function, word arguments, const word *extra) {
	enum { END, BUFFER, BUFFER_SIZE };
	if (!c || (c->count && !c->attributes)) return fail(caller, INVALID_VALUE, "the configuration, or its list, is NULL");
	launch_options o = read_launch_attributes(c->attributes, c->count);
	if (o.refused) return fail(caller, NOT_SUPPORTED, "launch attribute %d is not supported on a remote GPU", o.refused);
	word buffer = 0, bytes = 0;
	for (; extra && extra[0] != END; extra += 2) {
		if (extra[0] == BUFFER) buffer = extra[1];
		else if (extra[0] == BUFFER_SIZE && extra[1]) bytes = *(const size_t *)extra[1];
		else return fail(caller, INVALID_VALUE, "the extra options make no sense");
	}
	return forward(caller, RUNTIME_CALL(LaunchFunction, function, c->stream, arguments, c->blocks[0], c->blocks[1], c->blocks[2],
					    c->threads[0], c->threads[1], c->threads[2], c->shared_bytes, o.cooperative, INVALID_VALUE,
					    o.cluster[0], o.cluster[1], o.cluster[2], buffer, buffer ? bytes : 0));
}

int cuLaunchKernelEx(const launch_config *config, word function, word arguments, const word *extra) {
	return launch(__func__, config, function, arguments, extra);
}

#define SHAPE unsigned bx, unsigned by, unsigned bz, unsigned tx, unsigned ty, unsigned tz, unsigned shared_bytes, word stream
#define CONFIG(attributes, count) (&(launch_config){{bx, by, bz}, {tx, ty, tz}, shared_bytes, stream, attributes, count})

int cuLaunchKernel(word function, SHAPE, word arguments, const word *extra) { return launch(__func__, CONFIG(NULL, 0), function, arguments, extra); }

int cuLaunchCooperativeKernel(word function, SHAPE, word arguments) {
	static const launch_attribute cooperative = {.id = LAUNCH_COOPERATIVE, .values = {1}};
	return launch(__func__, CONFIG(&cooperative, 1), function, arguments, NULL);
}

/* The rest of what PyTorch and Triton bind. */
#define F(name) REFUSED(cu##name)

#define WHAT "mapping memory by hand, which PyTorch's expandable_segments and symmetric memory need"
F(MemAddressFree) F(MemAddressReserve) F(MemCreate) F(MemExportToShareableHandle) F(MemGetAllocationGranularity)
F(MemGetAllocationPropertiesFromHandle) F(MemImportFromShareableHandle) F(MemMap) F(MemRelease) F(MemRetainAllocationHandle)
F(MemSetAccess) F(MemUnmap) F(MulticastAddDevice) F(MulticastBindMem) F(MulticastCreate) F(MulticastUnbind)
#undef WHAT

#define WHAT "dividing or tuning the GPU, which others share"
F(CtxFromGreenCtx) F(CtxGetLimit) F(CtxSetLimit) F(DevResourceGenerateDesc) F(DevSmResourceSplitByCount) F(DeviceGetDevResource)
F(GreenCtxCreate) F(GreenCtxDestroy) F(GreenCtxStreamCreate)
#undef WHAT

#define WHAT __func__
F(CtxPopCurrent_v2) F(CtxPushCurrent_v2) F(LinkAddData_v2) F(LinkComplete) F(LinkCreate_v2) F(LogsUnregisterCallback)
F(MemGetAddressRange_v2) F(MemsetD32Async) F(OccupancyMaxActiveClusters) F(StreamIsCapturing) F(StreamWriteValue32_v2)
F(TensorMapEncodeIm2col)
#undef WHAT

/* PyTorch tries this as it starts, and does without. */
int cuLogsRegisterCallback(void) { return NOT_SUPPORTED; }

/* The driver's private interfaces are refused in silence: NVRTC asks for one without looking whether this function
 * exists, and then compiles without it. */
int cuGetExportTable(const void **table) {
	if (table) *table = NULL;
	return NOT_SUPPORTED;
}

/* NVIDIA's other libraries need the driver's private interfaces. This library is preloaded, so it takes the place of
 * the functions with which their use begins, and returns each one's status for "not supported". */
#define UNAVAILABLE(name, status, library) int name(void) { return FAIL(status, "a remote GPU does not support " library); }
UNAVAILABLE(cufftCreate, 16, "cuFFT")
UNAVAILABLE(cusolverDnCreate, 9, "cuSOLVER")
UNAVAILABLE(cusparseCreate, 10, "cuSPARSE")
UNAVAILABLE(cusparseLtInit, 10, "cuSPARSELt")
UNAVAILABLE(cuptiGetVersion, 27, "profiling the GPU")
UNAVAILABLE(cuptiSubscribe, 27, "profiling the GPU")

/* That of CUPTI 13.2 calls itself without end when it cannot use the driver. */
int cuptiGetResultString(int result, const char **text) {
	if (!text) return INVALID_VALUE;
	*text = result ? "CUPTI_ERROR_NOT_SUPPORTED" : "CUPTI_SUCCESS";
	return SUCCESS;
}
