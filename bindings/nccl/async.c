/* On a non-blocking communicator, tasks that may wait for other ranks run on a thread of their own. Their communicators
 * are in progress meanwhile, so the program can watch them, and abort them. */
#include "internal.h"

typedef struct {
	size_t count;
	task tasks[];
} async_job;

/* On a GPU only the first collective waits on the host, and the first message to or from each peer. */
static int is_first(const task *t) {
	enum { COLLECTIVE = 1, SEND = 2, RECEIVE = 4 };
	ncclComm_t comm = t->comm;
	if (!comm->connected && !(comm->connected = calloc(comm->size, 1))) return 1;
	int peer = t->phase == MESSAGE ? t->message.peer : 0, kind = t->phase != MESSAGE ? COLLECTIVE : t->message.is_send ? SEND : RECEIVE;
	int first = !(comm->connected[peer] & kind);
	comm->connected[peer] |= kind;
	return first;
}

static int needs_job(const task *tasks, size_t count) {
	int may_wait = 0;
	for (const task *t = tasks; t < tasks + count; t++) {
		if ((t->kind == GROWS ? t->child : t->comm)->blocking || t->kind == DESTROYS) return 0;
		may_wait |= t->kind != COMMUNICATES || (t->place.on_gpu && !can_capture(&t->place) && is_first(t));
	}
	return may_wait;
}

void release_tasks(task *tasks, size_t count) {
	for (size_t i = 0; i < count; i++) free(tasks[i].ranks);
}

static void end_job(async_job *job, ncclResult_t result) {
	set_states(job->tasks, job->count, result == ncclInvalidArgument ? ncclInvalidUsage : result, -1);
	release_tasks(job->tasks, job->count);
	free(job);
}

static void *run_job(void *argument) {
	async_job *job = argument;
	tutti_private_background();
	end_job(job, run_together(job->tasks, job->count));
	return NULL;
}

ncclResult_t launch(task *tasks, size_t count) {
	async_job *job = NULL;
	int in_background = needs_job(tasks, count);
	if (!in_background || !(job = malloc(sizeof *job + count * sizeof *tasks))) {
		ncclResult_t result = in_background ? no_memory() : run_together(tasks, count);
		release_tasks(tasks, count);
		return result;
	}
	for (job->count = 0; job->count < count; job->count++) {
		job->tasks[job->count] = tasks[job->count];
		job->tasks[job->count].in_background = 1;
	}
	set_states(job->tasks, count, ncclInProgress, 1);
	pthread_t thread;
	if (pthread_create(&thread, NULL, run_job, job) != 0) {
		end_job(job, ncclSystemError);
		return fail(ncclSystemError, "cannot start a thread for a non-blocking call");
	}
	pthread_detach(thread);
	return ncclInProgress;
}
