/* Uses libnccl on host memory. Given "gpu" as well, the cases of one thread use memory that CUDA has pinned, which
 * takes the GPU's path and can still be read here. */
#define LAST_ERROR ncclGetLastError(NULL)
#include "check.h"

#include <dirent.h>
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/mman.h>

#include "nccl.h"

enum { SIZE = 3, TOTAL = 0 + 1 + 2, COUNT = 50000 };
static ncclComm_t comms[SIZE];
static cudaStream_t streams[SIZE + 1];
static void *libcudart;
static const char *variant = ""; /* the second argument */

#define CUDA(name, ...) OK(((int (*)())dlsym(libcudart, #name))(__VA_ARGS__))

static void use_gpu(void) {
	CHECK((libcudart = dlopen("libcudart.so.13", RTLD_NOW)));
	EACH(i, SIZE + 1) CUDA(cudaStreamCreateWithFlags, &streams[i], 1);
}

static void *allocate(size_t bytes) {
	void *memory = NULL;
	if (libcudart) CUDA(cudaMallocHost, &memory, bytes);
	return memory ? memory : malloc(bytes);
}

/* Makes a call for each rank r, in one group. */
#define ON_ALL(call)                                   \
	do {                                           \
		OK(ncclGroupStart());                  \
		EACH(r, SIZE) OK(call);                \
		OK(ncclGroupEnd());                    \
		if (libcudart) CUDA(cudaDeviceSynchronize); \
	} while (0)
#define ON comms[r], streams[r]

static void init_all(void) { OK(ncclCommInitAll(comms, SIZE, (int[SIZE]){0})); }
static void destroy_all(void) { EACH(r, SIZE) OK(ncclCommFinalize(comms[r]) || ncclCommDestroy(comms[r])); }

static void one_thread(void) {
	init_all();
	int (*src)[SIZE * COUNT] = allocate(SIZE * sizeof *src), (*dst)[SIZE * COUNT] = allocate(SIZE * sizeof *dst);
	EACH(r, SIZE) EACH(i, SIZE * COUNT) src[r][i] = 10 * i + r;
#define EXPECT(n, value) EACH(r, SIZE) EACH(i, n) CHECK(dst[r][i] == (value))
	ON_ALL(ncclAllReduce(src[r], dst[r], COUNT, ncclInt32, ncclSum, ON));
	EXPECT(COUNT, 30 * i + TOTAL);
	ON_ALL(ncclReduce(src[r], r == 1 ? dst[r] : NULL, COUNT, ncclInt32, ncclAvg, 1, ON));
	EXPECT(COUNT, r == 1 ? 10 * i + 1 : 30 * i + TOTAL);
	ON_ALL(ncclReduceScatter(src[r], dst[r], COUNT, ncclInt32, ncclMax, ON));
	EXPECT(COUNT, src[2][r * COUNT + i]);
	ON_ALL(ncclAllGather(src[r], dst[r], COUNT, ncclInt32, ON));
	EXPECT(SIZE * COUNT, src[i / COUNT][i % COUNT]);
	ON_ALL(ncclAlltoAll(src[r], dst[r], COUNT, ncclInt32, ON));
	EXPECT(SIZE * COUNT, src[i / COUNT][r * COUNT + i % COUNT]);
	ON_ALL(ncclGather(src[r], r == 2 ? dst[r] : NULL, COUNT, ncclInt32, 2, ON));
	EXPECT(r == 2 ? SIZE * COUNT : 0, src[i / COUNT][i % COUNT]);
	ON_ALL(ncclScatter(r == 1 ? src[r] : NULL, dst[r], COUNT, ncclInt32, 1, ON));
	EXPECT(COUNT, src[1][r * COUNT + i]);
	ON_ALL(ncclBcast(dst[r], COUNT, ncclInt32, 2, ON));
	EXPECT(COUNT, src[1][2 * COUNT + i]);
	ON_ALL(ncclBroadcast(r == 0 ? src[r] : NULL, dst[r], COUNT, ncclInt32, 0, ON));
	EXPECT(COUNT, src[0][i]);
	ON_ALL(ncclAllReduce(NULL, NULL, 0, ncclFloat32, ncclSum, ON));

	/* Messages on two streams, around a collective in a group of its own; the receiver counts bytes. */
	ON_ALL(ncclSend(src[r], COUNT, ncclInt32, (r + 1) % SIZE, ON) || ncclGroupStart() ||
	       ncclAllReduce(src[r], dst[r] + COUNT, 1, ncclInt32, ncclMin, ON) || ncclGroupEnd() ||
	       ncclRecv(dst[r], 4 * COUNT, ncclUint8, (r + SIZE - 1) % SIZE, comms[r], streams[r == 0 ? SIZE : r]));
	EXPECT(COUNT + 1, i < COUNT ? src[(r + SIZE - 1) % SIZE][i] : 0);
	destroy_all();
}

static void reductions(void) {
	init_all();
	/* The bits of 1, 2, 3 and 6, and of 14 = 1*1 + 2*2 + 3*3. */
	static const struct { ncclDataType_t type; int size; uint64_t number[3], six, fourteen; } types[] = {
		{ncclInt8, 1, {1, 2, 3}, 6, 14}, {ncclUint8, 1, {1, 2, 3}, 6, 14},
		{ncclInt32, 4, {1, 2, 3}, 6, 14}, {ncclUint32, 4, {1, 2, 3}, 6, 14},
		{ncclInt64, 8, {1, 2, 3}, 6, 14}, {ncclUint64, 8, {1, 2, 3}, 6, 14},
		{ncclFloat16, 2, {0x3c00, 0x4000, 0x4200}, 0x4600, 0x4b00},
		{ncclBfloat16, 2, {0x3f80, 0x4000, 0x4040}, 0x40c0, 0x4160},
		{ncclFloat32, 4, {0x3f800000, 0x40000000, 0x40400000}, 0x40c00000, 0x41600000},
		{ncclFloat64, 8, {0x3ffULL << 52, 0x400ULL << 52, 0x4008ULL << 48}, 0x4018ULL << 48, 0x402cULL << 48},
		{ncclFloat8e4m3, 1, {0x38, 0x40, 0x44}, 0x4c, 0x56},
		{ncclFloat8e5m2, 1, {0x3c, 0x40, 0x42}, 0x46, 0x4b}, /* 9 rounds to 8, and 13 to 12 */
	};
	char (*src)[8 * COUNT] = allocate(SIZE * sizeof *src), (*dst)[8 * COUNT] = allocate(SIZE * sizeof *dst);
	EACH(t, sizeof types / sizeof *types) {
		int size = types[t].size;
		ncclDataType_t type = types[t].type;
		const uint64_t *number = types[t].number, squares = types[t].fourteen - (type == ncclFloat8e5m2);
		const uint64_t want[] = {types[t].six, types[t].six, number[2], number[0], number[1], squares, squares};
		EACH(r, SIZE) EACH(i, COUNT) memcpy(src[r] + i * size, &number[r], size);
		EACH(op, ncclNumOps + 2) {
			ncclRedOp_t own;
			if (op < ncclNumOps) ON_ALL(ncclAllReduce(src[r], dst[r], COUNT, type, op, ON));
			else ON_ALL(ncclRedOpCreatePreMulSum(&own, src[r], type, op - ncclNumOps, comms[r]) ||
				    ncclAllReduce(src[r], dst[r], COUNT, type, own, ON) || ncclRedOpDestroy(own, comms[r]));
			EACH(r, SIZE) EACH(i, COUNT) CHECK(memcmp(dst[r] + i * size, &want[op], size) == 0);
		}
	}
	destroy_all();
}

static void split(void) {
	init_all();
	ncclComm_t parts[SIZE];
	int *x = allocate(SIZE * sizeof *x), number;
	ON_ALL(ncclCommSplit(comms[r], r == 1 ? NCCL_SPLIT_NOCOLOR : 5, -r, &parts[r], NULL));
	CHECK(parts[1] == NULL && ncclCommUserRank(parts[0], &number) == 0 && number == 1);
	CHECK(ncclCommCount(parts[2], &number) == 0 && number == 2);
	EACH(r, SIZE) x[r] = r + 1;
	ON_ALL(parts[r] && ncclAllReduce(&x[r], &x[r], 1, ncclInt32, ncclSum, parts[r], streams[r]));
	CHECK(x[0] == 4 && x[1] == 2 && x[2] == 4);
	EACH(r, SIZE) OK(ncclCommDestroy(parts[r]));

	ON_ALL(r > 0 && ncclCommShrink(comms[r], (int[]){0}, 1, &parts[r], NULL, NCCL_SHRINK_DEFAULT));
	ON_ALL(r > 0 && ncclAllReduce(&x[r], &x[r], 1, ncclInt32, ncclSum, parts[r], streams[r]));
	ON_ALL(ncclAllReduce(&x[r], &x[r], 1, ncclInt32, ncclSum, ON)); /* the parent lives on */
	CHECK(x[0] == 16 && x[2] == 16);
	OK(ncclCommDestroy(parts[1]) || ncclCommDestroy(parts[2]));
	destroy_all();
}

static void refusals(void) {
	ncclUniqueId id = {"not an id"};
	ncclComm_t comm;
	ncclRedOp_t op;
	ncclResult_t state;
	float x[2] = {1, 1};
	void *memory, *handle;
	FAILS(ncclCommInitRank(&comm, 2, id, 0), ncclInvalidArgument, "not made by tutti");
	FAILS(ncclCommInitRank(&comm, 2, id, 2), ncclInvalidArgument, "rank");
	FAILS(ncclGroupEnd(), ncclInvalidUsage, "not started");
	FAILS(ncclAllReduce(x, x, 1, ncclFloat32, ncclSum, NULL, NULL), ncclInvalidArgument, "NULL");
	FAILS(((ncclResult_t(*)(void))dlsym(RTLD_DEFAULT, "ncclDevCommCreate"))(), ncclInvalidUsage, "not supported");
	init_all();
	FAILS(ncclAllReduce(x, x, 1, ncclNumTypes, ncclSum, comms[0], NULL), ncclInvalidArgument, "no type");
	FAILS(ncclAllReduce(x, x, 1, ncclFloat32, ncclNumOps, comms[0], NULL), ncclInvalidArgument, "no reduction");
	FAILS(ncclAllReduce(NULL, x, 1, ncclFloat32, ncclSum, comms[0], NULL), ncclInvalidArgument, "src is NULL");
	OK(ncclRedOpCreatePreMulSum(&op, x, ncclFloat32, ncclScalarHostImmediate, comms[0]));
	FAILS(ncclAllReduce(x, x, 1, ncclInt32, op, comms[0], NULL), ncclInvalidArgument, "made for type");
	OK(ncclMemAlloc(&memory, 100) || ncclCommRegister(comms[0], memory, 100, &handle));
	OK(ncclCommDeregister(comms[0], handle) || ncclMemFree(memory));

	ncclCollConfig_t tuning = {sizeof tuning, NCCL_API_MAGIC, .launchCompletionEvent = x};
	FAILS(ncclAllGatherConfig(x, x, 1, ncclFloat32, comms[0], NULL, &tuning), ncclInvalidUsage, "launchCompletionEvent");
	tuning.launchCompletionEvent = NULL;
	int highest[SIZE] = {5, 7, 6};
	OK(ncclGroupStart());
	for (int r = 0; r < SIZE; r++) OK(ncclReduceConfig(&highest[r], &highest[r], 1, ncclInt32, ncclMax, 2, comms[r], NULL, r ? &tuning : NULL));
	OK(ncclGroupEnd());
	CHECK(highest[0] == 5 && highest[2] == 7);

	/* An invalid argument concerns its call alone, and the group goes on. */
	float y[SIZE][2] = {{1}, {2}, {3}};
	OK(ncclGroupStart());
	FAILS(ncclSend(x, 1, ncclFloat32, SIZE, comms[0], NULL), ncclInvalidArgument, "no rank 3");
	FAILS(ncclRecv(NULL, 1, ncclFloat32, 1, comms[0], NULL), ncclInvalidArgument, "buffer is NULL");
	FAILS(ncclSend(x, -1, ncclFloat32, 1, comms[0], NULL), ncclInvalidArgument, "negative");
	FAILS(ncclReduce(x, NULL, 1, ncclFloat32, ncclSum, 0, comms[0], NULL), ncclInvalidArgument, "dst is NULL");
	FAILS(ncclScatter(NULL, x, 1, ncclFloat32, 0, comms[0], NULL), ncclInvalidArgument, "src is NULL");
	EACH(r, SIZE) OK(ncclAllReduce(y[r], y[r], 1, ncclFloat32, ncclSum, ON));
	CHECK(ncclGroupEnd() == ncclSuccess && y[1][0] == 6);

	ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
	config.blocking = 2;
	FAILS(ncclCommInitRankConfig(&comm, 1, id, 0, &config), ncclInvalidArgument, "must be 0 or 1");
	FAILS(ncclCommSplit(comms[0], 0, 0, &comm, &(ncclConfig_t){.blocking = 1}), ncclInvalidArgument, "NCCL_CONFIG_INITIALIZER");
	FAILS(ncclCommSplit(comms[0], -2, 0, &comm, NULL), ncclInvalidArgument, "color is -2");
	FAILS(ncclCommShrink(comms[0], (int[]){1}, -1, &comm, NULL, 0), ncclInvalidArgument, "no number of ranks");
	FAILS(ncclCommShrink(comms[0], (int[]){1}, 1, &comm, NULL, 2), ncclInvalidArgument, "no flags");
	FAILS(ncclCommInitRankScalable(&comm, 1, 0, 2, (ncclUniqueId[]){id, id}, NULL), ncclInvalidArgument, "1 to 1 ids");
	FAILS(ncclCommInitAll(&comm, 1, (int[]){-1}), ncclInvalidArgument, "no GPU -1");
	FAILS(ncclRedOpCreatePreMulSum(&op, x, ncclFloat32, 2, comms[0]), ncclInvalidArgument, "no residence");

	OK(ncclGroupStart());
	EACH(r, SIZE) OK(ncclAllReduce(y[r], y[r], 1 + r % 2, ncclFloat32, ncclSum, ON));
	FAILS(ncclGroupEnd(), ncclInvalidUsage, "differs");
	CHECK(ncclCommGetAsyncError(comms[1], &state) == 0 && state == ncclInvalidUsage);
	EACH(r, SIZE) OK(ncclCommAbort(comms[r]));
	FAILS(ncclCommDestroy(comms[0]), ncclInvalidArgument, "destroyed");

	/* A call that is refused only as the group ends must not leave the other ranks waiting. */
	init_all();
	OK(ncclGroupStart());
	float z[SIZE][3] = {0};
	EACH(r, SIZE) OK(ncclAllReduce(z[r], z[r] + (r == 1), 2, ncclFloat32, ncclSum, ON));
	FAILS(ncclGroupEnd(), ncclInvalidUsage, "overlap");
	EACH(r, SIZE) OK(ncclCommAbort(comms[r]));
}

/* In a group, finalizing and destroying come after the communicator's other calls. */
static void endings(void) {
	ncclResult_t state;
	int *x = allocate(2 * SIZE * sizeof *x), *got = x + SIZE;
	EACH(destroy, 2) {
		init_all();
		EACH(r, SIZE) x[r] = r + destroy, got[r] = -1;
		ON_ALL(ncclSend(&x[r], 1, ncclInt32, (r + 1) % SIZE, ON) || ncclRecv(&got[r], 1, ncclInt32, (r + SIZE - 1) % SIZE, ON) ||
		       (destroy ? ncclCommDestroy(comms[r]) : ncclCommFinalize(comms[r])));
		EACH(r, SIZE) CHECK(got[r] == x[(r + SIZE - 1) % SIZE]);
		if (destroy) break;
		CHECK(ncclCommGetAsyncError(comms[0], &state) == 0 && state == ncclSuccess);
		FAILS(ncclBcast(x, 1, ncclInt32, 0, comms[0], NULL), ncclInvalidUsage, "finalized");
		EACH(r, SIZE) OK(ncclCommDestroy(comms[r]));
	}
}

static ncclResult_t settled(ncclComm_t comm, ncclResult_t from) {
	ncclResult_t state = from;
	for (; state == from; usleep(1000)) OK(ncclCommGetAsyncError(comm, &state));
	return state;
}

static ncclConfig_t background = {.size = sizeof background, .magic = NCCL_API_MAGIC, .blocking = 0};

static void one_process(ncclUniqueId *id, int rank) {
	ncclComm_t comm, rest;
	int x = rank;
	if (rank == 0) OK(ncclCommInitRankScalable(&comm, SIZE, rank, 1, id, NULL));
	if (rank == 1) OK(ncclCommInitRank(&comm, SIZE, *id, rank));
	if (rank == 2) CHECK(ncclCommInitRankConfig(&comm, SIZE, *id, rank, &background) == ncclInProgress && settled(comm, ncclInProgress) == 0);
	CHECK(ncclAllReduce(&x, &x, 1, ncclInt32, ncclSum, comm, NULL) == 0 && x == TOTAL);
	if (rank == 0) {
		EACH(r, 2) OK(ncclRecv(&x, 1, ncclInt32, r + 1, comm, NULL));
		_exit(0);
	}
	ncclSend(&x, 1, ncclInt32, 0, comm, NULL);
	ncclRecv(&x, 1, ncclInt32, 0, comm, NULL); /* the first call that needs more of it */
	FAILS(settled(comm, ncclSuccess), ncclRemoteError, "rank 0");
	CHECK(ncclCommShrink(comm, (int[]){0}, 1, &rest, NULL, NCCL_SHRINK_ABORT) == (rank == 2 ? ncclInProgress : 0));
	OK(settled(comm, ncclInProgress) || settled(rest, ncclInProgress) || ncclCommDestroy(comm));
	CHECK(ncclAllReduce(&rank, &x, 1, ncclInt32, ncclSum, rest, NULL) == 0 && x == TOTAL);
	exit(ncclCommDestroy(rest));
}

/* The id comes from a process that is no rank. */
static void processes(void) {
	int pipe_ends[2], status;
	ncclUniqueId id;
	ncclComm_t comm;
	OK(pipe(pipe_ends));
	EACH(rank, SIZE) {
		if (fork() > 0) continue;
		close(pipe_ends[1]);
		CHECK(read(pipe_ends[0], &id, sizeof id) == sizeof id);
		one_process(&id, rank);
	}
	OK(ncclGetUniqueId(&id));
	EACH(rank, SIZE) CHECK(write(pipe_ends[1], &id, sizeof id) == sizeof id);
	EACH(rank, SIZE) CHECK(wait(&status) > 0 && status == 0);
	FAILS(ncclCommInitRank(&comm, SIZE, id, 1), ncclSystemError, "has been used");

	/* A rank that waits for others which never come can be aborted. */
	OK(ncclGetUniqueId(&id));
	OK(ncclGroupStart());
	OK(ncclCommInitRankConfig(&comm, 2, id, 1, &background));
	CHECK(ncclGroupEnd() == ncclInProgress);
	FAILS(ncclBcast(&status, 1, ncclInt32, 0, comm, NULL), ncclInvalidUsage, "not ready");
	OK(ncclCommAbort(comm));
}

static void init_nonblocking(void) {
	ncclUniqueId id;
	OK(ncclGetUniqueId(&id));
	EACH(r, SIZE) CHECK(ncclCommInitRankConfig(&comms[r], SIZE, id, r, &background) == ncclInProgress);
	EACH(r, SIZE) OK(settled(comms[r], ncclInProgress));
}

/* One thread and no groups: a call that waited for another rank would never return. */
static void nonblocking(void) {
	ncclComm_t parts[SIZE], never;
	ncclResult_t state;
	int number;
	alarm(120);
	init_nonblocking();
	EACH(r, SIZE) CHECK(ncclCommSplit(comms[r], 0, -r, &parts[r], NULL) == ncclInProgress);
	EACH(r, SIZE) OK(settled(comms[r], ncclInProgress) || settled(parts[r], ncclInProgress));
	CHECK(ncclCommUserRank(parts[0], &number) == 0 && number == SIZE - 1);
	EACH(r, SIZE) CHECK(ncclCommFinalize(parts[r]) == ncclInProgress); /* a part is as its parent */
	EACH(r, SIZE) OK(settled(parts[r], ncclInProgress) || ncclCommDestroy(parts[r]));

	EACH(child_first, 2) {
		CHECK(ncclCommSplit(comms[0], 0, 0, &never, NULL) == ncclInProgress);
		CHECK(ncclCommGetAsyncError(comms[0], &state) == 0 && state == ncclInProgress);
		FAILS(ncclCommCount(never, &number), ncclInvalidUsage, "not ready");
		OK(ncclCommAbort(child_first ? never : comms[0]) || ncclCommAbort(child_first ? comms[0] : never));
		CHECK(settled(comms[1], ncclSuccess) == ncclRemoteError);
		OK(ncclCommAbort(comms[1]) || ncclCommAbort(comms[2]));
		if (!child_first) init_nonblocking();
	}

	/* The variable holds without a configuration, and against one. */
	ncclUniqueId id;
	OK(setenv("NCCL_COMM_BLOCKING", "0", 1) || ncclGetUniqueId(&id));
	CHECK(ncclCommInitRank(&never, 2, id, 0) == ncclInProgress);
	OK(ncclCommAbort(never) || setenv("NCCL_COMM_BLOCKING", "1", 1) || ncclGetUniqueId(&id));
	OK(ncclCommInitRankConfig(&never, 1, id, 0, &background) || ncclCommDestroy(never));
}

#include "nccl_answers.h"
#include "nccl_gpu.h"
#include "nccl_grow.h"

static void version(void) {
	int number;
	OK(ncclGetVersion(&number));
	printf("%d\n", number);
}

int main(int argc, char **argv) {
	if (argc > 2) variant = argv[2];
	if (strcmp(variant, "gpu") == 0) use_gpu();
	CASE(one_thread);
	CASE(reductions);
	CASE(split);
	CASE(refusals);
	CASE(processes);
	CASE(endings);
	CASE(nonblocking);
	CASE(answers);
	CASE(revocation);
	CASE(settings);
	CASE(bounds);
	CASE(comm_id);
	CASE(grow);
	CASE(grow_in_group);
	CASE(grow_refusals);
	CASE(grow_nonblocking);
	CASE(grow_after_shrink);
	CASE(newcomer_lost);
	CASE(member_lost);
	CASE(maker_lost);
	CASE(grow_killed);
	CASE(nonblocking_calls);
	CASE(own_stream);
	CASE(group_streams);
	CASE(finalize_waits);
	CASE(alloc_after_abort);
	CASE(group_order);
	CASE(group_order_of_ranks);
	CASE(graph);
	CASE(mixed);
	CASE(version);
	return 2;
}
