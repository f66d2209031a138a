// Times all_reduce and pingpong of float32 data through tutti's C interface.
//
//   tutti blocking SOCKET  makes each call
//   tutti started SOCKET   starts each call, waits for it and releases it

#include "harness.h"

#include <tutti.h>

static tutti_comm comm;
static bool started;

static void must(tutti_status status) {
	if (status == TUTTI_OK) return;
	fprintf(stderr, "%s\n", tutti_error());
	exit(1);
}

static void barrier(void) { must(tutti_barrier(comm)); }

static void finish(tutti_pending pending) {
	must(tutti_wait(pending, -1));
	must(tutti_release(pending));
}

static void all_reduce(const struct buffers *b) {
	if (!started) {
		must(tutti_all_reduce(comm, b->dst, b->src, b->count, TUTTI_FLOAT32, TUTTI_SUM, NULL));
		return;
	}
	tutti_call c = {.operation = TUTTI_ALL_REDUCE, .type = TUTTI_FLOAT32, .op = TUTTI_SUM, .dst = b->dst, .src = b->src, .count = b->count};
	tutti_pending pending;
	must(tutti_collective(comm, &c, &pending));
	finish(pending);
}

static void message(const struct buffers *b, bool is_send) {
	tutti_message m = {.buf = is_send ? b->src : b->dst, .count = b->count, .type = TUTTI_FLOAT32, .peer = 1 - rank, .is_send = is_send};
	if (started) {
		tutti_pending pending;
		must(tutti_exchange(comm, &m, 1, NULL, &pending));
		finish(pending);
	} else if (is_send) {
		must(tutti_send(comm, m.buf, m.count, m.type, m.peer, m.tag, NULL));
	} else {
		must(tutti_recv(comm, m.buf, m.count, m.type, m.peer, m.tag, NULL));
	}
}

static void call(const struct buffers *b) {
	if (work.op == ALL_REDUCE) {
		all_reduce(b);
	} else {
		message(b, rank == 0);
		message(b, rank == 1);
	}
}

int main(int argc, char **argv) {
	if (argc != 3 || (!(started = !strcmp(argv[1], "started")) && strcmp(argv[1], "blocking"))) {
		fprintf(stderr, "usage: %s blocking|started SOCKET\n", argv[0]);
		return 2;
	}
	tutti_info info;
	must(tutti_join(&comm));
	must(tutti_describe(comm, &info));
	rank = info.rank;
	ranks = info.size;
	serve(argv[2]);
	must(tutti_close(comm));
	return 0;
}
