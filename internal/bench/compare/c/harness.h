// The part of a timing program that is the same for every library in C. It mirrors bench.Workload and
// bench.Training step by step: the same buffers, data, warm-up, barriers, clock readings and check.
//
// The program that includes it sets rank and ranks, defines barrier and call, and calls serve.

#define _GNU_SOURCE
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>

enum operation { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALLTOALL, BROADCAST, REDUCE, GATHER, SCATTER, SENDRECV, BARRIER, PINGPONG, OPERATIONS };

// A wide buffer has a block for each rank. The root is rank 0.
static const struct {
	const char *name;
	bool dst_wide, src_wide;
} shapes[OPERATIONS] = {
	{"all_reduce", 0, 0}, {"all_gather", 1, 0}, {"reduce_scatter", 0, 1}, {"alltoall", 1, 1},
	{"broadcast", 0, 0}, {"reduce", 0, 0}, {"gather", 1, 0}, {"scatter", 0, 1},
	{"sendrecv", 0, 0}, {"barrier", 0, 0}, {"pingpong", 0, 0},
};

static int rank, ranks;

enum data { UNCHANGED, FRESH, TRAINING };

// The buffers of one call.
struct buffers {
	size_t count;                // floats in a block
	size_t dst_count, src_count; // floats in a buffer
	float *dst, *src;
	size_t phase; // how far the data is shifted
};

enum { LENGTHS = 7 };
static const int length_order[LENGTHS] = {3, 0, 5, 1, 6, 2, 4};

static struct {
	enum operation op;
	enum data data;
	size_t bytes;                    // as asked for
	struct buffers buffers[LENGTHS]; // only TRAINING has more than the first
} work = {.op = OPERATIONS};

static void barrier(void);
static void call(const struct buffers *b);

static _Noreturn void fail(const char *what) {
	perror(what);
	exit(1);
}

// private_floats returns memory as a careful program gets it: aligned, with the system's usual pages.
static float *private_floats(size_t count) {
	void *p;
	if (posix_memalign(&p, 4096, count * sizeof(float) + 1)) fail("posix_memalign");
	return p;
}

static int64_t now(void) {
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * INT64_C(1000000000) + t.tv_nsec;
}

static size_t least(size_t a, size_t b) { return a < b ? a : b; }
static size_t most(size_t a, size_t b) { return a > b ? a : b; }

enum { PERIOD = 1021, PIECE = 1024 / sizeof(float), ALL_RANKS = -1, NO_RANK = -2 };

static float input[PERIOD];
static float (*expected)[PERIOD]; // for each block of the result

// pattern sets one period of a rank's data, or of the sum over all ranks.
static void pattern(float *p, int of) {
	for (int i = 0; i < PERIOD; i++) {
		p[i] = 0;
		for (int r = 0; r < ranks; r++) {
			uint64_t h = (uint64_t)(r * PERIOD + i + 1) * UINT64_C(0x9E3779B97F4A7C15);
			if (of == r || of == ALL_RANKS) p[i] += 1 + (h >> 32) % 127;
		}
	}
}

// The compiler would put a string instruction in place of a short memcpy; Go's copy uses vector stores.
static void *(*volatile const copy)(void *, const void *, size_t) = memcpy;

static void write_source(const struct buffers *b) {
	for (size_t done = 0, at = b->phase % PERIOD; done < b->src_count;) {
		size_t n = least(least(PIECE, PERIOD - at), b->src_count - done);
		copy(b->src + done, input + at, n * sizeof(float));
		done += n;
		at = at + n == PERIOD ? 0 : at + n;
	}
}

// origin returns the rank whose data a block of the result holds.
static int origin(int block) {
	switch (work.op) {
	case ALL_REDUCE: case REDUCE_SCATTER: return ALL_RANKS;
	case ALL_GATHER: case ALLTOALL: return block;
	case REDUCE: return rank == 0 ? ALL_RANKS : NO_RANK;
	case GATHER: return rank == 0 ? block : NO_RANK;
	case BROADCAST: return rank == 0 ? NO_RANK : 0;
	case SCATTER: return 0;
	case SENDRECV: case PINGPONG: return (rank + ranks - 1) % ranks;
	default: return NO_RANK;
	}
}

static int64_t count_wrong(const struct buffers *b) {
	int64_t wrong = 0;
	for (size_t block = 0; block * b->count < b->dst_count; block++) {
		if (origin(block) == NO_RANK) continue;
		const float *want = expected[block], *got = b->dst + block * b->count;
		size_t at = ((shapes[work.op].src_wide ? rank * b->count : 0) + b->phase) % PERIOD;
		for (size_t done = 0; done < b->count; at = 0) {
			size_t n = least(PERIOD - at, b->count - done);
			if (memcmp(got + done, want + at, n * sizeof(float)))
				for (size_t i = 0; i < n; i++) wrong += got[done + i] != want[at + i];
			done += n;
		}
	}
	return wrong;
}

static struct buffers allocate(size_t count) {
	struct buffers b = {
		.count = count,
		.dst_count = count * (shapes[work.op].dst_wide ? ranks : 1),
		.src_count = count * (shapes[work.op].src_wide ? ranks : 1),
	};
	b.dst = private_floats(b.dst_count);
	b.src = private_floats(b.src_count);
	memset(b.dst, 0, b.dst_count * sizeof(float));
	return b;
}

// varied returns the length of a block in a round's ith call.
static size_t varied(size_t count, int i) {
	if (count == 0) return 0;
	size_t step = most(1, count / 16), below = LENGTHS / 2 * step;
	return (count > below ? count - below : 1) + length_order[i] * step;
}

// prepare makes the buffers for an operation, unless they are the last one's.
static void prepare(const char *name, size_t bytes, enum data data) {
	enum operation op = 0;
	while (op < OPERATIONS && strcmp(shapes[op].name, name)) op++;
	if (op == OPERATIONS) {
		fprintf(stderr, "unknown operation %s\n", name);
		exit(2);
	}
	if (op == work.op && bytes == work.bytes && data == work.data) return;
	work.op = op;
	work.bytes = bytes;
	work.data = data;

	for (int i = 0; i < LENGTHS; i++) {
		free(work.buffers[i].dst);
		free(work.buffers[i].src);
	}
	memset(work.buffers, 0, sizeof work.buffers);
	size_t count = most(1, bytes / sizeof(float) / (shapes[op].dst_wide || shapes[op].src_wide ? ranks : 1));
	if (bytes == 0 || op == BARRIER) count = 0;
	if (data != TRAINING) work.buffers[0] = allocate(count);
	else for (int i = 0; i < LENGTHS; i++) work.buffers[i] = allocate(varied(count, i));

	pattern(input, rank);
	if (!(expected = realloc(expected, ranks * sizeof *expected))) fail("realloc");
	for (int block = 0; block < ranks; block++) pattern(expected[block], origin(block));
}

struct batch {
	int64_t timed, wall, wrong;
};

static int64_t together(const struct buffers *b, long calls) {
	barrier();
	int64_t start = now();
	while (calls--) call(b);
	return now() - start;
}

static int64_t run(struct buffers *b, long calls) {
	if (work.data == UNCHANGED) return together(b, calls);
	int64_t total = 0;
	while (calls--) {
		b->phase++;
		write_source(b);
		total += together(b, 1);
	}
	return total;
}

static struct batch one_buffer_batch(long calls) {
	struct buffers *b = work.buffers;
	memset(b->dst, 0xFF, b->dst_count * sizeof(float));
	b->phase++;
	write_source(b);
	run(b, calls);
	int64_t start = now(), timed = run(b, calls), wall = now() - start;
	return (struct batch){timed, wall, count_wrong(b)};
}

static int64_t training_loop(long rounds, bool communicate, int64_t *wrong) {
	barrier();
	int64_t start = now();
	while (rounds--) {
		for (struct buffers *b = work.buffers; b < work.buffers + LENGTHS; b++) {
			b->phase += communicate;
			write_source(b);
			if (communicate) call(b);
			*wrong += count_wrong(b);
		}
	}
	barrier();
	return now() - start;
}

static struct batch training_batch(long rounds) {
	int64_t wrong = 0;
	training_loop(rounds, true, &wrong);
	int64_t with = training_loop(rounds, true, &wrong);
	training_loop(1, false, &wrong);
	int64_t added = (with - training_loop(rounds, false, &wrong)) / LENGTHS;
	return (struct batch){added > 0 ? added : 1, with, wrong};
}

// serve sleeps on a Unix socket, and runs the batches that it is asked for until that closes.
static void serve(const char *path) {
	struct sockaddr_un addr = {.sun_family = AF_UNIX};
	snprintf(addr.sun_path, sizeof addr.sun_path, "%s", path);
	int fd = socket(AF_UNIX, SOCK_STREAM, 0);
	if (fd < 0 || connect(fd, (struct sockaddr *)&addr, sizeof addr)) fail(path);
	FILE *orders = fdopen(fd, "r");
	char name[32];
	size_t bytes;
	long calls;
	int data;
	while (fscanf(orders, "%31s %zu %ld %d", name, &bytes, &calls, &data) == 4) {
		prepare(name, bytes, data);
		struct batch b = data == TRAINING ? training_batch(calls) : one_buffer_batch(calls);
		dprintf(fd, "%lld %lld %lld\n", (long long)b.timed, (long long)b.wall, (long long)b.wrong);
	}
}
