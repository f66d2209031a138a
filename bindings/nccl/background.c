/* On a non-blocking communicator, tasks that may wait for other ranks run on a thread of their own. Their communicators
 * are in progress meanwhile, so the program can watch them, and abort them. */
#include "internal.h"

typedef struct {
	size_t count;
	task tasks[];
} errand;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t ended = PTHREAD_COND_INITIALIZER;

/* On a GPU only the first collective waits on the host, and the first message to or from each peer. */
static int is_first(const task *t) {
	enum { COLLECTIVE = 1, SEND = 2, RECEIVE = 4 };
	ncclComm_t comm = t->comm;
	if (!comm->met && !(comm->met = calloc(comm->size, 1))) return 1;
	int peer = t->phase == MESSAGE ? t->message.peer : 0, kind = t->phase != MESSAGE ? COLLECTIVE : t->message.is_send ? SEND : RECEIVE;
	int first = !(comm->met[peer] & kind);
	comm->met[peer] |= kind;
	return first;
}

static int needs_errand(const task *tasks, size_t count) {
	int may_wait = 0;
	for (const task *t = tasks; t < tasks + count; t++) {
		if (t->comm->blocking || t->kind == DESTROYS) return 0;
		may_wait |= t->kind == MANAGES || (t->place.on_gpu && !can_capture(&t->place) && is_first(t));
	}
	return may_wait;
}

static void set_state(ncclComm_t comm, ncclResult_t state, int errands) {
	comm->errands += errands;
	comm->state = state;
}

static void set_states(const errand *e, ncclResult_t state, int errands) {
	pthread_mutex_lock(&lock);
	for (const task *t = e->tasks; t < e->tasks + e->count; t++) {
		if (t->child) set_state(t->child, state, errands);
		set_state(t->comm, state, errands);
	}
	pthread_cond_broadcast(&ended);
	pthread_mutex_unlock(&lock);
}

static void end_errand(errand *e, ncclResult_t result) {
	set_states(e, result == ncclInvalidArgument ? ncclInvalidUsage : result, -1);
	release_tasks(e->tasks, e->count);
	free(e);
}

static void *run_errand(void *argument) {
	errand *e = argument;
	end_errand(e, run_together(e->tasks, e->count));
	return NULL;
}

ncclResult_t launch(task *tasks, size_t count) {
	errand *e = NULL;
	int in_background = needs_errand(tasks, count);
	if (!in_background || !(e = malloc(sizeof *e + count * sizeof *tasks))) {
		ncclResult_t result = in_background ? no_memory() : run_together(tasks, count);
		release_tasks(tasks, count);
		return result;
	}
	for (e->count = 0; e->count < count; e->count++) {
		e->tasks[e->count] = tasks[e->count];
		e->tasks[e->count].in_background = 1;
	}
	set_states(e, ncclInProgress, 1);
	pthread_t thread;
	if (pthread_create(&thread, NULL, run_errand, e) != 0) {
		end_errand(e, ncclSystemError);
		return fail(ncclSystemError, "cannot start a thread for a non-blocking call");
	}
	pthread_detach(thread);
	return ncclInProgress;
}

void await_errands(ncclComm_t comm) {
	pthread_mutex_lock(&lock);
	while (comm->errands > 0) pthread_cond_wait(&ended, &lock);
	pthread_mutex_unlock(&lock);
}

static _Thread_local ncclComm_t heeded[2];
static int heeded_is_aborted(void) { return heeded[0]->aborted || (heeded[1] && heeded[1]->aborted); }
void heed(const task *t) { heeded[0] = t->comm, heeded[1] = t->child, tutti_set_interrupt(heeded_is_aborted); }
