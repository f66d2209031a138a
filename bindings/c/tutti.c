/* The functions of tutti.h. */
#include "backend.h"
#include "forward.h"
#include "runtime.h"

FORWARD(join, (tutti_comm *comm), (comm))
FORWARD(new_id, (tutti_id *id), (id))
FORWARD(join_id, (const tutti_id *id, int rank, int size, double timeout, tutti_comm *comm), (id, rank, size, timeout, comm))
FORWARD(describe, (tutti_comm comm, tutti_info *info), (comm, info))
FORWARD(check, (tutti_comm comm), (comm))
FORWARD(set_call_timeout, (tutti_comm comm, double seconds), (comm, seconds))
FORWARD(split, (tutti_comm comm, int color, int key, tutti_comm *part), (comm, color, key, part))
FORWARD(subset, (tutti_comm comm, const int *ranks, int count, tutti_comm *part), (comm, ranks, count, part))
FORWARD(shrink, (tutti_comm comm, tutti_comm *survivors), (comm, survivors))
FORWARD(abort, (tutti_comm comm, const char *reason), (comm, reason))
FORWARD(close, (tutti_comm comm), (comm))
FORWARD(collective, (tutti_comm comm, const tutti_call *call, tutti_pending *pending), (comm, call, pending))
FORWARD(exchange, (tutti_comm comm, const tutti_message *messages, size_t count, const tutti_place *place, tutti_pending *pending),
	(comm, messages, count, place, pending))
FORWARD(probe, (tutti_comm comm, int tag, int *rank), (comm, tag, rank))
FORWARD_UNLESS(pending == SUCCEEDED, wait, (tutti_pending pending, double seconds), (pending, seconds))
FORWARD_UNLESS(pending == SUCCEEDED || !pending, release, (tutti_pending pending), (pending))
FORWARD(alloc, (size_t bytes, const tutti_place *place, void **memory), (bytes, place, memory))
FORWARD(free, (void *memory), (memory))
FORWARD(private_peek, (tutti_comm comm), (comm))
FORWARD(private_runtime, (const runtime_call *call, int *error), (call, error))
FORWARD(private_collectives, (tutti_comm comm, const listed_call *calls, size_t count, double seconds, tutti_pending *pending),
	(comm, calls, count, seconds, pending))
FORWARD(private_recv_any, (tutti_comm comm, tutti_message *message, tutti_pending *pending), (comm, message, pending))
FORWARD(private_await, (tutti_pending pending), (pending))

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
