/* The life of communicators. */
#include "internal.h"

_Static_assert(sizeof(ncclUniqueId) == sizeof(tutti_id), "a unique id is a tutti_id");

ncclResult_t check_open(const char *function, ncclComm_t comm) {
	if (comm && comm->mark == OPEN) return ncclSuccess;
	return fail(ncclInvalidArgument, "%s: the communicator is NULL, or has been destroyed", function);
}

ncclResult_t check_ready(const char *function, ncclComm_t comm) {
	TRY(check_open(function, comm));
	if (comm->state != ncclInProgress) return comm->state;
	return fail(ncclInvalidUsage, "%s: the communicator is not ready; end the group that makes it, or wait with ncclCommGetAsyncError", function);
}

static uint64_t mix(uint64_t hash, uint64_t value) { return (hash ^ value) * 0x100000001b3 + (hash >> 32); }

/* Gives a task its child, which the program sees at once. */
static ncclResult_t conceive(task *t, ncclComm_t *out, int rank, int size, int device, uint64_t clique) {
	ncclComm_t child = *out = calloc(1, sizeof *child);
	if (!child) return fail(ncclSystemError, "out of memory");
	child->mark = OPEN;
	child->state = ncclInProgress;
	child->rank = rank, child->size = size, child->device = device, child->clique = clique;
	t->child = child, t->out = out;
	return ncclSuccess;
}

/* Ends the making of a task's child. */
static ncclResult_t deliver(task *t, tutti_status status) {
	ncclComm_t child = t->child;
	tutti_info info;
	if (status == TUTTI_OK && (status = tutti_describe(child->handle, &info)) == TUTTI_OK)
		child->rank = info.rank, child->size = info.size;
	ncclResult_t result = child->aborted ? ncclInvalidUsage : translate(status);
	if (result != ncclSuccess && !child->in_background) *t->out = NULL;
	return child->state = result;
}

static ncclResult_t run_join(task *t) {
	return deliver(t, tutti_join_id(&t->id, t->child->rank, t->child->size, 0, &t->child->handle));
}

static _Thread_local ncclComm_t joining;
static int joining_aborted(void) { return joining->aborted; }

static void *join_in_background(void *argument) {
	task *t = argument;
	joining = t->child;
	tutti_set_interrupt(joining_aborted);
	run_join(t);
	free(t);
	return NULL;
}

static ncclResult_t start_join(const task *t) {
	task *own = malloc(sizeof *own);
	t->child->in_background = 1;
	if (own && pthread_create(&t->child->starter, NULL, join_in_background, memcpy(own, t, sizeof *t)) == 0) return ncclInProgress;
	free(own);
	*t->out = NULL;
	return fail(ncclSystemError, "cannot start a thread to join in the background");
}

static int is_blocking(const ncclConfig_t *config) {
	const char *set = getenv("NCCL_COMM_BLOCKING");
	if (!config) return 1; /* such a caller expects no ncclInProgress */
	return set && *set ? strcmp(set, "0") != 0 : config->blocking != 0;
}

static ncclResult_t init(ncclComm_t *comm, int size, const ncclUniqueId *id, int rank, int device, const ncclConfig_t *config) {
	if (!comm || rank < 0 || rank >= size)
		return note_in_group(fail(ncclInvalidArgument, "a new communicator needs a place, and a rank below its size; got %p, %d and %d", (void *)comm, rank, size));
	adopt_settings();
	task t = {.run = run_join};
	memcpy(&t.id, id, sizeof t.id);
	uint64_t clique = 0;
	for (size_t i = 0; i < sizeof id->internal; i++) clique = mix(clique, id->internal[i]);
	TRY(note_in_group(conceive(&t, comm, rank, size, device, clique)));
	t.comm = t.child;
	return is_blocking(config) ? submit(&t) : note_in_group(start_join(&t));
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
	adopt_settings();
	return translate(tutti_new_id((tutti_id *)id));
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank) {
	return init(comm, size, &id, rank, current_device(), NULL);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank, ncclConfig_t *config) {
	return init(comm, size, &id, rank, current_device(), config);
}

/* The first id is enough. */
ncclResult_t ncclCommInitRankScalable(ncclComm_t *comm, int size, int rank, int count, ncclUniqueId *ids, ncclConfig_t *config) {
	if (!ids || count < 1) return note_in_group(fail(ncclInvalidArgument, "%s: there is no id", __func__));
	return init(comm, size, ids, rank, current_device(), config);
}

ncclResult_t ncclCommInitAll(ncclComm_t *comms, int size, const int *devices) {
	NOT_NULL(comms);
	if (size < 1) return fail(ncclInvalidArgument, "%s: %d is no number of devices", __func__, size);
	ncclUniqueId id;
	TRY(ncclGetUniqueId(&id));
	ncclGroupStart();
	for (int rank = 0; rank < size; rank++) init(&comms[rank], size, &id, rank, devices ? devices[rank] : rank, NULL);
	return ncclGroupEnd();
}

static ncclResult_t run_split(task *t) {
	tutti_comm none;
	if (!t->child) return translate(tutti_split(t->comm->handle, t->color, t->key, &none));
	return deliver(t, tutti_split(t->comm->handle, t->color, t->key, &t->child->handle));
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *part, ncclConfig_t *config) {
	(void)config;
	TRY(note_in_group(check_ready(__func__, comm)));
	NOT_NULL(part);
	*part = NULL;
	task t = {.comm = comm, .run = run_split, .color = color, .key = key};
	uint64_t clique = mix(mix(comm->clique, ++comm->splits), color);
	if (color >= 0) TRY(note_in_group(conceive(&t, part, 0, 0, comm->device, clique)));
	return submit(&t);
}

static ncclResult_t run_shrink(task *t) {
	return deliver(t, tutti_subset(t->comm->handle, t->ranks, t->child->size, &t->child->handle));
}

ncclResult_t ncclCommShrink(ncclComm_t comm, int *excluded, int count, ncclComm_t *rest, ncclConfig_t *config, int flags) {
	(void)config;
	TRY(note_in_group(check_ready(__func__, comm)));
	NOT_NULL(rest);
	if (count != 0) NOT_NULL(excluded);
	for (int i = 0; i < count; i++)
		if (excluded[i] < 0 || excluded[i] >= comm->size || excluded[i] == comm->rank)
			return note_in_group(fail(ncclInvalidArgument, "%s: rank %d of %d cannot exclude rank %d", __func__, comm->rank, comm->size, excluded[i]));
	task t = {.comm = comm, .run = run_shrink};
	TRY(note_in_group(conceive(&t, rest, 0, 0, comm->device, mix(comm->clique, 0))));
	if (!(t.ranks = calloc(comm->size, sizeof *t.ranks))) return note_in_group(fail(ncclSystemError, "out of memory"));
	for (int i = 0; i < count; i++) t.ranks[excluded[i]] = 1;
	for (int rank = 0; rank < comm->size; rank++) /* the marks turn into the list */
		if (!t.ranks[rank]) t.ranks[t.child->size++] = rank;
	if (flags & NCCL_SHRINK_ABORT) {
		comm->aborted = 1;
		tutti_abort(comm->handle, "it called ncclCommShrink");
	}
	return submit(&t);
}

/* Returns whether the caller is the one to close comm. */
static int retire(ncclComm_t comm) {
	if (atomic_exchange(&comm->mark, 0) != OPEN) return 0;
	if (comm->in_background) pthread_join(comm->starter, NULL);
	return 1;
}

/* ncclCommDestroy does the waiting. */
ncclResult_t ncclCommFinalize(ncclComm_t comm) { return comm ? check_ready(__func__, comm) : ncclSuccess; }

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
	if (!comm) return ncclSuccess;
	TRY(check_open(__func__, comm));
	if (!retire(comm) || !comm->handle) return ncclSuccess;
	/* Programs expect this to succeed when another rank has already left. */
	ncclResult_t result = translate(tutti_close(comm->handle));
	return result == ncclRemoteError || comm->aborted ? ncclSuccess : result;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
	if (!comm) return ncclSuccess;
	TRY(check_open(__func__, comm));
	comm->aborted = 1;
	if (retire(comm) && comm->handle) {
		tutti_abort(comm->handle, "it called ncclCommAbort");
		tutti_close(comm->handle);
	}
	return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
	TRY(check_open(__func__, comm));
	NOT_NULL(state);
	if ((*state = comm->state) == ncclSuccess) *state = translate(tutti_check(comm->handle));
	return ncclSuccess;
}

#define PROPERTY(function, field)                            \
	ncclResult_t function(ncclComm_t comm, int *field) { \
		TRY(check_open(__func__, comm));             \
		NOT_NULL(field);                             \
		*field = comm->field;                        \
		return ncclSuccess;                          \
	}

PROPERTY(ncclCommCount, size)
PROPERTY(ncclCommUserRank, rank)
PROPERTY(ncclCommCuDevice, device)
