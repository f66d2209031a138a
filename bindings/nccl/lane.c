/* Runs the tasks of a group so that none blocks another.
 *
 * The tasks of one communicator form a lane. Lanes run side by side, each on a thread, since they may be ranks that
 * wait for each other. But on each GPU the cliques take turns in the order in which the program first used them, which
 * NCCL asks to be the same on all ranks. */
#include "internal.h"

typedef struct lane {
	struct batch *batch;
	ncclComm_t comm;
	const tutti_place *on; /* of its first task on a GPU, whose stream runs them all; or NULL */
	size_t turn;           /* the first lane of its clique on its GPU */
	int done, threaded;
	pthread_t thread;
	ncclResult_t result;
} lane;

typedef struct batch {
	const task *tasks;
	size_t task_count;
	lane *lanes;
	size_t lane_count;
	pthread_mutex_t lock;
	pthread_cond_t progress;
} batch;

#define EACH_LANE(l, b) for (lane *l = (b)->lanes; l < (b)->lanes + (b)->lane_count; l++)
#define EACH_TASK(t, l)                                                                            \
	for (const task *t = (l)->batch->tasks; t < (l)->batch->tasks + (l)->batch->task_count; t++) \
		if (t->comm == (l)->comm)

static int share_gpu(const lane *a, const lane *b) { return a->on && b->on && a->on->device == b->on->device; }

static int has_siblings(const lane *l) {
	EACH_LANE(other, l->batch) if (other != l && other->comm->clique == l->comm->clique) return 1;
	return 0;
}

/* Makes the lane's stream follow those of its other tasks or, afterwards, them follow it. */
static ncclResult_t order_streams(const lane *l, int afterwards) {
	cudaStream_t own = l->on->stream, latest = own;
	EACH_TASK(t, l) {
		if (!t->place.on_gpu || t->place.stream == own || t->place.stream == latest) continue;
		latest = t->place.stream;
		TRY(afterwards ? follow(l->on->device, latest, own) : follow(l->on->device, own, latest));
	}
	return ncclSuccess;
}

static ncclResult_t run_phase(const lane *l, enum phase phase) {
	EACH_TASK(t, l) {
		if (t->phase != phase) continue;
		task own = *t;
		if (own.place.on_gpu) own.place.stream = l->on->stream;
		TRY(own.run(&own));
	}
	return ncclSuccess;
}

static ncclResult_t run_messages(const lane *l) {
	size_t count = 0, on_gpu = 0;
	EACH_TASK(t, l) if (t->phase == MESSAGE) count++, on_gpu += t->place.on_gpu;
	if (count == 0) return ncclSuccess;
	if (on_gpu != 0 && on_gpu != count)
		return fail(ncclInvalidUsage, "a group sends and receives both GPU memory and host memory on one communicator");
	tutti_message *messages = calloc(count, sizeof *messages), *next = messages;
	if (!messages) return no_memory();
	EACH_TASK(t, l) if (t->phase == MESSAGE) *next++ = t->message;
	ncclResult_t result = translate(tutti_exchange(l->comm->handle, messages, count, on_gpu ? l->on : NULL, NULL));
	free(messages);
	return result;
}

/* Runs captured tasks, each time that their graph is launched. */
static int replay(const void *captured, size_t bytes, uintptr_t stream) {
	task *tasks = malloc(bytes);
	if (!tasks) return no_memory();
	memcpy(tasks, captured, bytes);
	size_t count = bytes / sizeof *tasks;
	for (task *t = tasks; t < tasks + count; t++) t->place.stream = (cudaStream_t)stream;
	ncclResult_t result = check_ready("cudaGraphLaunch", tasks->comm);
	if (result == ncclSuccess) result = run_together(tasks, count);
	free(tasks);
	return result;
}

static ncclResult_t capture_tasks(const lane *l) {
	if (has_siblings(l)) return fail(ncclInvalidUsage, "a thread that drives several ranks cannot capture their calls into graphs");
	EACH_TASK(t, l) if (!t->place.on_gpu) return fail(ncclInvalidUsage, "a graph can capture only calls on GPU memory");
	task *tasks = calloc(l->batch->task_count, sizeof *tasks), *next = tasks;
	if (!tasks) return no_memory();
	EACH_TASK(t, l) *next++ = *t;
	ncclResult_t result = capture(l->on, replay, tasks, (next - tasks) * sizeof *tasks);
	free(tasks);
	return result;
}

static ncclResult_t run_tasks(const lane *l) {
	if (l->on) TRY(order_streams(l, 0));
	if (l->on && can_capture(l->on)) {
		TRY(capture_tasks(l));
	} else {
		TRY(run_phase(l, IN_ORDER));
		TRY(run_messages(l));
	}
	if (l->on) TRY(order_streams(l, 1));
	return run_phase(l, LAST);
}

static void finish(lane *l, ncclResult_t result) {
	/* The group's other ranks must not wait for a lane that will not go on. */
	if (result != ncclSuccess && has_siblings(l)) tutti_abort(l->comm->handle, ncclGetLastError(l->comm));
	pthread_mutex_lock(&l->batch->lock);
	l->result = result, l->done = 1;
	pthread_cond_broadcast(&l->batch->progress);
	pthread_mutex_unlock(&l->batch->lock);
}

static void *run_lane(void *argument) {
	lane *l = argument;
	pthread_mutex_lock(&l->batch->lock);
	EACH_LANE(other, l->batch)
		while (share_gpu(l, other) && other->turn < l->turn && !other->done) pthread_cond_wait(&l->batch->progress, &l->batch->lock);
	pthread_mutex_unlock(&l->batch->lock);
	finish(l, run_tasks(l));
	return NULL;
}

static void find_lanes(batch *b) {
	for (const task *t = b->tasks; t < b->tasks + b->task_count; t++) {
		lane *l = b->lanes;
		while (l < b->lanes + b->lane_count && l->comm != t->comm) l++;
		if (l == b->lanes + b->lane_count) b->lanes[b->lane_count++] = (lane){.batch = b, .comm = t->comm};
		if (!l->on && t->place.on_gpu) l->on = &t->place;
	}
	EACH_LANE(l, b) {
		lane *first = b->lanes;
		while (first < l && !(share_gpu(l, first) && first->comm->clique == l->comm->clique)) first++;
		l->turn = first - b->lanes;
	}
}

ncclResult_t run_together(const task *tasks, size_t count) {
	if (count == 0) return ncclSuccess;
	lane only;
	batch b = {tasks, count, count == 1 ? &only : calloc(count, sizeof only), 0, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};
	if (!b.lanes) return no_memory();
	find_lanes(&b);
	EACH_LANE(l, &b)
		if (l > b.lanes && !(l->threaded = pthread_create(&l->thread, NULL, run_lane, l) == 0))
			finish(l, fail(ncclSystemError, "cannot start a thread for a communicator of the group"));
	run_lane(b.lanes);
	ncclResult_t result = ncclSuccess;
	EACH_LANE(l, &b) {
		if (l->threaded) pthread_join(l->thread, NULL);
		if (l->result != ncclSuccess && (result == ncclSuccess || result == ncclRemoteError)) result = l->result;
	}
	if (b.lanes != &only) free(b.lanes);
	return result;
}
