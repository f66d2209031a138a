/* Collectives, messages and reductions. */
#include "internal.h"

static const struct { tutti_type type; size_t size; } types[ncclNumTypes] = {
	[ncclInt8] = {TUTTI_INT8, 1},       [ncclUint8] = {TUTTI_UINT8, 1},       [ncclInt32] = {TUTTI_INT32, 4},
	[ncclUint32] = {TUTTI_UINT32, 4},   [ncclInt64] = {TUTTI_INT64, 8},       [ncclUint64] = {TUTTI_UINT64, 8},
	[ncclFloat16] = {TUTTI_FLOAT16, 2}, [ncclFloat32] = {TUTTI_FLOAT32, 4},   [ncclFloat64] = {TUTTI_FLOAT64, 8},
	[ncclBfloat16] = {TUTTI_BFLOAT16, 2}, [ncclFloat8e4m3] = {TUTTI_FLOAT8_E4M3, 1}, [ncclFloat8e5m2] = {TUTTI_FLOAT8_E5M2, 1},
};

static const tutti_op ops[ncclNumOps] = {
	[ncclSum] = TUTTI_SUM, [ncclProd] = TUTTI_PROD, [ncclMax] = TUTTI_MAX, [ncclMin] = TUTTI_MIN, [ncclAvg] = TUTTI_AVG,
};

static ncclResult_t check_type(const char *function, ncclDataType_t type) {
	return type < ncclNumTypes ? ncclSuccess : fail(ncclInvalidArgument, "%s: there is no type %d", function, type);
}

/* Checks what all calls have. The rank is a root or a peer. */
static ncclResult_t check_call(const char *function, ncclComm_t comm, ncclDataType_t type, int rank) {
	TRY(check_active(function, comm));
	if (rank < 0 || rank >= comm->size)
		return fail(ncclInvalidArgument, "%s: there is no rank %d; the ranks are 0 to %d", function, rank, comm->size - 1);
	return check_type(function, type);
}

/* In a group too, a bad buffer is refused by the call that names it. */
static ncclResult_t check_buffer(const char *function, const char *name, const void *data, size_t count) {
	if (count >= 1ULL << 44) return fail(ncclInvalidArgument, "%s: %zu elements are more than any buffer has; is the count negative?", function, count);
	return data ? ncclSuccess : fail(ncclInvalidArgument, "%s: %s is NULL", function, name);
}

static factor *find_factor(ncclComm_t comm, ncclRedOp_t op) {
	size_t index = (size_t)op - ncclNumOps;
	return index < comm->factor_count && comm->factors[index].in_use ? &comm->factors[index] : NULL;
}

/* The task takes a copy of a factor, because the program may destroy that before the group ends. */
static ncclResult_t set_op(const char *function, task *t, ncclRedOp_t op, ncclDataType_t type) {
	const factor *f = find_factor(t->comm, op);
	if (op >= ncclNumOps && !f) return fail(ncclInvalidArgument, "%s: this communicator has no reduction %d", function, op);
	if (f && f->type != type) return fail(ncclInvalidArgument, "%s: the pre-multiplied sum was made for type %d, not %d", function, f->type, type);
	if (f) t->factor = *f;
	t->call.op = f ? TUTTI_SUM : ops[op];
	return ncclSuccess;
}

static ncclResult_t run_collective(task *t) {
	if (t->factor.in_use) {
		t->call.factor = t->factor.on_device ? t->factor.on_device : &t->factor.value;
		t->call.factor_on_gpu = t->factor.on_device && place_of(t->factor.on_device, t->comm->device, t->place.stream).on_gpu;
	}
	t->call.place = t->place;
	return translate(tutti_collective(t->comm->handle, &t->call, NULL));
}

static ncclResult_t collective(const char *function, tutti_operation operation, NCCL_BUFFERS, ncclRedOp_t op, int root, NCCL_ON) {
	task t = {.comm = comm, .run = run_collective};
	TRY(note_in_group(check_call(function, comm, type, root)));
	t.call = (tutti_call){.operation = operation, .type = types[type].type, .root = root, .dst = dst, .src = src, .count = count};
	TRY(set_op(function, &t, op, type));
	if (count == 0) return ncclSuccess;
	int all_read = operation != TUTTI_BROADCAST && operation != TUTTI_SCATTER;
	int all_write = operation != TUTTI_REDUCE && operation != TUTTI_GATHER;
	if (all_read || comm->rank == root) TRY(check_buffer(function, "src", src, count));
	if (all_write || comm->rank == root) TRY(check_buffer(function, "dst", dst, count));
	t.place = place_of(all_write ? dst : src, comm->device, stream);
	return submit(&t);
}

#define COLLECTIVE(operation, op, root) collective(__func__, operation, src, dst, count, type, op, root, comm, stream)

ncclResult_t ncclAllReduce(NCCL_BUFFERS, ncclRedOp_t op, NCCL_ON) { return COLLECTIVE(TUTTI_ALL_REDUCE, op, 0); }
ncclResult_t ncclReduce(NCCL_BUFFERS, ncclRedOp_t op, int root, NCCL_ON) { return COLLECTIVE(TUTTI_REDUCE, op, root); }
ncclResult_t ncclReduceScatter(NCCL_BUFFERS, ncclRedOp_t op, NCCL_ON) { return COLLECTIVE(TUTTI_REDUCE_SCATTER, op, 0); }
ncclResult_t ncclAllGather(NCCL_BUFFERS, NCCL_ON) { return COLLECTIVE(TUTTI_ALL_GATHER, ncclSum, 0); }
ncclResult_t ncclAlltoAll(NCCL_BUFFERS, NCCL_ON) { return COLLECTIVE(TUTTI_ALL_TO_ALL, ncclSum, 0); }
ncclResult_t ncclGather(NCCL_BUFFERS, int root, NCCL_ON) { return COLLECTIVE(TUTTI_GATHER, ncclSum, root); }
ncclResult_t ncclScatter(NCCL_BUFFERS, int root, NCCL_ON) { return COLLECTIVE(TUTTI_SCATTER, ncclSum, root); }
ncclResult_t ncclBroadcast(NCCL_BUFFERS, int root, NCCL_ON) { return COLLECTIVE(TUTTI_BROADCAST, ncclSum, root); }

ncclResult_t ncclBcast(void *data, size_t count, ncclDataType_t type, int root, NCCL_ON) {
	return ncclBroadcast(data, data, count, type, root, comm, stream);
}

/* NCCL's messages are bytes: the two ends need agree only on how many. */
static ncclResult_t message(const char *function, int is_send, void *data, size_t count, ncclDataType_t type, int peer, NCCL_ON) {
	TRY(note_in_group(check_call(function, comm, type, peer)));
	if (count == 0) return ncclSuccess;
	TRY(check_buffer(function, "the buffer", data, count));
	task t = {.comm = comm, .phase = MESSAGE, .place = place_of(data, comm->device, stream)};
	t.message = (tutti_message){.buf = data, .count = count * types[type].size, .type = TUTTI_UINT8, .peer = peer, .is_send = is_send};
	return submit(&t);
}

ncclResult_t ncclSend(const void *data, size_t count, ncclDataType_t type, int peer, NCCL_ON) {
	return message(__func__, 1, (void *)data, count, type, peer, comm, stream);
}

ncclResult_t ncclRecv(void *data, size_t count, ncclDataType_t type, int peer, NCCL_ON) {
	return message(__func__, 0, data, count, type, peer, comm, stream);
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t type, ncclScalarResidence_t where, ncclComm_t comm) {
	TRY(check_call(__func__, comm, type, 0));
	NOT_NULL(op);
	NOT_NULL(scalar);
	if (where > ncclScalarHostImmediate) return fail(ncclInvalidArgument, "%s: there is no residence %d", __func__, where);
	size_t index = 0;
	while (index < comm->factor_count && comm->factors[index].in_use) index++;
	if (index == comm->factor_count) {
		factor *more = realloc(comm->factors, (index + 1) * sizeof *more);
		if (!more) return no_memory();
		comm->factors = more, comm->factor_count++;
	}
	factor *f = &comm->factors[index];
	*f = (factor){.in_use = 1, .type = type};
	if (where == ncclScalarDevice) f->on_device = scalar;
	else memcpy(&f->value, scalar, types[type].size);
	*op = ncclNumOps + index;
	return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
	TRY(check_open(__func__, comm));
	factor *f = find_factor(comm, op);
	if (!f) return fail(ncclInvalidArgument, "%s: this communicator has no pre-multiplied sum %d", __func__, op);
	f->in_use = 0;
	return ncclSuccess;
}
