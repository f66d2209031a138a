/* The life of communicators. */
#include "internal.h"

_Static_assert(sizeof(ncclUniqueId) == sizeof(tutti_id), "a unique id is a tutti_id");

ncclResult_t check_open(const char *function, ncclComm_t comm) {
	if (comm && comm->mark == OPEN) return ncclSuccess;
	return fail(ncclInvalidArgument, "%s: the communicator is NULL, or has been destroyed", function);
}

ncclResult_t check_ready(const char *function, ncclComm_t comm) {
	TRY(check_open(function, comm));
	if (comm->finalized) return fail(ncclInvalidUsage, "%s: the communicator has been finalized", function);
	if (comm->state != ncclInProgress) return comm->state;
	return fail(ncclInvalidUsage, "%s: the communicator is not ready; end the group that makes it, or wait with ncclCommGetAsyncError", function);
}

static uint64_t mix(uint64_t hash, uint64_t value) { return (hash ^ value) * 0x100000001b3 + (hash >> 32); }

/* NCCL_COMM_BLOCKING has the last word. */
static int is_blocking(const ncclConfig_t *config, int otherwise) {
	const char *set = getenv("NCCL_COMM_BLOCKING");
	if (set && (strcmp(set, "0") == 0 || strcmp(set, "1") == 0)) return *set == '1';
	return config ? config->blocking != 0 : otherwise;
}

/* Gives a task its child, which the program sees at once. */
static ncclResult_t conceive(task *t, ncclComm_t *out, int device, int blocking, uint64_t clique) {
	ncclComm_t child = *out = calloc(1, sizeof *child);
	if (!child) return note_in_group(no_memory());
	child->mark = OPEN;
	child->state = ncclInProgress;
	child->device = device, child->blocking = blocking, child->clique = clique;
	t->child = child, t->out = out;
	return ncclSuccess;
}

/* Ends the making of a task's child, which has yielded *handle. */
static ncclResult_t deliver(task *t, tutti_status status, const tutti_comm *handle) {
	ncclComm_t child = t->child;
	tutti_info info;
	if (status == TUTTI_OK && (status = tutti_describe(child->handle = *handle, &info)) == TUTTI_OK)
		child->rank = info.rank, child->size = info.size;
	ncclResult_t result = child->aborted ? ncclInvalidUsage : translate(status);
	if (t->in_background) return result;
	if (result != ncclSuccess) *t->out = NULL;
	return child->state = result;
}

static ncclResult_t run_join(task *t) {
	tutti_comm handle;
	if (t->in_background) heed(t);
	return deliver(t, tutti_join_id(&t->id, t->child->rank, t->child->size, 0, &handle), &handle);
}

static ncclResult_t check_config(const ncclConfig_t *config) {
	if (!config) return ncclSuccess;
	if (config->magic != NCCL_API_MAGIC) return fail(ncclInvalidArgument, "the configuration must start as NCCL_CONFIG_INITIALIZER");
	if (config->blocking == 0 || config->blocking == 1 || config->blocking == NCCL_CONFIG_UNDEF_INT) return ncclSuccess;
	return fail(ncclInvalidArgument, "the configuration's blocking is %d, but must be 0 or 1", config->blocking);
}

static ncclResult_t init(ncclComm_t *comm, int size, const ncclUniqueId *id, int rank, int device, int blocking) {
	if (!comm || rank < 0 || rank >= size)
		return fail(ncclInvalidArgument, "a new communicator needs a place, and a rank below its size; got %p, %d and %d", (void *)comm, rank, size);
	adopt_settings();
	task t = {.kind = MANAGES, .run = run_join};
	memcpy(&t.id, id, sizeof t.id);
	uint64_t clique = 0;
	for (size_t i = 0; i < sizeof id->internal; i++) clique = mix(clique, id->internal[i]);
	TRY(conceive(&t, comm, device, blocking, clique));
	t.comm = t.child;
	t.comm->rank = rank, t.comm->size = size;
	return submit(&t);
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
	adopt_settings();
	return translate(tutti_new_id((tutti_id *)id));
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank) {
	return ncclCommInitRankConfig(comm, size, id, rank, NULL);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank, ncclConfig_t *config) {
	TRY(check_config(config));
	return init(comm, size, &id, rank, current_device(), is_blocking(config, 1));
}

/* The first id is enough. */
ncclResult_t ncclCommInitRankScalable(ncclComm_t *comm, int size, int rank, int count, ncclUniqueId *ids, ncclConfig_t *config) {
	NOT_NULL(ids);
	if (count < 1 || count > size) return fail(ncclInvalidArgument, "%s: %d ranks take 1 to %d ids, not %d", __func__, size, size, count);
	return ncclCommInitRankConfig(comm, size, ids[0], rank, config);
}

ncclResult_t ncclCommInitAll(ncclComm_t *comms, int size, const int *devices) {
	NOT_NULL(comms);
	if (size < 1) return fail(ncclInvalidArgument, "%s: %d is no number of devices", __func__, size);
	int gpus = count_devices(); /* with none, the ranks use host memory */
	for (int rank = 0; rank < size; rank++) {
		int device = devices ? devices[rank] : rank;
		if (device < 0 || (gpus > 0 && device >= gpus))
			return fail(ncclInvalidArgument, "%s: there is no GPU %d; this process sees %d", __func__, device, gpus);
	}
	ncclUniqueId id;
	TRY(ncclGetUniqueId(&id));
	ncclGroupStart();
	for (int rank = 0; rank < size; rank++) init(&comms[rank], size, &id, rank, devices ? devices[rank] : rank, 1);
	return ncclGroupEnd();
}

static ncclResult_t run_split(task *t) {
	tutti_comm handle;
	if (t->in_background) heed(t);
	tutti_status status = tutti_split(t->comm->handle, t->color, t->key, &handle);
	return t->child ? deliver(t, status, &handle) : translate(status);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *part, ncclConfig_t *config) {
	TRY(note_in_group(check_ready(__func__, comm)));
	TRY(check_config(config));
	NOT_NULL(part);
	if (color < NCCL_SPLIT_NOCOLOR) return fail(ncclInvalidArgument, "%s: the color is %d; only NCCL_SPLIT_NOCOLOR may be negative", __func__, color);
	*part = NULL;
	task t = {.comm = comm, .kind = MANAGES, .run = run_split, .color = color, .key = key};
	uint64_t clique = mix(mix(comm->clique, ++comm->splits), color);
	if (color >= 0) TRY(conceive(&t, part, comm->device, is_blocking(config, comm->blocking), clique));
	return submit(&t);
}

static ncclResult_t run_shrink(task *t) {
	tutti_comm handle;
	if (t->in_background) heed(t);
	return deliver(t, tutti_subset(t->comm->handle, t->ranks, t->child->size, &handle), &handle);
}

ncclResult_t ncclCommShrink(ncclComm_t comm, int *excluded, int count, ncclComm_t *rest, ncclConfig_t *config, int flags) {
	TRY(check_open(__func__, comm));
	if (!(flags & NCCL_SHRINK_ABORT) || !comm->handle || comm->finalized) TRY(note_in_group(check_ready(__func__, comm)));
	TRY(check_config(config));
	NOT_NULL(rest);
	if (count < 0) return fail(ncclInvalidArgument, "%s: %d is no number of ranks", __func__, count);
	if (flags & ~NCCL_SHRINK_ABORT) return fail(ncclInvalidArgument, "%s: there are no flags %#x", __func__, flags);
	if (count > 0) NOT_NULL(excluded);
	for (int i = 0; i < count; i++)
		if (excluded[i] < 0 || excluded[i] >= comm->size || excluded[i] == comm->rank)
			return fail(ncclInvalidArgument, "%s: rank %d of %d cannot exclude rank %d", __func__, comm->rank, comm->size, excluded[i]);
	task t = {.comm = comm, .kind = MANAGES, .run = run_shrink};
	TRY(conceive(&t, rest, comm->device, is_blocking(config, comm->blocking), mix(comm->clique, 0)));
	if (!(t.ranks = calloc(comm->size, sizeof *t.ranks))) return note_in_group(no_memory());
	for (int i = 0; i < count; i++) t.ranks[excluded[i]] = 1;
	for (int rank = 0; rank < comm->size; rank++) /* the marks turn into the list */
		if (!t.ranks[rank]) t.ranks[t.child->size++] = rank, t.child->clique = mix(t.child->clique, rank);
	if (flags & NCCL_SHRINK_ABORT) {
		comm->left = 1;
		tutti_abort(comm->handle, "it called ncclCommShrink");
		await_errands(comm);
	}
	return submit(&t);
}

/* Returns whether the caller is the one to close comm. */
static int retire(ncclComm_t comm) {
	if (atomic_exchange(&comm->mark, 0) != OPEN) return 0;
	await_errands(comm);
	return 1;
}

/* Waits for the communicator's work. Programs expect this to succeed when another rank has already left. */
static ncclResult_t close_handle(ncclComm_t comm) {
	if (!comm->handle || atomic_exchange(&comm->finalized, 1)) return ncclSuccess;
	ncclResult_t result = translate(tutti_close(comm->handle));
	return result == ncclRemoteError || comm->aborted || comm->left ? ncclSuccess : result;
}

static void *close_unless_aborted(void *argument) {
	const task *t = argument;
	heed(t);
	return (void *)(uintptr_t)close_handle(t->comm);
}

static ncclResult_t run_finalize(task *t) {
	pthread_t closer;
	void *result;
	if (pthread_create(&closer, NULL, close_unless_aborted, t) != 0) return fail(ncclSystemError, "cannot start a thread to finalize");
	pthread_join(closer, &result);
	if (!t->in_background) t->comm->state = (uintptr_t)result;
	return (uintptr_t)result;
}

static ncclResult_t run_destroy(task *t) { return retire(t->comm) ? close_handle(t->comm) : ncclSuccess; }

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
	if (!comm) return ncclSuccess;
	TRY(note_in_group(check_ready(__func__, comm)));
	return submit(&(task){.comm = comm, .phase = LAST, .kind = MANAGES, .run = run_finalize});
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
	if (!comm) return ncclSuccess;
	TRY(check_open(__func__, comm));
	return submit(&(task){.comm = comm, .phase = LAST, .kind = DESTROYS, .run = run_destroy});
}

#define ABORTED "it called ncclCommAbort"

ncclResult_t ncclCommAbort(ncclComm_t comm) {
	if (!comm) return ncclSuccess;
	TRY(check_open(__func__, comm));
	comm->aborted = 1;
	if (comm->handle) tutti_abort(comm->handle, ABORTED);
	if (retire(comm) && comm->handle && !atomic_exchange(&comm->finalized, 1)) {
		tutti_abort(comm->handle, ABORTED); /* it may have joined meanwhile */
		tutti_close(comm->handle);
	}
	return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
	TRY(check_open(__func__, comm));
	NOT_NULL(state);
	if ((*state = comm->state) != ncclSuccess || comm->finalized || comm->left) return ncclSuccess;
	tutti_status status = tutti_private_peek(comm->handle);
	if (!comm->finalized) *state = translate(status); /* another thread may have closed it meanwhile */
	return ncclSuccess;
}

#define PROPERTY(function, field)                            \
	ncclResult_t function(ncclComm_t comm, int *field) { \
		TRY(check_open(__func__, comm));             \
		NOT_NULL(field);                             \
		if (comm->size == 0) TRY(check_ready(__func__, comm)); \
		*field = comm->field;                        \
		return ncclSuccess;                          \
	}

PROPERTY(ncclCommCount, size)
PROPERTY(ncclCommUserRank, rank)
PROPERTY(ncclCommCuDevice, device)
