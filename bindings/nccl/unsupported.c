/* The functions that tutti refuses. */
#include "internal.h"

/* These exist because programs bind them when they load. They look at no argument. */
#define REFUSE(name, what) \
	ncclResult_t name(void) { return fail(ncclInvalidUsage, #name " is not supported: tutti's libnccl has no " what); }

#define DEVICE_API "one-sided calls or device API"
REFUSE(ncclPutSignal, DEVICE_API)
REFUSE(ncclSignal, DEVICE_API)
REFUSE(ncclWaitSignal, DEVICE_API)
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
