/* The collectives that take a configuration. It tunes NVIDIA's kernels, so only an event in it matters. */
#include "internal.h"

static ncclResult_t check_config(const char *function, const ncclCollConfig_t *config) {
	if (!config) return ncclSuccess;
	if (config->magic != NCCL_API_MAGIC) return fail(ncclInvalidArgument, "%s: the configuration was not made with NCCL_COLLCONFIG_INITIALIZER", function);
	if (config->size >= sizeof *config && config->launchCompletionEvent)
		return fail(ncclInvalidUsage, "%s: launchCompletionEvent is not supported; record an event on the stream", function);
	return ncclSuccess;
}

#define CONFIGURED(name, parameters, ...)                                                       \
	ncclResult_t name##Config(NCCL_BUFFERS, SPREAD parameters, NCCL_CONFIGURED) {           \
		TRY(check_config(__func__, config));                                            \
		return name(src, dst, count, type, __VA_ARGS__);                                \
	}
#define SPREAD(...) __VA_ARGS__

CONFIGURED(ncclAllReduce, (ncclRedOp_t op, NCCL_ON), op, comm, stream)
CONFIGURED(ncclReduce, (ncclRedOp_t op, int root, NCCL_ON), op, root, comm, stream)
CONFIGURED(ncclReduceScatter, (ncclRedOp_t op, NCCL_ON), op, comm, stream)
CONFIGURED(ncclAllGather, (NCCL_ON), comm, stream)
CONFIGURED(ncclAlltoAll, (NCCL_ON), comm, stream)
CONFIGURED(ncclGather, (int root, NCCL_ON), root, comm, stream)
CONFIGURED(ncclScatter, (int root, NCCL_ON), root, comm, stream)
CONFIGURED(ncclBroadcast, (int root, NCCL_ON), root, comm, stream)
