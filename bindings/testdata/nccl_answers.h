/* Cases of nccl.c: what libnccl answers for features that it lacks, revoking, and NCCL's variables. */

/* Sums rank + 1 over the communicators that are not NULL, in one group. */
static void sum_on(ncclComm_t *all, int count, int want) {
	int *x = allocate(count * sizeof *x);
	OK(ncclGroupStart());
	EACH(r, count) if ((x[r] = r + 1, all[r])) OK(ncclAllReduce(&x[r], &x[r], 1, ncclInt32, ncclSum, all[r], streams[r]));
	OK(ncclGroupEnd());
	if (libcudart) CUDA(cudaDeviceSynchronize);
	EACH(r, count) CHECK(!all[r] || x[r] == want);
}

static void answers(void) {
	int x = 0;
	void *memory = &x;
	ncclWindow_t window = memory;
	init_all();
	CHECK(ncclCommWindowRegister(comms[0], &x, sizeof x, &window, 1) == 0 && !window);
	CHECK(ncclWinGetUserPtr(comms[0], window, &memory) == 0 && !memory);
	OK(ncclCommWindowDeregister(comms[0], window));
	FAILS(ncclCommWindowRegister(comms[0], NULL, 4, &window, 0), ncclInvalidArgument, "memory is NULL");
	FAILS(ncclCommWindowRegister(comms[0], &x, 0, &window, 0), ncclInvalidArgument, "no bytes");
	FAILS(ncclCommWindowRegister(comms[0], &x, 4, NULL, 0), ncclInvalidArgument, "window is NULL");
	FAILS(ncclCommWindowDeregister(comms[0], (ncclWindow_t)&x), ncclInvalidArgument, "no window");

	/* The sizes of NCCL 2.29.2, 2.30 and 2.32. */
	union { ncclCommProperties_t known; unsigned char bytes[200]; } got[SIZE];
	EACH(version, 3) EACH(r, SIZE) {
		ncclCommProperties_t *p = &got[r].known;
		int size = (int[]){40, 56, 152}[version];
		memset(&got[r], 0xff, sizeof got[r]);
		FAILS(ncclCommQueryProperties(comms[r], p), ncclInvalidUsage, "INITIALIZER");
		p->size = size, p->magic = NCCL_API_MAGIC;
		OK(ncclCommQueryProperties(comms[r], p));
		CHECK(p->rank == r && p->nRanks == SIZE && p->cudaDev == 0 && p->size == (size_t)size);
		for (int i = 32; i < 200; i++) CHECK(i >= size ? got[r].bytes[i] == 0xff : i >= 56 && i < 64 ? got[r].bytes[i] == got[0].bytes[i] : got[r].bytes[i] == (i == 40 ? SIZE : 0));
	}

	uint64_t value;
	FAILS(ncclCommResume(comms[0]), ncclInvalidUsage, "not suspended");
	FAILS(ncclCommSuspend(comms[0], 2), ncclInvalidArgument, "no flags");
	ON_ALL(ncclCommSuspend(comms[r], NCCL_SUSPEND_MEM));
	FAILS(ncclCommSuspend(comms[0], NCCL_SUSPEND_MEM), ncclInvalidUsage, "already");
	FAILS(ncclBcast(&x, 1, ncclInt32, 0, comms[0], NULL), ncclInvalidUsage, "ncclCommResume");
	EACH(stat, 4) CHECK(ncclCommMemStats(comms[0], stat, &value) == 0 && value == (stat == ncclStatGpuMemSuspended));
	FAILS(ncclCommMemStats(comms[0], 4, &value), ncclInvalidArgument, "no statistic");
	EACH(r, SIZE) OK(ncclCommResume(comms[r]));
	CHECK(ncclCommMemStats(comms[0], ncclStatGpuMemSuspended, &value) == 0 && value == 0);
	sum_on(comms, SIZE, 6);
	destroy_all();
}

static void *wait_in_vain(void *result) {
	int x;
	*(ncclResult_t *)result = ncclRecv(&x, 1, ncclInt32, 1, comms[0], NULL);
	return NULL;
}

static void revocation(void) {
	ncclComm_t parts[SIZE], rest[SIZE] = {0}, never;
	ncclResult_t state = ncclSuccess;
	pthread_t waiter;
	alarm(120);
	init_all();
	sum_on(comms, SIZE, 6);
	OK(ncclCommRevoke(NULL, 0));
	FAILS(ncclCommRevoke(comms[0], 1), ncclInvalidArgument, "no flags");
	OK(pthread_create(&waiter, NULL, wait_in_vain, &state) || usleep(50000));
	EACH(r, SIZE) OK(ncclCommRevoke(comms[r], NCCL_REVOKE_DEFAULT));
	CHECK(pthread_join(waiter, NULL) == 0 && state != ncclSuccess);
	EACH(r, SIZE) CHECK(ncclCommGetAsyncError(comms[r], &state) == 0 && state == ncclSuccess);
	FAILS(ncclBcast(&state, 1, ncclInt32, 0, comms[1], NULL), ncclInvalidUsage, "revoked");
	FAILS(ncclCommRevoke(comms[1], 0), ncclInvalidArgument, "already");
	FAILS(ncclCommFinalize(comms[1]), ncclInvalidArgument, "revoked");
	ON_ALL(ncclCommSplit(comms[r], r == 1 ? NCCL_SPLIT_NOCOLOR : 0, r, &parts[r], NULL));
	ON_ALL(r > 0 && ncclCommShrink(comms[r], (int[]){0}, 1, &rest[r], NULL, NCCL_SHRINK_DEFAULT));
	EACH(r, SIZE) OK(ncclCommDestroy(comms[r]));
	sum_on(parts, SIZE, 1 + 3);
	sum_on(rest, SIZE, 2 + 3);
	EACH(r, SIZE) OK(ncclCommDestroy(parts[r]) || ncclCommDestroy(rest[r]));

	/* It also ends what a non-blocking communicator has in progress. */
	init_nonblocking();
	CHECK(ncclCommShrink(comms[0], (int[]){2}, 1, &never, NULL, NCCL_SHRINK_DEFAULT) == ncclInProgress);
	FAILS(ncclCommRevoke(never, 0), ncclInvalidUsage, "ncclCommAbort");
	OK(ncclCommRevoke(comms[0], 0) || settled(comms[0], ncclInProgress));
	CHECK(settled(never, ncclInProgress) != ncclSuccess);
	FAILS(settled(comms[1], ncclSuccess), ncclRemoteError, "ncclCommRevoke");
	OK(ncclCommAbort(never) || ncclCommDestroy(comms[0]) || ncclCommAbort(comms[1]) || ncclCommAbort(comms[2]));
}

static int is_set(const char *name, const char *value) { return getenv(name) && strcmp(getenv(name), value) == 0; }

static void settings(void) {
	ncclUniqueId id;
	OK(setenv("NCCL_IB_TC", "256", 1));
	FAILS(ncclGetUniqueId(&id), ncclInvalidArgument, "NCCL_IB_TC");
	OK(setenv("NCCL_IB_TC", "106", 1) || setenv("NCCL_P2P_DISABLE", "1", 1) || setenv("NCCL_COMM_ID", "nowhere", 1));
	FAILS(ncclGetUniqueId(&id), ncclInvalidArgument, "NCCL_COMM_ID");
	CHECK(is_set("TUTTI_RDMA_CLASS", "106") && is_set("TUTTI_GPU_P2P", "0"));
}

/* The log shows each bound that a communicator gets. */
static void bounds(void) {
	ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
	ncclComm_t comm, part;
	ncclUniqueId id;
	OK(ncclGetUniqueId(&id));
	config.maxCTAs = 0;
	FAILS(ncclCommInitRankConfig(&comm, 1, id, 0, &config), ncclInvalidArgument, "maxCTAs is 0");
	config.maxCTAs = 8;
	OK(ncclCommInitRankConfig(&comm, 1, id, 0, &config));
	OK(ncclCommSplit(comm, 0, 0, &part, NULL) || ncclCommDestroy(part));
	EACH(i, 4) {
		config.maxCTAs = (int[]){2, NCCL_CONFIG_UNDEF_INT, 5000, 7}[i];
		if (i == 3) config.version = 21400; /* which has no such field */
		OK(ncclCommSplit(comm, 0, 0, &part, &config) || ncclCommDestroy(part));
	}
	OK(ncclCommDestroy(comm));
}

/* With NCCL_COMM_ID nothing is handed round: each process makes the id, for one communicator after another. */
static void comm_id(void) {
	int status;
	EACH(rank, SIZE) {
		if (fork() > 0) continue;
		alarm(120);
		ncclComm_t made[4];
		ncclUniqueId id;
		EACH(i, 4) OK(ncclGetUniqueId(&id) || ncclCommInitRank(&made[i], SIZE, id, rank));
		EACH(i, 4) CHECK(ncclAllReduce(&rank, &status, 1, ncclInt32, ncclSum, made[i], NULL) == 0 && status == TOTAL);
		EACH(i, 4) OK(ncclCommDestroy(made[i]));
		exit(0);
	}
	EACH(rank, SIZE) CHECK(wait(&status) > 0 && status == 0);
}
