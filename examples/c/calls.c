/* Makes each call of tutti.h, and prints what rank 0 gets.
 *
 *     cc calls.c $(pkg-config --cflags --libs tutti)
 *     tutti run -n 2 -- ./a.out
 */
#include <stdio.h>
#include <stdlib.h>
#include <tutti.h>

static tutti_info me;

static void must(tutti_status status) {
	if (status != TUTTI_OK) fprintf(stderr, "%s\n", tutti_error()), exit(1);
}

static void show(const char *what, const int32_t *values, int count) {
	if (me.rank != 0) return;
	printf("%s", what);
	for (int i = 0; i < count; i++) printf(" %d", values[i]);
	printf("\n");
}

static void collectives(tutti_comm comm, const int32_t own[2]) {
	int32_t got[4];
	must(tutti_all_reduce(comm, got, own, 2, TUTTI_INT32, TUTTI_SUM, NULL));
	show("all_reduce", got, 2); // prints all_reduce 12 14
	must(tutti_reduce(comm, got, own, 2, TUTTI_INT32, TUTTI_MAX, 0, NULL));
	show("reduce", got, 2); // prints reduce 11 12
	must(tutti_reduce_scatter(comm, got, own, 1, TUTTI_INT32, TUTTI_SUM, NULL));
	show("reduce_scatter", got, 1); // prints reduce_scatter 12
	must(tutti_all_gather(comm, got, own, 2, TUTTI_INT32, NULL));
	show("all_gather", got, 4); // prints all_gather 1 2 11 12
	must(tutti_all_to_all(comm, got, own, 1, TUTTI_INT32, NULL));
	show("all_to_all", got, 2); // prints all_to_all 1 11
	must(tutti_gather(comm, got, own + 1, 1, TUTTI_INT32, 0, NULL));
	show("gather", got, 2); // prints gather 2 12
	must(tutti_scatter(comm, got, own, 1, TUTTI_INT32, 1, NULL));
	show("scatter", got, 1); // prints scatter 11
	must(tutti_broadcast(comm, got, 1, TUTTI_INT32, 1, NULL));
	show("broadcast", got, 1); // prints broadcast 12
	must(tutti_barrier(comm));
}

/* Starts a call on memory that the other rank maps, and waits for it later. */
static void overlap(tutti_comm comm) {
	void *memory;
	must(tutti_alloc(sizeof(int32_t), NULL, &memory));
	*(int32_t *)memory = 3;
	tutti_call call = {.operation = TUTTI_ALL_REDUCE, .type = TUTTI_INT32, .op = TUTTI_PROD, .dst = memory, .src = memory, .count = 1};
	tutti_pending pending;
	must(tutti_collective(comm, &call, &pending));
	must(tutti_wait(pending, -1));
	must(tutti_release(pending));
	show("started", memory, 1); // prints started 9
	must(tutti_free(memory));
}

static void messages(tutti_comm comm, int32_t own[2]) {
	int32_t got[2];
	int peer = 1 - me.rank, tag = 7;
	if (me.rank == 1) {
		must(tutti_send(comm, own, 2, TUTTI_INT32, peer, tag, NULL));
	} else {
		must(tutti_probe(comm, tag, &peer));
		must(tutti_recv(comm, got, 2, TUTTI_INT32, peer, tag, NULL));
		show("recv", got, 2); // prints recv 11 12
	}
	tutti_message both[] = {
		{.buf = own, .count = 1, .type = TUTTI_INT32, .peer = peer, .is_send = 1},
		{.buf = got, .count = 1, .type = TUTTI_INT32, .peer = peer},
	};
	must(tutti_exchange(comm, both, 2, NULL, NULL));
	show("exchange", got, 1); // prints exchange 11
}

/* Three more ways to a communicator. */
static void communicators(tutti_comm comm) {
	tutti_id id = {0};
	if (me.rank == 0) must(tutti_new_id(&id));
	must(tutti_broadcast(comm, &id, sizeof id, TUTTI_UINT8, 0, NULL)); /* or through a file, a store, MPI */

	tutti_comm made[3];
	must(tutti_join_id(&id, me.rank, me.size, 0, &made[0]));
	must(tutti_split(comm, 0, -me.rank, &made[1]));
	must(tutti_subset(comm, &me.rank, 1, &made[2]));
	int32_t places[6];
	for (int i = 0; i < 3; i++) {
		tutti_info info;
		must(tutti_describe(made[i], &info));
		places[2 * i] = info.rank, places[2 * i + 1] = info.size;
		must(tutti_barrier(made[i]));
		must(tutti_close(made[i]));
	}
	show("ranks and sizes", places, 6); // prints ranks and sizes 0 2 1 2 0 1
}

/* One rank gives up. The others hear of it, and all that are alive go on. */
static tutti_comm fail_and_go_on(tutti_comm comm) {
	if (me.rank == 1) {
		must(tutti_recv(comm, NULL, 0, TUTTI_UINT8, 0, 0, NULL));
		must(tutti_abort(comm, "a bad batch"));
	} else if (tutti_send(comm, NULL, 0, TUTTI_UINT8, 1, 0, NULL) == TUTTI_PEER || tutti_barrier(comm) == TUTTI_PEER) {
		show("failed by rank", &(int32_t){tutti_error_rank()}, 1); // prints failed by rank 1
	}
	if (tutti_check(comm) != TUTTI_OK) must(tutti_shrink(comm, &comm));
	must(tutti_grow(comm, &comm)); /* which would admit the replacement of a rank that had died */
	return comm;
}

/* A program returns a flag here that its signal handler sets. */
static int interrupted(void) { return 0; }

int main(void) {
	tutti_comm comm;
	tutti_set_interrupt(interrupted);
	must(tutti_join(&comm));
	must(tutti_describe(comm, &me));
	if (me.size != 2) return fprintf(stderr, "start two ranks: tutti run -n 2 -- ./a.out\n"), 2;
	must(tutti_set_call_timeout(comm, 300));

	int32_t own[2] = {10 * me.rank + 1, 10 * me.rank + 2};
	collectives(comm, own);
	overlap(comm);
	messages(comm, own);
	communicators(comm);
	must(tutti_close(fail_and_go_on(comm)));
}
