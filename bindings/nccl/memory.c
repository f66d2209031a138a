/* Memory. tutti manages its own, so most of these give the answer of an NCCL that lacks the feature. */
#include "internal.h"

ncclResult_t ncclMemAlloc(void **memory, size_t bytes) {
	return translate(tutti_alloc(bytes, &(tutti_place){.on_gpu = count_devices() > 0, .device = current_device()}, memory));
}

ncclResult_t ncclMemFree(void *memory) { return translate(tutti_free(memory)); }

/* tutti registers memory by itself, on first use. */
ncclResult_t ncclCommRegister(ncclComm_t comm, void *memory, size_t bytes, void **handle) {
	(void)bytes;
	TRY(check_open(__func__, comm));
	NOT_NULL(handle);
	*handle = memory;
	return ncclSuccess;
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void *handle) {
	(void)handle;
	return check_open(__func__, comm);
}

/* A null window says that the buffer serves as an ordinary one. */
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *memory, size_t bytes, ncclWindow_t *window, int flags) {
	(void)flags;
	TRY(check_open(__func__, comm));
	NOT_NULL(window);
	*window = NULL;
	NOT_NULL(memory);
	return bytes > 0 ? ncclSuccess : fail(ncclInvalidArgument, "%s: the buffer has no bytes", __func__);
}

static ncclResult_t check_window(const char *function, ncclComm_t comm, ncclWindow_t window) {
	TRY(check_open(function, comm));
	return window ? fail(ncclInvalidArgument, "%s: %p is no window; tutti's are all NULL", function, (void *)window) : ncclSuccess;
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window) { return check_window(__func__, comm, window); }

ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t window, void **memory) {
	TRY(check_window(__func__, comm, window));
	NOT_NULL(memory);
	*memory = NULL;
	return ncclSuccess;
}

/* This frees nothing, and so needs no other rank. */
ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags) {
	TRY(check_ready(__func__, comm));
	if (flags & ~NCCL_SUSPEND_MEM) return fail(ncclInvalidArgument, "%s: there are no flags %#x", __func__, flags);
	if (flags && atomic_exchange(&comm->suspended, 1)) return fail(ncclInvalidUsage, "%s: the communicator is suspended already", __func__);
	return ncclSuccess;
}

ncclResult_t ncclCommResume(ncclComm_t comm) {
	TRY(check_ready(__func__, comm));
	return atomic_exchange(&comm->suspended, 0) ? ncclSuccess : fail(ncclInvalidUsage, "%s: the communicator is not suspended", __func__);
}

/* No bytes are tracked. */
ncclResult_t ncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t stat, uint64_t *value) {
	TRY(check_ready(__func__, comm));
	NOT_NULL(value);
	if (stat > ncclStatGpuMemTotal) return fail(ncclInvalidArgument, "%s: there is no statistic %d", __func__, stat);
	*value = stat == ncclStatGpuMemSuspended && comm->suspended;
	return ncclSuccess;
}
