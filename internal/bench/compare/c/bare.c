// Times all_reduce and pingpong of two processes with no library: spinning flags, and no checks of
// any kind. It shows what the machine allows.
//
//   bare WAY CPU0 CPU1 SOCKET
//
// With private buffers, WAY is staged (through shared slots), tray (a slot comes back with the sum or
// the answer in it), kernel (process_vm_readv) or tcp. With buffers that both processes map, it is both,
// sender or receiver: who copies a message. The suffix -stream asks for non-temporal stores of the result,
// -past for those into the slots, and -deep for many short slots that outgrow a core's cache.

#include "harness.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>
#ifdef __AVX__
#include <immintrin.h>
#endif

static enum { STAGED, TRAY, KERNEL, TCP, BOTH, SENDER, RECEIVER, WAYS } way;
static const char *const way_names[WAYS] = {"staged", "tray", "kernel", "tcp", "both", "sender", "receiver"};
static bool stream, past;

enum { PIECE = 16384, SLOTS = 256, BESIDE_FLAG = 12, SCRATCH = 65536 }; // in floats, but for SLOTS
static size_t piece = PIECE, depth = 4;                                  // how much of those is in use

// A side is what one process writes and the other reads.
static struct side {
	_Alignas(128) atomic_size_t arrivals;
	_Alignas(128) atomic_size_t taken;
	_Alignas(128) float *dst, *src;
	pid_t pid;
	struct slot {
		_Alignas(128) atomic_size_t number;
		size_t taken; // a copy, which saves the reader a cache miss
		float few[BESIDE_FLAG];
		_Alignas(64) float many[PIECE];
	} slots[SLOTS];
} *mine, *theirs;

static int memfd, sock;
static char *mapping;
static size_t mapped;
static _Alignas(64) float scratch[SCRATCH];

static void await(atomic_size_t *flag, size_t value) {
	while (atomic_load_explicit(flag, memory_order_acquire) < value) {}
}

static void publish(atomic_size_t *flag, size_t value) { atomic_store_explicit(flag, value, memory_order_release); }

static void barrier(void) {
	static size_t arrivals;
	publish(&mine->arrivals, ++arrivals);
	await(&theirs->arrivals, arrivals);
}

static void allocate(void) {
	if (way < BOTH) {
		work.dst = private_floats(work.count);
		work.src = private_floats(work.count);
	} else {
		size_t one = (work.count * sizeof(float) / 4096 + 1) * 4096;
		mapped = 4 * one;
		if (ftruncate(memfd, mapped)) fail("ftruncate");
		// Both processes map the same range, so that a pointer means the same in each.
		if (mmap(mapping, mapped, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, memfd, 0) == MAP_FAILED) fail("mmap");
		madvise(mapping, mapped, MADV_HUGEPAGE);
		work.dst = (float *)(mapping + 2 * rank * one);
		work.src = (float *)(mapping + (2 * rank + 1) * one);
	}
	mine->dst = work.dst;
	mine->src = work.src;
	barrier();
}

static void release(void) {
	if (way >= BOTH) return;
	free(work.dst);
	free(work.src);
}

// add writes a+b to dst and, unless it is NULL, to also. Both are aligned for vectors.
static inline void add(float *restrict dst, float *restrict also, const float *a, const float *b, size_t n) {
	size_t i = 0;
#ifdef __AVX__
	if (stream) {
		for (; i + 8 <= n; i += 8) {
			__m256 sum = _mm256_add_ps(_mm256_loadu_ps(a + i), _mm256_loadu_ps(b + i));
			_mm256_stream_ps(dst + i, sum);
			if (also) _mm256_stream_ps(also + i, sum);
		}
		_mm_sfence();
	}
#endif
	for (; i < n; i++) {
		float sum = a[i] + b[i];
		dst[i] = sum;
		if (also) also[i] = sum;
	}
}

static void copy(float *dst, const float *src, size_t n, bool past_cache) {
	size_t i = 0;
#ifdef __AVX__
	if (past_cache) {
		for (; i + 8 <= n; i += 8) _mm256_stream_ps(dst + i, _mm256_loadu_ps(src + i));
		_mm_sfence();
	}
#endif
	memcpy(dst + i, src + i, (n - i) * sizeof(float));
}

static size_t given, taken, they_took; // slots

static void give(size_t at) {
	if (given - they_took == depth) await(&theirs->taken, ++they_took);
	struct slot *s = &mine->slots[given & (depth - 1)];
	size_t n = least(piece, work.count - at);
	if (n <= BESIDE_FLAG) memcpy(s->few, work.src + at, n * sizeof(float));
	else copy(s->many, work.src + at, n, past);
	s->taken = taken;
	publish(&s->number, ++given);
}

static void take(size_t at) {
	struct slot *s = &theirs->slots[taken & (depth - 1)];
	size_t n = least(piece, work.count - at);
	await(&s->number, taken + 1);
	if (s->taken > they_took) they_took = s->taken;
	float *data = n <= BESIDE_FLAG ? s->few : s->many;
	if (work.op == ALL_REDUCE) add(work.dst + at, NULL, work.src + at, data, n);
	else copy(work.dst + at, data, n, stream);
	publish(&mine->taken, ++taken);
}

static bool fetch(float *dst, float *src, size_t n) {
	struct iovec here = {dst, n * sizeof(float)}, there = {src, n * sizeof(float)};
	return process_vm_readv(theirs->pid, &here, 1, &there, 1, 0) == (ssize_t)here.iov_len;
}

// moved returns the bytes that a call on the socket moved without waiting.
static size_t moved(ssize_t n) {
	if (n == 0 || (n < 0 && errno != EAGAIN)) fail("socket");
	return n < 0 ? 0 : n;
}

static void tcp_all_reduce(void) {
	size_t total = work.count * sizeof(float), sent = 0, summed = 0, held = 0;
	while (sent < total || summed < total) {
		size_t limit = least(total, summed + 2 * sizeof scratch); // what is in flight stays in the cache
		if (sent < limit) sent += moved(send(sock, (char *)work.src + sent, limit - sent, MSG_DONTWAIT));
		size_t want = least(sizeof scratch, total - summed);
		if (held < want) held += moved(recv(sock, (char *)scratch + held, want - held, MSG_DONTWAIT));
		if (held < want) continue;
		size_t at = summed / sizeof(float);
		add(work.dst + at, NULL, work.src + at, scratch, held / sizeof(float));
		summed += held;
		held = 0;
	}
}

static size_t half(void) { return work.count / 32 * 16; }

// add_in_slot adds a to a slot, and writes the sum to dst too.
static void add_in_slot(float *restrict dst, float *restrict slot, const float *a, size_t n) {
	size_t i = 0;
#ifdef __AVX__
	if (stream) {
		for (; i + 8 <= n; i += 8) {
			__m256 sum = _mm256_add_ps(_mm256_loadu_ps(a + i), _mm256_loadu_ps(slot + i));
			_mm256_storeu_ps(slot + i, sum);
			_mm256_stream_ps(dst + i, sum);
		}
		_mm_sfence();
	}
#endif
	for (; i < n; i++) dst[i] = slot[i] += a[i];
}

// piece_of returns the length of the kth piece of a rank's half, and sets where it starts.
static size_t piece_of(int owner, size_t k, size_t *at) {
	size_t end = owner ? work.count : half();
	*at = least((owner ? half() : 0) + k * piece, end);
	return least(piece, end - *at);
}

// tray_all_reduce has three pieces under way: one is put in a slot, one summed, and one taken out.
static void tray_all_reduce(void) {
	size_t pieces = (work.count - half() + piece - 1) / piece, at, n;
	for (size_t k = 0; k < pieces + 2; k++) {
		if (k < pieces) {
			n = piece_of(1 - rank, k, &at);
			memcpy(mine->slots[k % 3].many, work.src + at, n * sizeof(float));
			publish(&mine->slots[0].number, given + k + 1);
		}
		if (k >= 1 && k <= pieces) {
			n = piece_of(rank, k - 1, &at);
			await(&theirs->slots[0].number, given + k);
			add_in_slot(work.dst + at, theirs->slots[(k - 1) % 3].many, work.src + at, n);
			publish(&mine->taken, given + k);
		}
		if (k >= 2) {
			n = piece_of(1 - rank, k - 2, &at);
			await(&theirs->taken, given + k - 1);
			copy(work.dst + at, mine->slots[(k - 2) % 3].many, n, stream);
		}
	}
	given += pieces;
}

static void all_reduce(void) {
	size_t n = work.count, from = rank ? half() : 0, to = rank ? n : half();
	switch (way) {
	case TCP: tcp_all_reduce(); return;
	case TRAY: tray_all_reduce(); return;
	case STAGED:
		give(0);
		for (size_t at = 0; at < n; at += piece) {
			if (at + piece < n) give(at + piece);
			take(at);
		}
		return;
	case KERNEL:
		barrier();
		for (size_t at = from; at < to; at += SCRATCH) {
			fetch(scratch, theirs->src + at, least(SCRATCH, to - at));
			add(work.dst + at, NULL, work.src + at, scratch, least(SCRATCH, to - at));
		}
		barrier();
		fetch(work.dst + (rank ? 0 : to), theirs->dst + (rank ? 0 : to), n - (to - from));
		break;
	default:
		barrier();
		add(work.dst + from, theirs->dst + from, work.src + from, theirs->src + from, to - from);
	}
	barrier();
}

// tray_message uses rank 0's slots in both directions. Its sender has just emptied them.
static void tray_message(bool sending) {
	enum { DEPTH = 8 };
	struct slot *slots = (rank ? theirs : mine)->slots;
	size_t step = work.count > PIECE * DEPTH ? PIECE : PIECE / 8;
	for (size_t at = 0, k = 0; at < work.count; at += step, k++) {
		size_t n = least(step, work.count - at);
		if (sending) {
			if (k >= DEPTH) await(&theirs->taken, given + 1 - DEPTH);
			memcpy(slots[k % DEPTH].many, work.src + at, n * sizeof(float));
			publish(&mine->slots[0].number, ++given);
		} else {
			await(&theirs->slots[0].number, given + 1);
			copy(work.dst + at, slots[k % DEPTH].many, n, stream);
			publish(&mine->taken, ++given);
		}
	}
}

static void message(bool sending) {
	size_t n = work.count;
	if (way == TRAY) {
		tray_message(sending);
		return;
	}
	if (way == STAGED) {
		for (size_t at = 0; at < n; at += piece) sending ? give(at) : take(at);
		return;
	}
	size_t cut = way == SENDER ? n : way == BOTH ? half() : 0; // the sender copies what is before it
	barrier();
	if (sending) copy(theirs->dst, work.src, cut, stream);
	else if (way == KERNEL) fetch(work.dst, theirs->src, n);
	else copy(work.dst + cut, theirs->src + cut, n - cut, stream);
	barrier();
}

static void call(void) {
	if (work.op == ALL_REDUCE) {
		all_reduce();
	} else {
		message(rank == 0);
		message(rank == 1);
	}
}

static void tcp_pair(int ends[2]) {
	struct sockaddr_in addr = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
	struct sockaddr *at = (struct sockaddr *)&addr;
	socklen_t size = sizeof addr;
	int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
	if (bind(listener, at, size) || listen(listener, 1) || getsockname(listener, at, &size)) fail("listen");
	ends[0] = socket(AF_INET, SOCK_STREAM, 0);
	if (connect(ends[0], at, size) || (ends[1] = accept(listener, NULL, NULL)) < 0) fail("connect");
	close(listener);
	for (int i = 0; i < 2; i++) setsockopt(ends[i], IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
}

// split becomes two processes, each on its processor.
static void split(char **cpus) {
	struct side *sides = mmap(NULL, 2 * sizeof *sides, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	mapping = mmap(NULL, (size_t)1 << 36, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	memfd = memfd_create("bare", 0);
	if (sides == MAP_FAILED || mapping == MAP_FAILED || memfd < 0) fail("shared memory");
	int ends[2] = {-1, -1};
	if (way == TCP) tcp_pair(ends);
	pid_t child = fork();
	if (child < 0) fail("fork");
	rank = child == 0;
	ranks = 2;
	mine = &sides[rank];
	theirs = &sides[1 - rank];
	sock = ends[rank];
	mine->pid = getpid();
	if (rank == 1) prctl(PR_SET_PDEATHSIG, SIGKILL);
	else prctl(PR_SET_PTRACER, child);

	cpu_set_t set;
	CPU_ZERO(&set);
	CPU_SET(atoi(cpus[rank]), &set);
	if (sched_setaffinity(0, sizeof set, &set)) fail("sched_setaffinity");
	barrier();
}

int main(int argc, char **argv) {
	while (argc == 5 && way < WAYS && strncmp(argv[1], way_names[way], strlen(way_names[way]))) way++;
	if (argc != 5 || way == WAYS) {
		fprintf(stderr, "usage: %s WAY CPU0 CPU1 SOCKET\n", argv[0]);
		return 2;
	}
	stream = strstr(argv[1], "-stream");
	past = strstr(argv[1], "-past");
	if (strstr(argv[1], "-deep")) {
		piece = PIECE / 8;
		depth = SLOTS;
	}
	split(argv + 2);
	if (way == KERNEL && !fetch(scratch, scratch, 1)) way = STAGED; // a container may forbid it
	serve(argv[4]);
	wait(NULL);
	return 0;
}
