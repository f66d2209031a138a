/* The functions of tutti.h. */
#include "forward.h"

FORWARD(join, (tutti_comm *comm), (comm))
FORWARD(new_id, (tutti_id *id), (id))
FORWARD(join_id, (const tutti_id *id, int rank, int size, double timeout, tutti_comm *comm), (id, rank, size, timeout, comm))
FORWARD(describe, (tutti_comm comm, tutti_info *info), (comm, info))
FORWARD(check, (tutti_comm comm), (comm))
FORWARD(set_timeout, (tutti_comm comm, double seconds), (comm, seconds))
FORWARD(split, (tutti_comm comm, int color, int key, tutti_comm *part), (comm, color, key, part))
FORWARD(subset, (tutti_comm comm, const int *ranks, int count, tutti_comm *part), (comm, ranks, count, part))
FORWARD(shrink, (tutti_comm comm, tutti_comm *survivors), (comm, survivors))
FORWARD(abort, (tutti_comm comm, const char *reason), (comm, reason))
FORWARD(close, (tutti_comm comm), (comm))
FORWARD(collective, (tutti_comm comm, const tutti_call *call, tutti_request *request), (comm, call, request))
FORWARD(exchange, (tutti_comm comm, const tutti_message *messages, size_t count, const tutti_place *place, tutti_request *request),
	(comm, messages, count, place, request))
FORWARD(probe, (tutti_comm comm, int tag, int *rank), (comm, tag, rank))
FORWARD(wait, (tutti_request request, double seconds), (request, seconds))
FORWARD(release, (tutti_request request), (request))
FORWARD(alloc, (size_t bytes, const tutti_place *place, void **memory), (bytes, place, memory))
FORWARD(free, (void *memory), (memory))

static tutti_status run(tutti_operation operation, TUTTI_BUFFERS, tutti_op op, int root, const tutti_place *place) {
	tutti_call call = {.operation = operation, .type = type, .op = op, .root = root, .dst = dst, .src = src, .count = count};
	if (place) call.place = *place;
	return tutti_collective(comm, &call, NULL);
}

#define BUFFERS comm, dst, src, count, type

tutti_status tutti_all_reduce(TUTTI_BUFFERS, tutti_op op, const tutti_place *place) { return run(TUTTI_ALL_REDUCE, BUFFERS, op, 0, place); }
tutti_status tutti_reduce(TUTTI_BUFFERS, tutti_op op, int root, const tutti_place *place) { return run(TUTTI_REDUCE, BUFFERS, op, root, place); }
tutti_status tutti_reduce_scatter(TUTTI_BUFFERS, tutti_op op, const tutti_place *place) { return run(TUTTI_REDUCE_SCATTER, BUFFERS, op, 0, place); }
tutti_status tutti_all_gather(TUTTI_BUFFERS, const tutti_place *place) { return run(TUTTI_ALL_GATHER, BUFFERS, 0, 0, place); }
tutti_status tutti_all_to_all(TUTTI_BUFFERS, const tutti_place *place) { return run(TUTTI_ALL_TO_ALL, BUFFERS, 0, 0, place); }
tutti_status tutti_gather(TUTTI_BUFFERS, int root, const tutti_place *place) { return run(TUTTI_GATHER, BUFFERS, 0, root, place); }
tutti_status tutti_scatter(TUTTI_BUFFERS, int root, const tutti_place *place) { return run(TUTTI_SCATTER, BUFFERS, 0, root, place); }
tutti_status tutti_broadcast(TUTTI_BUFFERS, int root, const tutti_place *place) { return run(TUTTI_BROADCAST, BUFFERS, 0, root, place); }
tutti_status tutti_barrier(tutti_comm comm) { return tutti_collective(comm, &(tutti_call){.operation = TUTTI_BARRIER}, NULL); }

tutti_status tutti_send(tutti_comm comm, const void *data, size_t count, tutti_type type, int to, int tag, const tutti_place *place) {
	return tutti_exchange(comm, &(tutti_message){(void *)data, count, type, to, tag, 1}, 1, place, NULL);
}

tutti_status tutti_recv(tutti_comm comm, void *data, size_t count, tutti_type type, int from, int tag, const tutti_place *place) {
	return tutti_exchange(comm, &(tutti_message){data, count, type, from, tag, 0}, 1, place, NULL);
}
