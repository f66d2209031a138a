/* What PyTorch asks of NVML: how many GPUs there are and, when one is full, who else uses it. */
#include "internal.h"

static const statuses own = {.invalid = 2, .unsupported = 3, .failed = 999};
enum { NOT_FOUND = 6 };

static int status(int error) { return error == SUCCESS ? SUCCESS : error == INVALID_VALUE ? own.invalid : own.failed; }

int nvmlInit_v2(void) { return SUCCESS; }
int nvmlInit(void) { return SUCCESS; }
int nvmlInitWithFlags(void) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
int nvmlDeviceGetCount_v2(word count) { return status(CALL(Count, count)); }
int nvmlSystemGetCudaDriverVersion_v2(word version) { return status(CALL(DriverVersion, version)); }

/* A device's handle is its number plus one. */
int nvmlDeviceGetHandleByIndex_v2(int index, word *device) {
	int count;
	TRY(nvmlDeviceGetCount_v2((word)&count));
	if (!device || index < 0 || index >= count) return own.invalid;
	*device = (word)index + 1;
	return SUCCESS;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *address, word *device) {
	enum { BUS = 33, SLOT = 34, DOMAIN = 50 };
	unsigned wanted[3], found[3];
	int count;
	if (!address || sscanf(address, "%x:%x:%x", &wanted[0], &wanted[1], &wanted[2]) != 3) return own.invalid;
	TRY(nvmlDeviceGetCount_v2((word)&count));
	for (int index = 0; index < count; index++) {
		for (int i = 0; i < 3; i++) TRY(status(CALL(Attribute, (word)&found[i], (int[]){DOMAIN, BUS, SLOT}[i], index)));
		if (memcmp(wanted, found, sizeof found) == 0) return nvmlDeviceGetHandleByIndex_v2(index, device);
	}
	return NOT_FOUND;
}

/* No process of this host runs on the GPU. */
int nvmlDeviceGetComputeRunningProcesses(word device, unsigned *count) {
	if (!device || !count) return own.invalid;
	*count = 0;
	return SUCCESS;
}

#define WHAT "NVML's view of the hardware; ask on the server's host"
#define F(name) REFUSED(nvmlDeviceGet##name)
F(ClockInfo) F(GpuFabricInfoV) F(MemoryInfo) F(NvLinkRemoteDeviceType) F(NvLinkRemotePciInfo_v2) F(PowerUsage) F(Temperature) F(UUID)
F(UtilizationRates)
