// The part of a timing program that is the same for every C peer. It mirrors bench.Workload step by
// step: the same buffers, data, warm-up, barriers, clock readings and check.
//
// The program that includes it defines the four functions declared below, and calls serve.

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

static struct {
	enum operation op;
	size_t bytes;                // as asked for
	size_t count;                // floats in a block
	size_t dst_count, src_count; // floats in a buffer
	float *dst, *src;
	size_t phase;
} work = {.op = OPERATIONS};

static void allocate(void); // sets work.dst and work.src
static void release(void);
static void barrier(void);
static void call(void);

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

enum { PERIOD = 1021, ALL_RANKS = -1, NO_RANK = -2 };

static float input[PERIOD];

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

static void write_source(void) {
	work.phase++;
	for (size_t done = 0, at = work.phase % PERIOD; done < work.src_count; at = 0) {
		size_t n = least(PERIOD - at, work.src_count - done);
		memcpy(work.src + done, input + at, n * sizeof(float));
		done += n;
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

static int64_t count_wrong(void) {
	int64_t wrong = 0;
	for (size_t block = 0; block * work.count < work.dst_count; block++) {
		if (origin(block) == NO_RANK) continue;
		float want[PERIOD], *got = work.dst + block * work.count;
		pattern(want, origin(block));
		size_t at = ((shapes[work.op].src_wide ? rank * work.count : 0) + work.phase) % PERIOD;
		for (size_t done = 0; done < work.count; at = 0) {
			size_t n = least(PERIOD - at, work.count - done);
			for (size_t i = 0; i < n; i++) wrong += got[done + i] != want[at + i];
			done += n;
		}
	}
	return wrong;
}

// prepare makes the buffers for an operation, unless they are the last one's.
static void prepare(const char *name, size_t bytes) {
	enum operation op = 0;
	while (op < OPERATIONS && strcmp(shapes[op].name, name)) op++;
	if (op == OPERATIONS) {
		fprintf(stderr, "unknown operation %s\n", name);
		exit(2);
	}
	if (op == work.op && bytes == work.bytes) return;
	release();
	work.op = op;
	work.bytes = bytes;
	work.count = bytes / sizeof(float) / (shapes[op].dst_wide || shapes[op].src_wide ? ranks : 1);
	if (work.count == 0 && bytes > 0) work.count = 1;
	if (op == BARRIER) work.count = 0;
	work.dst_count = work.count * (shapes[op].dst_wide ? ranks : 1);
	work.src_count = work.count * (shapes[op].src_wide ? ranks : 1);
	allocate();
	pattern(input, rank);
}

static int64_t together(long calls) {
	barrier();
	int64_t start = now();
	while (calls--) call();
	return now() - start;
}

static int64_t run(long calls, bool fresh) {
	if (!fresh) return together(calls);
	int64_t total = 0;
	while (calls--) {
		write_source();
		total += together(1);
	}
	return total;
}

struct batch {
	int64_t timed, wall, wrong;
};

static struct batch batch(long calls, bool fresh) {
	memset(work.dst, 0xFF, work.dst_count * sizeof(float));
	write_source();
	run(calls, fresh);
	int64_t start = now(), timed = run(calls, fresh), wall = now() - start;
	return (struct batch){timed, wall, count_wrong()};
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
	int fresh;
	while (fscanf(orders, "%31s %zu %ld %d", name, &bytes, &calls, &fresh) == 4) {
		prepare(name, bytes);
		struct batch b = batch(calls, fresh);
		dprintf(fd, "%lld %lld %lld\n", (long long)b.timed, (long long)b.wall, (long long)b.wrong);
	}
}
