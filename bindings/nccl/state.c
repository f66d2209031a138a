/* The state of a communicator, which its asynchronous jobs change while the program looks at it. */
#include "internal.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;

static void set_state(ncclComm_t comm, ncclResult_t state, int jobs) {
	comm->jobs += jobs;
	comm->state = state;
}

int only_grows(ncclComm_t comm, const task *tasks, size_t count) {
	for (const task *t = tasks; t < tasks + count; t++)
		if (t->comm == comm && (t->kind != GROWS || t->child == comm)) return 0;
	return 1;
}

void set_states(const task *tasks, size_t count, ncclResult_t state, int jobs) {
	pthread_mutex_lock(&lock);
	for (const task *t = tasks; t < tasks + count; t++) {
		if (t->child) set_state(t->child, state, jobs);
		set_state(t->comm, jobs < 0 && only_grows(t->comm, tasks, count) ? ncclSuccess : state, jobs);
	}
	pthread_cond_broadcast(&changed);
	pthread_mutex_unlock(&lock);
}

/* A program that has seen one communicator of a job finish sees the others finished too. */
ncclResult_t state_of(ncclComm_t comm) {
	ncclResult_t state = comm->state;
	if (state != ncclInProgress) return state;
	pthread_mutex_lock(&lock);
	state = comm->state;
	pthread_mutex_unlock(&lock);
	return state;
}

void await_jobs(ncclComm_t comm) {
	pthread_mutex_lock(&lock);
	while (comm->jobs > 0) pthread_cond_wait(&changed, &lock);
	pthread_mutex_unlock(&lock);
}

ncclResult_t check_open(const char *function, ncclComm_t comm) {
	if (comm && comm->mark == OPEN) return ncclSuccess;
	return fail(ncclInvalidArgument, "%s: the communicator is NULL, or has been destroyed", function);
}

ncclResult_t check_ready(const char *function, ncclComm_t comm) {
	TRY(check_open(function, comm));
	if (comm->finalized) return fail(ncclInvalidUsage, "%s: the communicator has been finalized", function);
	ncclResult_t state = state_of(comm);
	if (state != ncclInProgress && state != ncclSuccess) tutti_check(comm->handle); /* which lets held streams go on */
	if (state != ncclInProgress) return state;
	return fail(ncclInvalidUsage, "%s: the communicator is not ready; end the group that makes it, or wait with ncclCommGetAsyncError", function);
}

ncclResult_t check_active(const char *function, ncclComm_t comm) {
	TRY(check_ready(function, comm));
	if (comm->revoked) return fail(ncclInvalidUsage, "%s: the communicator has been revoked; shrink, split or destroy it", function);
	if (comm->suspended) return fail(ncclInvalidUsage, "%s: the communicator is suspended; call ncclCommResume", function);
	return ncclSuccess;
}

static _Thread_local ncclComm_t watched[2];

static int watched_is_aborted(void) { return watched[0]->aborted || watched[0]->interrupting || (watched[1] && watched[1]->aborted); }

void interrupt_on_abort(const task *t) {
	watched[0] = t->comm, watched[1] = t->child;
	tutti_set_interrupt(watched_is_aborted);
}
