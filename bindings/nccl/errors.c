/* Results and their messages, and the functions that tutti refuses. */
#include "internal.h"

#include <stdarg.h>

static pthread_mutex_t latest_lock = PTHREAD_MUTEX_INITIALIZER;
static char latest[2048];

ncclResult_t fail(ncclResult_t result, const char *format, ...) {
	char message[sizeof latest] = "tutti: ";
	size_t start = strlen(message);
	va_list arguments;
	va_start(arguments, format);
	vsnprintf(message + start, sizeof message - start, format, arguments);
	va_end(arguments);

	pthread_mutex_lock(&latest_lock);
	if (strcmp(latest, message) != 0) fprintf(stderr, "%s\n", message); /* many programs print only the code */
	strcpy(latest, message);
	pthread_mutex_unlock(&latest_lock);
	return result;
}

ncclResult_t translate(tutti_status status) {
	if (status == TUTTI_OK) return ncclSuccess;
	ncclResult_t result = status == TUTTI_REFUSED    ? ncclInvalidArgument
			      : status == TUTTI_PEER     ? ncclRemoteError
			      : status == TUTTI_MISMATCH ? ncclInvalidUsage
							 : ncclSystemError;
	return fail(result, "%s", tutti_error() + strlen("tutti: "));
}

const char *ncclGetLastError(ncclComm_t comm) {
	static _Thread_local char own[sizeof latest];
	(void)comm;
	pthread_mutex_lock(&latest_lock);
	strcpy(own, latest);
	pthread_mutex_unlock(&latest_lock);
	return own;
}

const char *ncclGetErrorString(ncclResult_t result) {
	static const char *const texts[] = {
		[ncclSuccess] = "no error",
		[ncclUnhandledCudaError] = "a CUDA call failed",
		[ncclSystemError] = "a system error, or an abort",
		[ncclInternalError] = "an internal error",
		[ncclInvalidArgument] = "invalid argument",
		[ncclInvalidUsage] = "invalid usage",
		[ncclRemoteError] = "another rank failed",
		[ncclInProgress] = "still in progress",
		[ncclTimeout] = "timed out",
	};
	return result < sizeof texts / sizeof *texts ? texts[result] : "an unknown result";
}

/* NCCL 2.30, whose header this follows. */
ncclResult_t ncclGetVersion(int *version) {
	NOT_NULL(version);
	*version = 23000;
	return ncclSuccess;
}

/* These exist because programs bind them when they load. They look at no argument. */
#define REFUSE(name, what) \
	ncclResult_t name(void) { return fail(ncclInvalidUsage, #name " is not supported: tutti's libnccl has no " what); }

#define DEVICE_API "windows, one-sided calls or device API"
REFUSE(ncclCommWindowRegister, DEVICE_API)
REFUSE(ncclCommWindowDeregister, DEVICE_API)
REFUSE(ncclWinGetUserPtr, DEVICE_API)
REFUSE(ncclPutSignal, DEVICE_API)
REFUSE(ncclSignal, DEVICE_API)
REFUSE(ncclWaitSignal, DEVICE_API)
REFUSE(ncclCommQueryProperties, DEVICE_API)
REFUSE(ncclDevCommCreate, DEVICE_API)
REFUSE(ncclDevCommDestroy, DEVICE_API)
REFUSE(ncclGetLsaDevicePointer, DEVICE_API)
REFUSE(ncclGetLsaMultimemDevicePointer, DEVICE_API)
REFUSE(ncclGetMultimemDevicePointer, DEVICE_API)
REFUSE(ncclGetPeerDevicePointer, DEVICE_API)
REFUSE(ncclGetCftDeviceLeInfo, DEVICE_API)
REFUSE(ncclGetMultimemDeviceLeInfo, DEVICE_API)
REFUSE(ncclGetPeerDeviceLeInfo, DEVICE_API)
REFUSE(ncclCftBarrierCreateRequirement, DEVICE_API)
REFUSE(ncclGinBarrierCreateRequirement, DEVICE_API)
REFUSE(ncclGinInboxA2ACreateRequirement, DEVICE_API)
REFUSE(ncclGinOutboxCreateRequirement, DEVICE_API)
REFUSE(ncclLLA2ACreateRequirement, DEVICE_API)
REFUSE(ncclLsaBarrierCreateRequirement, DEVICE_API)
REFUSE(ncclCommGetUniqueId, "way to add ranks; make a new communicator")
REFUSE(ncclCommGrow, "way to add ranks; make a new communicator")
REFUSE(ncclCommRevoke, "revoked state; call ncclCommShrink with NCCL_SHRINK_ABORT, or ncclCommAbort")
REFUSE(ncclCommSuspend, "memory to suspend")
REFUSE(ncclCommResume, "memory to suspend")
REFUSE(ncclCommMemStats, "memory to suspend")
REFUSE(ncclSetEncryption, "keys of the program's own; set TUTTI_TLS=1")

#define PARAMETERS "parameters of NCCL's; see docs/reference/settings.md"
REFUSE(ncclParamBind, PARAMETERS)
REFUSE(ncclParamGet, PARAMETERS)
REFUSE(ncclParamGetAllParameterKeys, PARAMETERS)
REFUSE(ncclParamGetParameter, PARAMETERS)
REFUSE(ncclParamGetStr, PARAMETERS)
REFUSE(ncclParamGetI8, PARAMETERS)
REFUSE(ncclParamGetI16, PARAMETERS)
REFUSE(ncclParamGetI32, PARAMETERS)
REFUSE(ncclParamGetI64, PARAMETERS)
REFUSE(ncclParamGetU8, PARAMETERS)
REFUSE(ncclParamGetU16, PARAMETERS)
REFUSE(ncclParamGetU32, PARAMETERS)
REFUSE(ncclParamGetU64, PARAMETERS)
REFUSE(ncclParamDumpAll, PARAMETERS)

/* These return a number, which is -1, in place of a result. */
#define REFUSE_NUMBER(name) \
	int name(void) { return fail(ncclInvalidUsage, #name " is not supported: tutti's libnccl has no " DEVICE_API), -1; }

REFUSE_NUMBER(ncclTeamRankToLsa)
REFUSE_NUMBER(ncclTeamRankToWorld)
REFUSE_NUMBER(ncclLLA2ACalcSlots)

/* These return a team, which is empty, in place of a result. */
typedef struct { int size, rank, stride; } team;
#define REFUSE_TEAM(name) \
	team name(void) { return fail(ncclInvalidUsage, #name " is not supported: tutti's libnccl has no " DEVICE_API), (team){0}; }

REFUSE_TEAM(ncclTeamWorld)
REFUSE_TEAM(ncclTeamLsa)
REFUSE_TEAM(ncclTeamRail)
REFUSE_TEAM(ncclTeamCft)
REFUSE_TEAM(ncclTeamCftMultimem)

ncclResult_t ncclGroupSimulateEnd(void) {
	discard_group();
	return fail(ncclInvalidUsage, "ncclGroupSimulateEnd is not supported: tutti's libnccl has no estimates; see tutti plan");
}
