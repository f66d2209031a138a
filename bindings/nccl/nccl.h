/* The part of NCCL's binary interface that tutti supports. Programs are compiled against NVIDIA's own header; this
 * one needs no CUDA, and serves the library and its tests. */
#ifndef TUTTI_NCCL_H
#define TUTTI_NCCL_H

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct ncclComm *ncclComm_t;
typedef struct ncclWindow *ncclWindow_t;
typedef void *cudaStream_t;
typedef struct { char internal[128]; } ncclUniqueId;

typedef enum {
	ncclSuccess, ncclUnhandledCudaError, ncclSystemError, ncclInternalError, ncclInvalidArgument,
	ncclInvalidUsage, ncclRemoteError, ncclInProgress, ncclTimeout
} ncclResult_t;

typedef enum {
	ncclInt8, ncclUint8, ncclInt32, ncclUint32, ncclInt64, ncclUint64, ncclFloat16, ncclFloat32, ncclFloat64,
	ncclBfloat16, ncclFloat8e4m3, ncclFloat8e5m2, ncclNumTypes
} ncclDataType_t;

/* Numbers from ncclNumOps on are pre-multiplied sums. */
typedef enum { ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg, ncclNumOps } ncclRedOp_t;
typedef enum { ncclScalarDevice, ncclScalarHostImmediate } ncclScalarResidence_t;

/* The fields that follow these tune NVIDIA's kernels. */
typedef struct {
	size_t size;
	unsigned magic, version;
	int blocking; /* 0 or 1; NCCL_COMM_BLOCKING overrides it */
	int cgaClusterSize, minCTAs, maxCTAs;
} ncclConfig_t;

#define NCCL_API_MAGIC 0xcafebeef
#define NCCL_CONFIG_UNDEF_INT INT_MIN
#define NCCL_CONFIG_INITIALIZER \
	{sizeof(ncclConfig_t), NCCL_API_MAGIC, 23000, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT}

typedef struct {
	size_t size;
	unsigned magic, version;
	void *ext;
	int minCTAs, maxCTAs, nvlsCTAs, cgaClusterSize;
	const char *algSelection;
	int forceAlgSelection, CTAPolicy;
	unsigned long long userProfilerTag;
	void *launchCompletionEvent;
} ncclCollConfig_t;

/* A program's own ends after size bytes, which may be fewer or more. */
typedef struct {
	size_t size;
	unsigned magic, version;
	int rank, nRanks, cudaDev, nvmlDev;
	bool deviceApiSupport, multimemSupport;
	int ginType, nLsaTeams;
	bool hostRmaSupport;
	int railedGinType;
	uint64_t commHash;
} ncclCommProperties_t;

typedef enum { ncclStatGpuMemSuspend, ncclStatGpuMemSuspended, ncclStatGpuMemPersist, ncclStatGpuMemTotal } ncclCommMemStat_t;

enum { NCCL_SPLIT_NOCOLOR = -1, NCCL_SHRINK_DEFAULT = 0, NCCL_SHRINK_ABORT = 1, NCCL_REVOKE_DEFAULT = 0, NCCL_SUSPEND_MEM = 1 };

ncclResult_t ncclGetVersion(int *version);
const char *ncclGetErrorString(ncclResult_t result);
const char *ncclGetLastError(ncclComm_t comm);

ncclResult_t ncclGetUniqueId(ncclUniqueId *id);
ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank);
ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank, ncclConfig_t *config);
ncclResult_t ncclCommInitRankScalable(ncclComm_t *comm, int size, int rank, int count, ncclUniqueId *ids, ncclConfig_t *config);
ncclResult_t ncclCommInitAll(ncclComm_t *comms, int size, const int *devices);
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *part, ncclConfig_t *config);
ncclResult_t ncclCommShrink(ncclComm_t comm, int *excluded, int count, ncclComm_t *rest, ncclConfig_t *config, int flags);
ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId *id);
ncclResult_t ncclCommGrow(ncclComm_t comm, int size, const ncclUniqueId *id, int rank, ncclComm_t *grown, ncclConfig_t *config);
ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags);
ncclResult_t ncclCommFinalize(ncclComm_t comm);
ncclResult_t ncclCommDestroy(ncclComm_t comm);
ncclResult_t ncclCommAbort(ncclComm_t comm);
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state);
ncclResult_t ncclCommCount(ncclComm_t comm, int *size);
ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank);
ncclResult_t ncclCommCuDevice(ncclComm_t comm, int *device);
ncclResult_t ncclCommQueryProperties(ncclComm_t comm, ncclCommProperties_t *properties);
ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags);
ncclResult_t ncclCommResume(ncclComm_t comm);
ncclResult_t ncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t stat, uint64_t *value);

ncclResult_t ncclMemAlloc(void **memory, size_t bytes);
ncclResult_t ncclMemFree(void *memory);
ncclResult_t ncclCommRegister(ncclComm_t comm, void *memory, size_t bytes, void **handle);
ncclResult_t ncclCommDeregister(ncclComm_t comm, void *handle);
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *memory, size_t bytes, ncclWindow_t *window, int flags);
ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window);
ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t window, void **memory);

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *factor, ncclDataType_t type, ncclScalarResidence_t where, ncclComm_t comm);
ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm);

#define NCCL_BUFFERS const void *src, void *dst, size_t count, ncclDataType_t type
#define NCCL_ON ncclComm_t comm, cudaStream_t stream
ncclResult_t ncclAllReduce(NCCL_BUFFERS, ncclRedOp_t op, NCCL_ON);
ncclResult_t ncclReduce(NCCL_BUFFERS, ncclRedOp_t op, int root, NCCL_ON);
ncclResult_t ncclReduceScatter(NCCL_BUFFERS, ncclRedOp_t op, NCCL_ON);
ncclResult_t ncclAllGather(NCCL_BUFFERS, NCCL_ON);
ncclResult_t ncclAlltoAll(NCCL_BUFFERS, NCCL_ON);
ncclResult_t ncclGather(NCCL_BUFFERS, int root, NCCL_ON);
ncclResult_t ncclScatter(NCCL_BUFFERS, int root, NCCL_ON);
ncclResult_t ncclBroadcast(NCCL_BUFFERS, int root, NCCL_ON);
ncclResult_t ncclBcast(void *data, size_t count, ncclDataType_t type, int root, NCCL_ON);
ncclResult_t ncclSend(const void *data, size_t count, ncclDataType_t type, int peer, NCCL_ON);
ncclResult_t ncclRecv(void *data, size_t count, ncclDataType_t type, int peer, NCCL_ON);

#define NCCL_CONFIGURED const ncclCollConfig_t *config
ncclResult_t ncclAllReduceConfig(NCCL_BUFFERS, ncclRedOp_t op, NCCL_ON, NCCL_CONFIGURED);
ncclResult_t ncclReduceConfig(NCCL_BUFFERS, ncclRedOp_t op, int root, NCCL_ON, NCCL_CONFIGURED);
ncclResult_t ncclReduceScatterConfig(NCCL_BUFFERS, ncclRedOp_t op, NCCL_ON, NCCL_CONFIGURED);
ncclResult_t ncclAllGatherConfig(NCCL_BUFFERS, NCCL_ON, NCCL_CONFIGURED);
ncclResult_t ncclAlltoAllConfig(NCCL_BUFFERS, NCCL_ON, NCCL_CONFIGURED);
ncclResult_t ncclGatherConfig(NCCL_BUFFERS, int root, NCCL_ON, NCCL_CONFIGURED);
ncclResult_t ncclScatterConfig(NCCL_BUFFERS, int root, NCCL_ON, NCCL_CONFIGURED);
ncclResult_t ncclBroadcastConfig(NCCL_BUFFERS, int root, NCCL_ON, NCCL_CONFIGURED);

ncclResult_t ncclGroupStart(void);
ncclResult_t ncclGroupEnd(void);

#endif
