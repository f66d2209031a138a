/* The life of communicators. */
#include "internal.h"

_Static_assert(sizeof(ncclUniqueId) == sizeof(tutti_id), "a unique id is a tutti_id");

static uint64_t mix(uint64_t hash, uint64_t value) { return (hash ^ value) * 0x100000001b3 + (hash >> 32); }

static uint64_t clique_of(const tutti_id *id) {
	uint64_t clique = 0;
	for (size_t i = 0; i < sizeof id->bytes; i++) clique = mix(clique, (uint8_t)id->bytes[i]);
	return clique;
}

/* NCCL_COMM_BLOCKING has the last word. */
static int is_blocking(const ncclConfig_t *config, int otherwise) {
	const char *set = getenv("NCCL_COMM_BLOCKING");
	if (set && (strcmp(set, "0") == 0 || strcmp(set, "1") == 0)) return *set == '1';
	return config ? config->blocking != 0 : otherwise;
}

/* A program that is older than the field, or has left it alone, gets NCCL_CONFIG_UNDEF_INT. */
static int max_ctas(const ncclConfig_t *config) {
	enum { FIRST_VERSION = 21700 };
	return config && config->version >= FIRST_VERSION && config->size >= sizeof *config ? config->maxCTAs : NCCL_CONFIG_UNDEF_INT;
}

/* Gives a task its child, which the program sees at once. With no configuration it has that of its parent, t->comm. */
static ncclResult_t create_child(task *t, ncclComm_t *out, const ncclConfig_t *config, uint64_t clique) {
	ncclComm_t parent = t->comm, child = *out = calloc(1, sizeof *child);
	if (!child) return note_in_group(no_memory());
	child->mark = OPEN;
	child->state = ncclInProgress;
	child->clique = clique;
	child->device = parent ? parent->device : current_device();
	child->blocking = is_blocking(config, !parent || parent->blocking);
	child->max_blocks = parent && !config ? parent->max_blocks : max_ctas(config) > 0 ? max_ctas(config) : 0;
	t->child = child, t->out = out;
	if (!parent) t->comm = child;
	return ncclSuccess;
}

/* Ends the making of a task's child, which has yielded *handle. */
static ncclResult_t finish_child(task *t, tutti_status status, const tutti_comm *handle) {
	ncclComm_t child = t->child;
	tutti_info info;
	if (status == TUTTI_OK && (status = tutti_describe(child->handle = *handle, &info)) == TUTTI_OK)
		child->rank = info.rank, child->size = info.size;
	if (status == TUTTI_OK && child->max_blocks) status = tutti_private_limit_blocks(child->handle, child->max_blocks);
	ncclResult_t result = child->aborted ? ncclInvalidUsage : translate(status);
	if (t->in_background) return result;
	if (result != ncclSuccess) *t->out = NULL;
	return child->state = result;
}

static ncclResult_t run_join(task *t) {
	tutti_comm handle;
	if (t->in_background) interrupt_on_abort(t);
	return finish_child(t, tutti_join_id(&t->id, t->child->rank, t->child->size, 0, &handle), &handle);
}

/* Checks a new communicator's configuration, and passes NCCL's variables on to tutti. */
static ncclResult_t configure(const ncclConfig_t *config) {
	static const ncclConfig_t unset = NCCL_CONFIG_INITIALIZER;
	if (!config) config = &unset;
	if (config->magic != NCCL_API_MAGIC) return fail(ncclInvalidArgument, "the configuration must start as NCCL_CONFIG_INITIALIZER");
	if (config->blocking != 0 && config->blocking != 1 && config->blocking != NCCL_CONFIG_UNDEF_INT)
		return fail(ncclInvalidArgument, "the configuration's blocking is %d, but must be 0 or 1", config->blocking);
	if (max_ctas(config) < 1 && max_ctas(config) != NCCL_CONFIG_UNDEF_INT)
		return fail(ncclInvalidArgument, "the configuration's maxCTAs is %d, but must be positive", config->maxCTAs);
	return translate(tutti_private_nccl_settings());
}

/* Prepares the task that makes a communicator with no parent. */
static ncclResult_t prepare_join(task *t, ncclComm_t *comm, int size, const ncclUniqueId *id, int rank, const ncclConfig_t *config) {
	if (!comm || rank < 0 || rank >= size)
		return fail(ncclInvalidArgument, "a new communicator needs a place, and a rank below its size; got %p, %d and %d", (void *)comm, rank, size);
	*t = (task){.kind = MANAGES, .run = run_join};
	memcpy(&t->id, id, sizeof t->id);
	TRY(create_child(t, comm, config, clique_of(&t->id)));
	t->child->rank = rank, t->child->size = size;
	return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
	NOT_NULL(id);
	TRY(configure(NULL));
	return translate(tutti_private_nccl_id((tutti_id *)id));
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank) {
	return ncclCommInitRankConfig(comm, size, id, rank, NULL);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank, ncclConfig_t *config) {
	TRY(configure(config));
	task t;
	TRY(prepare_join(&t, comm, size, &id, rank, config));
	return submit(&t);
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
	TRY(configure(NULL));
	TRY(translate(tutti_new_id((tutti_id *)&id))); /* one process needs no NCCL_COMM_ID */
	ncclGroupStart();
	for (int rank = 0; rank < size; rank++) {
		task t;
		if (prepare_join(&t, &comms[rank], size, &id, rank, NULL) != ncclSuccess) break; /* which the group's end returns */
		t.child->device = devices ? devices[rank] : rank, t.child->blocking = 1;
		submit(&t);
	}
	return ncclGroupEnd();
}

/* Revoking has failed the handle, but a subset of all its ranks works. */
static tutti_status split_revoked(const task *t, tutti_comm *part) {
	tutti_comm whole;
	tutti_status status = tutti_subset(t->comm->handle, t->ranks, t->comm->size, &whole);
	if (status != TUTTI_OK) return status;
	status = tutti_split(whole, t->color, t->key, part);
	tutti_close(whole); /* a rank that is lost by now fails only the part that has it */
	return status;
}

static ncclResult_t run_split(task *t) {
	tutti_comm handle;
	if (t->in_background) interrupt_on_abort(t);
	tutti_status status = t->ranks ? split_revoked(t, &handle) : tutti_split(t->comm->handle, t->color, t->key, &handle);
	return t->child ? finish_child(t, status, &handle) : translate(status);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *part, ncclConfig_t *config) {
	TRY(note_in_group(check_ready(__func__, comm)));
	TRY(configure(config));
	NOT_NULL(part);
	if (color < NCCL_SPLIT_NOCOLOR) return fail(ncclInvalidArgument, "%s: the color is %d; only NCCL_SPLIT_NOCOLOR may be negative", __func__, color);
	*part = NULL;
	task t = {.comm = comm, .kind = MANAGES, .run = run_split, .color = color, .key = key};
	uint64_t clique = mix(mix(comm->clique, ++comm->splits), color);
	if (color >= 0) TRY(create_child(&t, part, config, clique));
	if (comm->revoked && !(t.ranks = calloc(comm->size, sizeof *t.ranks))) return note_in_group(no_memory());
	for (int rank = 0; t.ranks && rank < comm->size; rank++) t.ranks[rank] = rank;
	return submit(&t);
}

/* Ends the calls of comm, on all ranks. */
static void interrupt_calls(ncclComm_t comm, const char *reason) {
	comm->interrupted = comm->interrupting = 1;
	tutti_abort(comm->handle, reason);
	await_jobs(comm);
	comm->interrupting = 0;
}

static ncclResult_t run_shrink(task *t) {
	tutti_comm handle;
	if (t->in_background) interrupt_on_abort(t);
	return finish_child(t, tutti_subset(t->comm->handle, t->ranks, t->child->size, &handle), &handle);
}

ncclResult_t ncclCommShrink(ncclComm_t comm, int *excluded, int count, ncclComm_t *rest, ncclConfig_t *config, int flags) {
	TRY(check_open(__func__, comm));
	if (!(flags & NCCL_SHRINK_ABORT) || !comm->handle || comm->finalized) TRY(note_in_group(check_ready(__func__, comm)));
	TRY(configure(config));
	NOT_NULL(rest);
	if (count < 0) return fail(ncclInvalidArgument, "%s: %d is no number of ranks", __func__, count);
	if (flags & ~NCCL_SHRINK_ABORT) return fail(ncclInvalidArgument, "%s: there are no flags %#x", __func__, flags);
	if (count > 0) NOT_NULL(excluded);
	for (int i = 0; i < count; i++)
		if (excluded[i] < 0 || excluded[i] >= comm->size || excluded[i] == comm->rank)
			return fail(ncclInvalidArgument, "%s: rank %d of %d cannot exclude rank %d", __func__, comm->rank, comm->size, excluded[i]);
	task t = {.comm = comm, .kind = MANAGES, .run = run_shrink};
	TRY(create_child(&t, rest, config, mix(comm->clique, 0)));
	if (!(t.ranks = calloc(comm->size, sizeof *t.ranks))) return note_in_group(no_memory());
	for (int i = 0; i < count; i++) t.ranks[excluded[i]] = 1;
	for (int rank = 0; rank < comm->size; rank++) /* the marks turn into the list */
		if (!t.ranks[rank]) t.ranks[t.child->size++] = rank, t.child->clique = mix(t.child->clique, rank);
	if (flags & NCCL_SHRINK_ABORT) interrupt_calls(comm, "it called ncclCommShrink");
	return submit(&t);
}

ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags) {
	if (!comm) return ncclSuccess;
	TRY(check_open(__func__, comm));
	if (flags != NCCL_REVOKE_DEFAULT) return fail(ncclInvalidArgument, "%s: there are no flags %#x", __func__, flags);
	if (!comm->handle) return fail(ncclInvalidUsage, "%s: the communicator has not been made; call ncclCommAbort to give it up", __func__);
	if (comm->finalized || atomic_exchange(&comm->revoked, 1))
		return fail(ncclInvalidArgument, "%s: the communicator has been finalized or revoked already", __func__);
	interrupt_calls(comm, "it called ncclCommRevoke");
	return comm->state = ncclSuccess;
}

ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId *id) {
	TRY(check_active(__func__, comm));
	NOT_NULL(id);
	return translate(tutti_private_grow_id(comm->handle, (tutti_id *)id));
}

static ncclResult_t run_grow(task *t) {
	tutti_comm handle, parent = t->comm == t->child ? 0 : t->comm->handle;
	if (t->in_background) interrupt_on_abort(t);
	tutti_status status = tutti_private_grow(parent, &t->id, t->child->rank, t->child->size, &handle);
	if (parent) t->child->clique = clique_of(&t->id);
	return finish_child(t, status, &handle);
}

static ncclResult_t check_member(const char *function, ncclComm_t comm, int size, int rank) {
	TRY(note_in_group(check_active(function, comm)));
	if (size <= comm->size) return fail(ncclInvalidArgument, "%s: the new size is %d, but must be more than the present %d", function, size, comm->size);
	return rank == -1 ? ncclSuccess : fail(ncclInvalidArgument, "%s: a member keeps its rank, and must give -1, not %d", function, rank);
}

static ncclResult_t check_newcomer(const char *function, const ncclUniqueId *id, int size, int rank) {
	if (!id) return fail(ncclInvalidArgument, "%s: a newcomer needs the id from ncclCommGetUniqueId, and a member its communicator", function);
	if (rank > 0 && rank < size) return ncclSuccess;
	return fail(ncclInvalidArgument, "%s: a newcomer's rank comes after the members' and is below the new size %d; got %d", function, size, rank);
}

ncclResult_t ncclCommGrow(ncclComm_t comm, int size, const ncclUniqueId *id, int rank, ncclComm_t *grown, ncclConfig_t *config) {
	NOT_NULL(grown);
	*grown = NULL;
	TRY(comm ? check_member(__func__, comm, size, rank) : check_newcomer(__func__, id, size, rank));
	TRY(configure(config));
	task t = {.comm = comm, .kind = GROWS, .run = run_grow};
	if (id) memcpy(&t.id, id, sizeof t.id);
	TRY(create_child(&t, grown, config, clique_of(&t.id)));
	t.child->rank = comm ? comm->rank : rank, t.child->size = size;
	return submit(&t);
}

/* Returns whether the caller is the one to close comm. */
static int mark_destroyed(ncclComm_t comm) {
	if (atomic_exchange(&comm->mark, 0) != OPEN) return 0;
	await_jobs(comm);
	return 1;
}

/* Waits for the communicator's work. Programs expect this to succeed when another rank has already left. */
static ncclResult_t close_handle(ncclComm_t comm) {
	if (!comm->handle || atomic_exchange(&comm->finalized, 1)) return ncclSuccess;
	ncclResult_t result = translate(tutti_close(comm->handle));
	return result == ncclRemoteError || comm->aborted || comm->interrupted ? ncclSuccess : result;
}

static void *close_unless_aborted(void *argument) {
	const task *t = argument;
	interrupt_on_abort(t);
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

static ncclResult_t run_destroy(task *t) { return mark_destroyed(t->comm) ? close_handle(t->comm) : ncclSuccess; }

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
	if (!comm) return ncclSuccess;
	TRY(note_in_group(check_ready(__func__, comm)));
	if (comm->revoked) return fail(ncclInvalidArgument, "%s: the communicator has been revoked; call ncclCommDestroy", __func__);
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
	if (mark_destroyed(comm) && comm->handle && !atomic_exchange(&comm->finalized, 1)) {
		tutti_abort(comm->handle, ABORTED); /* it may have joined meanwhile */
		tutti_close(comm->handle);
	}
	return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
	TRY(check_open(__func__, comm));
	NOT_NULL(state);
	if ((*state = state_of(comm)) != ncclSuccess || comm->finalized || comm->interrupted) return ncclSuccess;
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

/* Zero says of each feature that it is not supported. No rank can load from another, so each is a team of its own. */
ncclResult_t ncclCommQueryProperties(ncclComm_t comm, ncclCommProperties_t *properties) {
	TRY(check_ready(__func__, comm));
	NOT_NULL(properties);
	const size_t start = offsetof(ncclCommProperties_t, rank), size = properties->size;
	if (properties->magic != NCCL_API_MAGIC || size < start)
		return fail(ncclInvalidUsage, "%s: the properties must start as NCCL_COMM_PROPERTIES_INITIALIZER", __func__);
	ncclCommProperties_t known;
	memset(&known, 0, sizeof known); /* older versions have fields in its padding */
	known.rank = comm->rank, known.nRanks = known.nLsaTeams = comm->size;
	known.cudaDev = comm->device, known.nvmlDev = -1, known.commHash = comm->clique;
	memset((char *)properties + start, 0, size - start);
	memcpy((char *)properties + start, (char *)&known + start, (size < sizeof known ? size : sizeof known) - start);
	return ncclSuccess;
}
