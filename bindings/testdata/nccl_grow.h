/* Cases of nccl.c: ncclCommGrow. Those with processes start SIZE members, and newcomers with the numbers after them. */

enum { MOST = SIZE + 3 };

static struct {
	ncclUniqueId ids[3]; /* that of the parent, and then those for growing */
	_Atomic int posted[3], arrived, finished;
} *common;

static void post(int which, const ncclUniqueId *id) { common->ids[which] = *id, common->posted[which] = 1; }

static const ncclUniqueId *fetch(int which) {
	while (!common->posted[which]) usleep(1000);
	return &common->ids[which];
}

static void post_grow_id(int which, ncclComm_t comm) {
	ncclUniqueId id;
	OK(ncclCommGetUniqueId(comm, &id));
	post(which, &id);
}

/* Runs body in so many processes. All must succeed but the victim, which is killed once the others have ended. */
static void in_processes(int count, int victim, void (*body)(int number, ncclComm_t parent)) {
	pid_t pids[MOST];
	int status;
	CHECK((common = mmap(NULL, sizeof *common, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0)) != MAP_FAILED);
	if (strcmp(variant, "frozen") == 0) OK(setenv("TUTTI_TIMEOUT", "1500ms", 1));
	EACH(number, count) {
		if ((pids[number] = fork()) > 0) continue;
		ncclComm_t parent = NULL;
		ncclUniqueId id;
		alarm(60);
		if (number == 0) CHECK(ncclGetUniqueId(&id) == 0 && (post(0, &id), 1));
		if (number < SIZE) OK(ncclCommInitRank(&parent, SIZE, *fetch(0), number));
		body(number, parent);
		exit(0);
	}
	int failures = 0;
	EACH(number, count) failures += number != victim && !(waitpid(pids[number], &status, 0) > 0 && status == 0);
	if (victim >= 0) CHECK(kill(pids[victim], SIGKILL) == 0 && waitpid(pids[victim], &status, 0) > 0 && WIFSIGNALED(status));
	CHECK(failures == 0);
	OK(munmap(common, sizeof *common));
}

static void meet(_Atomic int *counter, int count) {
	for (++*counter; *counter < count;) usleep(1000);
}

static void vanish(void) { raise(strcmp(variant, "frozen") == 0 ? SIGSTOP : SIGKILL); }
static const char *fate(void) { return strcmp(variant, "frozen") == 0 ? "sign of life" : "exited"; }

static void expect_rank(ncclComm_t comm, int rank, int size) {
	int all[MOST], number;
	CHECK(ncclCommUserRank(comm, &number) == 0 && number == rank && ncclCommCount(comm, &number) == 0 && number == size);
	OK(ncclAllGather(&rank, all, 1, ncclInt32, comm, NULL));
	EACH(r, size) CHECK(all[r] == r);
}

/* A member's call, or with no parent a newcomer's. */
static ncclResult_t grow_to(int size, ncclComm_t parent, int which, int rank, ncclComm_t *grown, ncclConfig_t *config) {
	return parent ? ncclCommGrow(parent, size, NULL, -1, grown, config) : ncclCommGrow(NULL, size, fetch(which), rank, grown, config);
}

/* By two ranks, and then by one more, which a former newcomer invites. */
static void grow_twice(int number, ncclComm_t parent) {
	ncclComm_t grown = NULL, again;
	if (number == 1) post_grow_id(1, parent);
	if (number == 1) OK(ncclCommGrow(parent, SIZE + 2, fetch(1), -1, &grown, NULL));
	else if (number < SIZE + 2) OK(grow_to(SIZE + 2, parent, 1, number, &grown, NULL));
	if (grown) expect_rank(grown, number, SIZE + 2);
	if (parent) expect_rank(parent, number, SIZE);
	OK(ncclCommDestroy(parent));
	if (number == SIZE) post_grow_id(2, grown);
	OK(grow_to(MOST, grown, 2, number, &again, NULL) || ncclCommDestroy(grown));
	expect_rank(again, number, MOST);
	OK(ncclCommFinalize(again) || ncclCommDestroy(again));
}

static void grow(void) { in_processes(MOST, -1, grow_twice); }

/* One thread drives the members and a newcomer. */
static ncclResult_t grow_all(const ncclUniqueId *id, int size, int rank, ncclComm_t grown[SIZE + 1]) {
	OK(ncclGroupStart());
	EACH(r, SIZE) OK(ncclCommGrow(comms[r], SIZE + 1, NULL, -1, &grown[r], NULL));
	if (id) OK(ncclCommGrow(NULL, size, id, rank, &grown[SIZE], NULL));
	return ncclGroupEnd();
}

static void grow_in_group(void) {
	ncclComm_t grown[SIZE + 1];
	ncclCommProperties_t first = {sizeof first, NCCL_API_MAGIC}, last = first;
	ncclUniqueId id;
	alarm(120);
	init_all();
	sum_on(comms, SIZE, 6);
	OK(ncclCommGetUniqueId(comms[2], &id) || grow_all(&id, SIZE + 1, SIZE, grown));
	sum_on(grown, SIZE + 1, 10);
	sum_on(comms, SIZE, 6);
	destroy_all();
	sum_on(grown, SIZE + 1, 10);
	CHECK(ncclCommQueryProperties(grown[0], &first) == 0 && ncclCommQueryProperties(grown[SIZE], &last) == 0 && first.commHash == last.commHash);
	EACH(r, SIZE + 1) OK(ncclCommDestroy(grown[r]));

	/* A parent of one rank. */
	OK(ncclCommInitAll(comms, 1, NULL) || ncclCommGetUniqueId(comms[0], &id) || ncclGroupStart());
	OK(ncclCommGrow(NULL, 2, &id, 1, &grown[1], NULL) || ncclCommGrow(comms[0], 2, &id, -1, &grown[0], NULL));
	OK(ncclCommDestroy(comms[0]) || ncclGroupEnd());
	sum_on(grown, 2, 3);
	EACH(r, 2) OK(ncclCommDestroy(grown[r]));
}

static int count_sockets(void) {
	int count = 0;
	char target[16];
	DIR *folder = opendir("/proc/self/fd");
	for (struct dirent *e; (e = readdir(folder));) count += readlinkat(dirfd(folder), e->d_name, target, sizeof target) > 7 && memcmp(target, "socket:", 7) == 0;
	closedir(folder);
	return count;
}

static void grow_refusals(void) {
	ncclComm_t grown[SIZE + 1], comm;
	ncclUniqueId id, other, nonsense = {"not an id"};
	int sockets = count_sockets();
	alarm(120);
	init_all();
	FAILS(ncclCommGetUniqueId(NULL, &id), ncclInvalidArgument, "NULL");
	FAILS(ncclCommGetUniqueId(comms[0], NULL), ncclInvalidArgument, "id is NULL");
	FAILS(ncclCommGrow(comms[0], SIZE + 1, NULL, -1, NULL, NULL), ncclInvalidArgument, "grown is NULL");
	FAILS(ncclCommGrow(comms[0], SIZE, NULL, -1, &comm, NULL), ncclInvalidArgument, "more than the present 3");
	FAILS(ncclCommGrow(comms[0], SIZE + 1, NULL, 0, &comm, NULL), ncclInvalidArgument, "must give -1");
	FAILS(ncclCommGrow(comms[0], SIZE + 1, NULL, -1, &comm, &(ncclConfig_t){0}), ncclInvalidArgument, "NCCL_CONFIG_INITIALIZER");
	FAILS(ncclCommGrow(comms[0], INT_MAX, NULL, -1, &comm, NULL), ncclInvalidArgument, "a job has 1 to");
	FAILS(ncclCommGrow(NULL, SIZE + 1, NULL, SIZE, &comm, NULL), ncclInvalidArgument, "needs the id");
	FAILS(ncclCommGrow(NULL, SIZE + 1, &nonsense, -1, &comm, NULL), ncclInvalidArgument, "got -1");
	FAILS(ncclCommGrow(NULL, SIZE + 1, &nonsense, SIZE + 1, &comm, NULL), ncclInvalidArgument, "got 4");
	FAILS(ncclCommGrow(NULL, SIZE + 1, &nonsense, SIZE, &comm, NULL), ncclInvalidArgument, "not made by tutti");
	OK(ncclGetUniqueId(&other));
	FAILS(ncclCommGrow(NULL, SIZE + 1, &other, SIZE, &comm, NULL), ncclInvalidArgument, "from ncclGetUniqueId");
	CHECK(!comm && ncclCommInitRank(&comm, 1, other, 0) == 0 && ncclCommDestroy(comm) == 0);

	/* These fail all ranks, and leave the parent as it was. */
	FAILS(grow_all(NULL, 0, 0, grown), ncclInvalidUsage, "no rank has called");
	OK(ncclCommGetUniqueId(comms[0], &id));
	FAILS(ncclCommGetUniqueId(comms[0], &other), ncclInvalidArgument, "has not been used");
	FAILS(ncclCommInitRank(&comm, SIZE + 1, id, SIZE), ncclInvalidArgument, "only ncclCommGrow");
	OK(ncclCommGetUniqueId(comms[2], &other));
	CHECK(grow_all(&id, SIZE + 1, SIZE, grown) == ncclInvalidUsage && strstr(LAST_ERROR, "ranks 0 and 2 have both"));
	OK(ncclCommGetUniqueId(comms[1], &id));
	FAILS(grow_all(&id, SIZE + 1, 1, grown), ncclInvalidUsage, "two processes are rank 1");
	OK(ncclCommGetUniqueId(comms[1], &id));
	FAILS(grow_all(&id, SIZE + 2, SIZE, grown), ncclInvalidUsage, "the new size differs");
	EACH(r, SIZE + 1) CHECK(!grown[r]);
	OK(ncclCommGetUniqueId(comms[1], &other) || ncclGroupStart());
	EACH(r, SIZE) OK(ncclCommGrow(comms[r], SIZE + 1, r == 2 ? &id : NULL, -1, &grown[r], NULL));
	FAILS(ncclGroupEnd(), ncclInvalidUsage, "not the communicator's latest");
	sum_on(comms, SIZE, 6);

	OK(ncclCommGetUniqueId(comms[1], &id) || grow_all(&id, SIZE + 1, SIZE, grown));
	sum_on(grown, SIZE + 1, 10);
	FAILS(ncclCommGrow(NULL, SIZE + 1, &id, SIZE, &comm, NULL), ncclSystemError, "has been used");
	EACH(r, SIZE + 1) OK(ncclCommDestroy(grown[r]));
	OK(ncclCommGetUniqueId(comms[0], &id));
	destroy_all();
	while (count_sockets() > sockets) usleep(1000);
}

/* One thread and no groups. The parent blocks, and the configuration says otherwise. */
static void grow_nonblocking(void) {
	ncclComm_t grown[SIZE + 1], again[SIZE + 2];
	ncclUniqueId id;
	alarm(120);
	init_all();

	/* No newcomer comes, and one member gives up. */
	OK(ncclCommGetUniqueId(comms[0], &id));
	EACH(r, SIZE) CHECK(ncclCommGrow(comms[r], SIZE + 1, NULL, -1, &grown[r], &background) == ncclInProgress);
	FAILS(ncclBcast(&id, 1, ncclInt8, 0, comms[0], NULL), ncclInvalidUsage, "not ready");
	OK(usleep(300000) || ncclCommAbort(grown[1]));
	CHECK(settled(grown[0], ncclInProgress) == ncclRemoteError && settled(grown[2], ncclInProgress) == ncclRemoteError);
	OK(ncclCommAbort(grown[0]) || ncclCommAbort(grown[2]));
	sum_on(comms, SIZE, 6);

	OK(ncclCommGetUniqueId(comms[0], &id));
	EACH(r, SIZE + 1) CHECK(ncclCommGrow(r < SIZE ? comms[r] : NULL, SIZE + 1, &id, r < SIZE ? -1 : r, &grown[r], &background) == ncclInProgress);
	EACH(r, SIZE + 1) OK(settled(grown[r], ncclInProgress));
	destroy_all();
	sum_on(grown, SIZE + 1, 10);

	/* With no configuration, a member is as its parent. */
	OK(ncclCommGetUniqueId(grown[SIZE], &id) || ncclGroupStart());
	EACH(r, SIZE + 1) OK(ncclCommGrow(grown[r], SIZE + 2, NULL, -1, &again[r], NULL));
	CHECK(ncclGroupEnd() == ncclInProgress);
	OK(ncclCommGrow(NULL, SIZE + 2, &id, SIZE + 1, &again[SIZE + 1], NULL));
	EACH(r, SIZE + 2) OK(settled(again[r], ncclInProgress) || ncclCommDestroy(again[r]));

	/* A newcomer hears that the members will not come. */
	OK(ncclCommGetUniqueId(grown[0], &id));
	CHECK(ncclCommGrow(NULL, SIZE + 2, &id, SIZE + 1, &again[0], &background) == ncclInProgress);
	OK(usleep(100000) || ncclCommAbort(grown[1]));
	FAILS(settled(again[0], ncclInProgress), ncclRemoteError, "ncclCommAbort");
	EACH(r, SIZE + 1) OK(ncclCommAbort(r == 1 ? again[0] : grown[r]));
}

/* The survivors shrink, and grow by a newcomer. */
static void replace(int dead, int number, ncclComm_t parent) {
	ncclComm_t rest = NULL, grown;
	int rank = parent ? number - (number > dead) : SIZE - 1;
	if (parent) OK(ncclCommShrink(parent, &dead, 1, &rest, NULL, NCCL_SHRINK_ABORT) || ncclCommDestroy(parent));
	if (rank == 0) post_grow_id(2, rest);
	OK(grow_to(SIZE, rest, 2, rank, &grown, NULL) || ncclCommDestroy(rest));
	expect_rank(grown, rank, SIZE);
	OK(ncclCommDestroy(grown));
}

static void replace_first(int number, ncclComm_t parent) {
	meet(&common->arrived, SIZE + 1);
	if (number == 0) vanish();
	if (parent) CHECK(ncclAllReduce(&number, &(int){0}, 1, ncclInt32, ncclSum, parent, NULL) == ncclRemoteError);
	replace(0, number, parent);
}

static void grow_after_shrink(void) { in_processes(SIZE + 1, 0, replace_first); }

/* Starts a newcomer's call, and gives it the time to reach the id's maker. */
static ncclComm_t enter(int size, int rank) {
	ncclComm_t grown;
	int sockets = count_sockets();
	CHECK(grow_to(size, NULL, 1, rank, &grown, &background) == ncclInProgress);
	while (count_sockets() == sockets) usleep(1000);
	usleep(300000);
	return grown;
}

/* A newcomer is lost before the members call. They try again with another. */
static void lose_newcomer(int number, ncclComm_t parent) {
	ncclComm_t grown;
	if (number == 1) post_grow_id(1, parent);
	if (number == SIZE) enter(SIZE + 2, number), atomic_fetch_add(&common->arrived, 1), vanish();
	meet(&common->arrived, SIZE + 2);
	FAILS(grow_to(SIZE + 2, parent, 1, number, &grown, NULL), ncclRemoteError, "rank 3 (");
	CHECK(!grown);
	meet(&common->finished, SIZE + 1);
	if (parent) expect_rank(parent, number, SIZE);
	if (number == 0) post_grow_id(2, parent);
	OK(grow_to(SIZE + 1, parent, 2, SIZE, &grown, NULL));
	expect_rank(grown, parent ? number : SIZE, SIZE + 1);
	OK(ncclCommDestroy(parent) || ncclCommDestroy(grown));
}

static void newcomer_lost(void) { in_processes(SIZE + 2, SIZE, lose_newcomer); }

/* A member is lost while a newcomer waits. Rank 1 has made the id. */
static void lose(int dead, int number, ncclComm_t parent) {
	ncclComm_t grown;
	char name[16];
	snprintf(name, sizeof name, "rank %d (", dead);
	if (number == 1) post_grow_id(1, parent);
	if (!parent) grown = enter(SIZE + 1, number);
	meet(&common->arrived, SIZE + 1);
	if (number == dead) vanish();
	FAILS(parent ? grow_to(SIZE + 1, parent, 1, number, &grown, NULL) : settled(grown, ncclInProgress), ncclRemoteError, name);
	CHECK(strstr(LAST_ERROR, fate()) && ncclCommAbort(grown) == 0);
	meet(&common->finished, SIZE);
	replace(dead, number, parent);
}

static void lose_member(int number, ncclComm_t parent) { lose(0, number, parent); }
static void lose_maker(int number, ncclComm_t parent) { lose(1, number, parent); }
static void member_lost(void) { in_processes(SIZE + 1, 0, lose_member); }
static void maker_lost(void) { in_processes(SIZE + 1, 1, lose_maker); }

static int victim, delay;

/* A member dies at some moment of its call. Each other rank gets an error, from its own call or from the next. */
static void die_meanwhile(int number, ncclComm_t parent) {
	ncclComm_t grown;
	if (number == 1) post_grow_id(1, parent);
	if (!parent) OK(ncclGetUniqueId(&(ncclUniqueId){0})); /* loads the library */
	meet(&common->arrived, SIZE + 1);
	if (number == victim) grow_to(SIZE + 1, parent, 1, number, &grown, &background), usleep(delay), vanish();
	ncclResult_t result = grow_to(SIZE + 1, parent, 1, number, &grown, NULL);
	if (result == ncclSuccess) result = ncclAllReduce(&number, &(int){0}, 1, ncclInt32, ncclSum, grown, NULL);
	CHECK(result == ncclRemoteError || (!parent && result == ncclSystemError && strstr(LAST_ERROR, "the process that made the id")));
	OK(ncclCommAbort(grown) || ncclCommAbort(parent));
}

static void grow_killed(void) {
	EACH(round, *variant ? atoi(variant) : 12) {
		victim = round % SIZE, delay = round * 2203 % 20000;
		in_processes(SIZE + 1, victim, die_meanwhile);
	}
}
