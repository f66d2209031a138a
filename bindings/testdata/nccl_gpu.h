/* The cases of nccl.c that need a GPU. */

enum { DEFAULT_COPY = 4 };

static int *on_gpu(int value) {
	int *memory;
	CUDA(cudaMalloc, &memory, sizeof value);
	CUDA(cudaMemcpy, memory, &value, sizeof value, DEFAULT_COPY);
	CUDA(cudaDeviceSynchronize);
	return memory;
}

static int after(cudaStream_t stream, const int *memory) {
	int value;
	CUDA(cudaMemcpyAsync, &value, memory, sizeof value, DEFAULT_COPY, stream);
	CUDA(cudaStreamSynchronize, stream);
	return value;
}

static _Atomic int naps;
static void nap(void *unused) { usleep(100000), naps++; }

/* Every call of a group waits for all of its streams, and all of them wait for it. */
static void group_streams(void) {
	use_gpu();
	OK(ncclCommInitAll(comms, 1, NULL));
	EACH(late, 2) {
		int *a = on_gpu(1), *b = on_gpu(2), *c = on_gpu(3), *dst = on_gpu(0), *other = on_gpu(0);
		CUDA(cudaLaunchHostFunc, streams[late], nap, NULL);
		CUDA(cudaMemcpyAsync, a, c, sizeof *a, DEFAULT_COPY, streams[late]);
		OK(ncclGroupStart());
		EACH(s, 2) OK(ncclAllReduce(s == late ? b : a, s == late ? other : dst, 1, ncclInt32, ncclSum, comms[0], streams[s]));
		OK(ncclGroupEnd());
		CHECK(after(streams[!late], dst) == 3 && after(streams[!late], other) == 2);
	}
	OK(ncclCommDestroy(comms[0]));
}

static void finalize_waits(void) {
	use_gpu();
	FAILS(ncclCommInitAll(comms, 1, (int[]){99}), ncclInvalidArgument, "no GPU 99");
	init_all();
	int *x[SIZE];
	EACH(r, SIZE) x[r] = on_gpu(r);
	ON_ALL(ncclAllReduce(x[r], x[r], 1, ncclInt32, ncclSum, ON));
	CUDA(cudaLaunchHostFunc, streams[0], nap, NULL);
	OK(ncclGroupStart());
	EACH(r, SIZE) OK(ncclAllReduce(x[r], x[r], 1, ncclInt32, ncclSum, ON));
	OK(ncclGroupEnd());
	OK(ncclCommFinalize(comms[0]));
	CHECK(naps == 1 && after(streams[SIZE], x[0]) == SIZE * TOTAL);
	EACH(r, SIZE) OK(ncclCommDestroy(comms[r]));
}

/* The default stream, on which ncclMemAlloc zeroes its memory, has carried a call of a communicator that has failed. */
static void alloc_after_abort(void) {
	void *memory;
	use_gpu();
	init_all();
	int *x[SIZE];
	EACH(r, SIZE) x[r] = on_gpu(r);
	ON_ALL(ncclAllReduce(x[r], x[r], 1, ncclInt32, ncclSum, ON));
	OK(ncclRecv(x[0], 1, ncclInt32, 1, comms[0], NULL));
	EACH(r, SIZE) OK(ncclCommAbort(comms[r]));
	OK(ncclMemAlloc(&memory, sizeof(int)));
	CHECK(after(streams[0], memory) == 0 && ncclMemFree(memory) == 0);
}

/* The first call waits for the peers, and so does a message whose peer never comes. */
static void nonblocking_calls(void) {
	alarm(120);
	use_gpu();
	init_nonblocking();
	int *x[SIZE];
	EACH(r, SIZE) x[r] = on_gpu(r);
	EACH(r, SIZE) CHECK(ncclAllReduce(x[r], x[r], 1, ncclInt32, ncclSum, ON) == ncclInProgress);
	EACH(r, SIZE) CHECK(settled(comms[r], ncclInProgress) == 0 && after(streams[r], x[r]) == TOTAL);
	CHECK(ncclRecv(x[0], 1, ncclInt32, 1, comms[0], streams[0]) == ncclInProgress);
	EACH(r, SIZE) OK(ncclCommAbort(comms[r]));
	CUDA(cudaDeviceSynchronize);
}

/* A thread's own default stream is the caller's, whichever thread queues the call. */
static void own_stream(void) {
	const cudaStream_t per_thread = (cudaStream_t)2;
	use_gpu();
	EACH(i, 2) OK(ncclCommInitAll(&comms[i], 1, NULL));
	int *src = on_gpu(1), *late = on_gpu(2), *dst[] = {on_gpu(0), on_gpu(0)};
	CUDA(cudaLaunchHostFunc, per_thread, nap, NULL);
	CUDA(cudaMemcpyAsync, src, late, sizeof *src, DEFAULT_COPY, per_thread);
	OK(ncclGroupStart());
	EACH(i, 2) OK(ncclAllReduce(src, dst[i], 1, ncclInt32, ncclSum, comms[i], per_thread));
	OK(ncclGroupEnd());
	EACH(i, 2) CHECK(after(per_thread, dst[i]) == 2 && ncclCommDestroy(comms[i]) == 0);
}

/* Runs fn in two processes, whose comms[0] and comms[1] are two communicators among them. */
static void in_pair(void (*fn)(int rank)) {
	struct { _Atomic int ready; ncclUniqueId ids[2]; } *shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANON, -1, 0);
	int rank = fork() == 0, status;
	alarm(60);
	if (rank == 1 && getenv("TEST_SECOND_GPU")) {
		OK(setenv("TUTTI_GPU", getenv("TEST_SECOND_GPU"), 1));
		OK(setenv("TUTTI_GPU_TOKEN", getenv("TEST_SECOND_TOKEN"), 1));
	}
	use_gpu();
	if (rank == 0) EACH(i, 2) OK(ncclGetUniqueId(&shared->ids[i]));
	for (shared->ready++; shared->ready < 2;) usleep(1000);
	EACH(i, 2) OK(ncclCommInitRank(&comms[i], 2, shared->ids[i], rank));
	fn(rank);
	EACH(i, 2) OK(ncclCommDestroy(comms[i]));
	if (rank == 0) CHECK(wait(&status) > 0 && status == 0);
}

/* A group's communicators go in the program's order: one rank makes no group, and the second call uses the first's result. */
static void ordered_calls(int rank) {
	/* The first call of comms[1] will wait for rank 1, which is late. Nothing but the order then holds back comms[0]. */
	OK(ncclBcast(on_gpu(0), 1, ncclInt32, 0, comms[0], streams[0]));
	for (int first = 1; first >= 0; first--) {
		int *x = on_gpu(rank + 2);
		if (rank == 1) nap(NULL);
		if (rank == 0) OK(ncclGroupStart());
		OK(ncclAllReduce(x, x, 1, ncclInt32, ncclSum, comms[first], streams[0]));
		OK(ncclAllReduce(x, x, 1, ncclInt32, ncclProd, comms[!first], streams[0]));
		if (rank == 0) OK(ncclGroupEnd());
		CHECK(after(streams[0], x) == 25);
	}
}

static void group_order(void) { in_pair(ordered_calls); }

/* The same, where one thread drives all ranks of both. */
static void group_order_of_ranks(void) {
	ncclComm_t both[2][SIZE];
	use_gpu();
	EACH(i, 2) OK(ncclCommInitAll(both[i], SIZE, (int[SIZE]){0}));
	EACH(round, 8) {
		int *x[SIZE], first = round % 2;
		EACH(r, SIZE) x[r] = on_gpu(r);
		ON_ALL(ncclAllReduce(x[r], x[r], 1, ncclInt32, ncclSum, both[first][r], streams[r]) ||
		       ncclAllReduce(x[r], x[r], 1, ncclInt32, ncclProd, both[!first][r], streams[r]));
		EACH(r, SIZE) CHECK(after(streams[r], x[r]) == TOTAL * TOTAL * TOTAL);
	}
	EACH(i, 2) EACH(r, SIZE) OK(ncclCommDestroy(both[i][r]));
}

/* Only a remote GPU's graphs can hold calls. */
static void captured_calls(int rank) {
	int *x = on_gpu(rank + 1), *y = on_gpu(0);
	void *captured, *ready, *event;
	CUDA(cudaEventCreate, &event);
	CUDA(cudaStreamBeginCapture, streams[0], 0);
	OK(ncclAllReduce(x, x, 1, ncclInt32, ncclSum, comms[0], streams[0]));
	CUDA(cudaEventRecord, event, streams[0]);
	CUDA(cudaStreamWaitEvent, streams[1], event, 0);
	OK(ncclGroupStart() || ncclSend(x, 1, ncclInt32, !rank, comms[1], streams[0]));
	OK(ncclRecv(y, 1, ncclInt32, !rank, comms[1], streams[1]) || ncclGroupEnd());
	CUDA(cudaMemcpyAsync, x, y, sizeof *x, DEFAULT_COPY, streams[0]);
	CUDA(cudaStreamEndCapture, streams[0], &captured);
	CUDA(cudaGraphInstantiate, &ready, captured, 0ULL);
	CHECK(after(streams[0], x) == rank + 1);
	EACH(i, 3) CUDA(cudaGraphLaunch, ready, streams[2]);
	CHECK(after(streams[2], x) == 12 && after(streams[2], y) == 12);
}

static void graph(void) { in_pair(captured_calls); }

enum { MIXED = 4 };

/* The odd ranks use the server. The even ones have a GPU of their own, whose runtime TEST_LOCAL_RUNTIME names. */
static void mixed_rank(int rank, ncclUniqueId *id, _Atomic int *ready) {
	static int host[MIXED * COUNT];
	int *src, *dst, next = (rank + 1) % MIXED, previous = (rank + MIXED - 1) % MIXED;
	ncclComm_t comm;
	cudaStream_t stream;
	alarm(120);
	if (rank % 2 == 0) OK(unsetenv("TUTTI_GPU"));
	CHECK((libcudart = dlopen(rank % 2 ? "libcudart.so.13" : getenv("TEST_LOCAL_RUNTIME"), RTLD_NOW)));
	if (rank == 0) OK(ncclGetUniqueId(id));
	for (++*ready; *ready < MIXED;) usleep(1000);
	OK(ncclCommInitRank(&comm, MIXED, *id, rank));
	CUDA(cudaStreamCreateWithFlags, &stream, 1);
	CUDA(cudaMalloc, &src, sizeof host);
	CUDA(cudaMalloc, &dst, sizeof host);
	EACH(i, MIXED * COUNT) host[i] = 10 * i + rank;
	CUDA(cudaMemcpyAsync, src, host, sizeof host, DEFAULT_COPY, stream);
#define GIVES(call, n, value)                                                        \
	do {                                                                         \
		OK(call);                                                            \
		CUDA(cudaMemcpyAsync, host, dst, sizeof host, DEFAULT_COPY, stream); \
		CUDA(cudaStreamSynchronize, stream);                                 \
		EACH(i, n) CHECK(host[i] == (value));                                \
	} while (0)
	GIVES(ncclAllReduce(src, dst, COUNT, ncclInt32, ncclSum, comm, stream), COUNT, 40 * i + 6);
	GIVES(ncclAllGather(src, dst, COUNT, ncclInt32, comm, stream), MIXED * COUNT, 10 * (i % COUNT) + i / COUNT);
	GIVES(ncclReduceScatter(src, dst, COUNT, ncclInt32, ncclSum, comm, stream), COUNT, 40 * (rank * COUNT + i) + 6);
	EACH(root, MIXED) GIVES(ncclBroadcast(src, dst, COUNT, ncclInt32, root, comm, stream), COUNT, 10 * i + root);
	EACH(root, MIXED) GIVES(ncclReduce(src, dst, COUNT, ncclInt32, ncclSum, root, comm, stream), rank == root ? COUNT : 0, 40 * i + 6);
	OK(ncclGroupStart() || ncclSend(src, COUNT, ncclInt32, next, comm, stream) || ncclRecv(dst, COUNT, ncclInt32, previous, comm, stream));
	GIVES(ncclGroupEnd(), COUNT, 10 * i + previous);
	OK(ncclCommDestroy(comm));
	exit(0);
}

static void mixed(void) {
	struct { _Atomic int ready; ncclUniqueId id; } *shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANON, -1, 0);
	int status;
	EACH(rank, MIXED) if (fork() == 0) mixed_rank(rank, &shared->id, &shared->ready);
	EACH(rank, MIXED) CHECK(wait(&status) > 0 && status == 0);
}
