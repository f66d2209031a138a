/* The functions of tutti.h. */
#include <stdatomic.h>

#include "backend.h"
#include "elastic.h"
#include "forward.h"
#include "libnccl.h"
#include "runtime.h"

static int has_succeeded(tutti_pending pending) { return pending == SUCCEEDED || (pending && slots[pending % SLOTS] == pending); }
static int vacate(tutti_pending pending) { return atomic_compare_exchange_strong(&slots[pending % SLOTS], &pending, 0); }

FORWARD(join, (tutti_comm *comm), (comm))
FORWARD(new_id, (tutti_id *id), (id))
FORWARD(join_id, (const tutti_id *id, int rank, int size, double timeout, tutti_comm *comm), (id, rank, size, timeout, comm))
FORWARD(describe, (tutti_comm comm, tutti_info *info), (comm, info))
FORWARD(check, (tutti_comm comm), (comm))
FORWARD(set_call_timeout, (tutti_comm comm, double seconds), (comm, seconds))
FORWARD(split, (tutti_comm comm, int color, int key, tutti_comm *part), (comm, color, key, part))
FORWARD(subset, (tutti_comm comm, const int *ranks, int count, tutti_comm *part), (comm, ranks, count, part))
FORWARD(shrink, (tutti_comm comm, tutti_comm *survivors), (comm, survivors))
FORWARD(grow, (tutti_comm comm, tutti_comm *grown), (comm, grown))
FORWARD(abort, (tutti_comm comm, const char *reason), (comm, reason))
FORWARD(close, (tutti_comm comm), (comm))
FORWARD(collective, (tutti_comm comm, const tutti_call *call, tutti_pending *pending), (comm, call, pending))
FORWARD(exchange, (tutti_comm comm, const tutti_message *messages, size_t count, const tutti_place *place, tutti_pending *pending),
	(comm, messages, count, place, pending))
FORWARD(probe, (tutti_comm comm, int tag, int *rank), (comm, tag, rank))
FORWARD_UNLESS(has_succeeded(pending), wait, (tutti_pending pending, double seconds), (pending, seconds))
FORWARD_UNLESS(pending == SUCCEEDED || !pending || vacate(pending), release, (tutti_pending pending), (pending))
FORWARD(alloc, (size_t bytes, const tutti_place *place, void **memory), (bytes, place, memory))
FORWARD(free, (void *memory), (memory))
FORWARD(private_peek, (tutti_comm comm), (comm))
FORWARD(private_runtime, (const runtime_call *call, int *error), (call, error))
FORWARD(private_collectives, (tutti_comm comm, const listed_call *calls, size_t count, double seconds, tutti_pending *pending),
	(comm, calls, count, seconds, pending))
FORWARD(private_recv_any, (tutti_comm comm, tutti_message *message, tutti_pending *pending), (comm, message, pending))
FORWARD_UNLESS(has_succeeded(pending), private_await, (tutti_pending pending), (pending))
FORWARD(private_elastic_join, (elastic_transfer transfer, elastic_view *view), (transfer, view))
FORWARD(private_elastic_copy, (uint64_t stream, void *data, size_t bytes), (stream, data, bytes))
FORWARD(private_elastic_commit, (elastic_view *view, const tutti_place *places, size_t count), (view, places, count))
FORWARD(private_elastic_next, (elastic_view *view), (view))
FORWARD(private_elastic_leave, (uint64_t run), (run))
FORWARD(private_elastic_ids, (uint64_t run, int present, int64_t *ids), (run, present, ids))
FORWARD(private_elastic_close, (uint64_t run, const char *reason), (run, reason))
FORWARD(private_limit_blocks, (tutti_comm comm, int most), (comm, most))
FORWARD(private_nccl_id, (tutti_id *id), (id))
FORWARD(private_grow_id, (tutti_comm parent, tutti_id *id), (parent, id))
FORWARD(private_grow, (tutti_comm parent, tutti_id *id, int rank, int size, tutti_comm *grown), (parent, id, rank, size, grown))

/* FORWARD needs a parameter. */
tutti_status tutti_private_nccl_settings(void) {
	static void *_Atomic function;
	sigset_t saved;
	caller *self = enter("core_private_nccl_settings", &function, &saved);
	if (!self) return TUTTI_FAILED;
	tutti_status status = ((int (*)(caller *))function)(self);
	leave(&saved);
	return status;
}

#define PARAMETERS tutti_comm comm, void *dst, const void *src, size_t count, tutti_type type
#define ARGUMENTS comm, dst, src, count, type

static tutti_status run(tutti_operation operation, PARAMETERS, tutti_op op, int root, const tutti_place *place) {
	tutti_call call = {.operation = operation, .type = type, .op = op, .root = root, .dst = dst, .src = src, .count = count};
	if (place) call.place = *place;
	return tutti_collective(comm, &call, NULL);
}

tutti_status tutti_all_reduce(PARAMETERS, tutti_op op, const tutti_place *place) { return run(TUTTI_ALL_REDUCE, ARGUMENTS, op, 0, place); }
tutti_status tutti_reduce(PARAMETERS, tutti_op op, int root, const tutti_place *place) { return run(TUTTI_REDUCE, ARGUMENTS, op, root, place); }
tutti_status tutti_reduce_scatter(PARAMETERS, tutti_op op, const tutti_place *place) { return run(TUTTI_REDUCE_SCATTER, ARGUMENTS, op, 0, place); }
tutti_status tutti_all_gather(PARAMETERS, const tutti_place *place) { return run(TUTTI_ALL_GATHER, ARGUMENTS, 0, 0, place); }
tutti_status tutti_all_to_all(PARAMETERS, const tutti_place *place) { return run(TUTTI_ALL_TO_ALL, ARGUMENTS, 0, 0, place); }
tutti_status tutti_gather(PARAMETERS, int root, const tutti_place *place) { return run(TUTTI_GATHER, ARGUMENTS, 0, root, place); }
tutti_status tutti_scatter(PARAMETERS, int root, const tutti_place *place) { return run(TUTTI_SCATTER, ARGUMENTS, 0, root, place); }
tutti_status tutti_barrier(tutti_comm comm) { return tutti_collective(comm, &(tutti_call){.operation = TUTTI_BARRIER}, NULL); }

tutti_status tutti_broadcast(tutti_comm comm, void *buf, size_t count, tutti_type type, int root, const tutti_place *place) {
	return run(TUTTI_BROADCAST, comm, buf, buf, count, type, 0, root, place);
}

tutti_status tutti_send(tutti_comm comm, const void *buf, size_t count, tutti_type type, int to, int tag, const tutti_place *place) {
	return tutti_exchange(comm, &(tutti_message){(void *)buf, count, type, to, tag, 1}, 1, place, NULL);
}

tutti_status tutti_recv(tutti_comm comm, void *buf, size_t count, tutti_type type, int from, int tag, const tutti_place *place) {
	return tutti_exchange(comm, &(tutti_message){buf, count, type, from, tag, 0}, 1, place, NULL);
}
