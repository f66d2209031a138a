/* Runs the tasks of a group so that none blocks another.
 *
 * The tasks of one communicator form a queue. Queues run side by side, each on a thread, since they may be ranks that
 * wait for each other. But on each GPU the cliques take turns in the order in which the program first used them, which
 * NCCL asks to be the same on all ranks. */
#include "internal.h"

typedef struct queue {
	struct batch *batch;
	ncclComm_t comm;
	const tutti_place *on; /* of its first task on a GPU, whose stream runs them all; or NULL */
	size_t turn;           /* the first queue of its clique on its GPU */
	int done, threaded;
	pthread_t thread;
	ncclResult_t result;
} queue;

typedef struct batch {
	const task *tasks;
	size_t task_count;
	queue *queues;
	size_t queue_count;
	pthread_mutex_t lock;
	pthread_cond_t progress;
} batch;

#define EACH_QUEUE(q, b) for (queue *q = (b)->queues; q < (b)->queues + (b)->queue_count; q++)
#define EACH_TASK(t, q)                                                                            \
	for (const task *t = (q)->batch->tasks; t < (q)->batch->tasks + (q)->batch->task_count; t++) \
		if (t->comm == (q)->comm)

static int share_gpu(const queue *a, const queue *b) { return a->on && b->on && a->on->device == b->on->device; }

static int has_other_ranks(const queue *q) {
	EACH_QUEUE(other, q->batch) if (other != q && other->comm->clique == q->comm->clique) return 1;
	return 0;
}

/* Makes the queue's stream follow those of its other tasks or, afterwards, them follow it. */
static ncclResult_t order_streams(const queue *q, int afterwards) {
	cudaStream_t own = q->on->stream, latest = own;
	EACH_TASK(t, q) {
		if (!t->place.on_gpu || t->place.stream == own || t->place.stream == latest) continue;
		latest = t->place.stream;
		TRY(afterwards ? follow(q->on->device, latest, own) : follow(q->on->device, own, latest));
	}
	return ncclSuccess;
}

static ncclResult_t run_phase(const queue *q, enum phase phase) {
	EACH_TASK(t, q) {
		if (t->phase != phase) continue;
		task own = *t;
		if (own.place.on_gpu) own.place.stream = q->on->stream;
		TRY(own.run(&own));
	}
	return ncclSuccess;
}

static ncclResult_t run_messages(const queue *q) {
	size_t count = 0, on_gpu = 0;
	EACH_TASK(t, q) if (t->phase == MESSAGE) count++, on_gpu += t->place.on_gpu;
	if (count == 0) return ncclSuccess;
	if (on_gpu != 0 && on_gpu != count)
		return fail(ncclInvalidUsage, "a group sends and receives both GPU memory and host memory on one communicator");
	tutti_message *messages = calloc(count, sizeof *messages), *next = messages;
	if (!messages) return no_memory();
	EACH_TASK(t, q) if (t->phase == MESSAGE) *next++ = t->message;
	ncclResult_t result = translate(tutti_exchange(q->comm->handle, messages, count, on_gpu ? q->on : NULL, NULL));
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
	ncclResult_t result = check_active("cudaGraphLaunch", tasks->comm);
	if (result == ncclSuccess) result = run_together(tasks, count);
	free(tasks);
	return result;
}

static ncclResult_t capture_tasks(const queue *q) {
	if (has_other_ranks(q)) return fail(ncclInvalidUsage, "a thread that drives several ranks cannot capture their calls into graphs");
	EACH_TASK(t, q) if (!t->place.on_gpu) return fail(ncclInvalidUsage, "a graph can capture only calls on GPU memory");
	task *tasks = calloc(q->batch->task_count, sizeof *tasks), *next = tasks;
	if (!tasks) return no_memory();
	EACH_TASK(t, q) *next++ = *t;
	ncclResult_t result = capture(q->on, replay, tasks, (next - tasks) * sizeof *tasks);
	free(tasks);
	return result;
}

static ncclResult_t run_tasks(const queue *q) {
	if (q->on) TRY(order_streams(q, 0));
	if (q->on && can_capture(q->on)) {
		TRY(capture_tasks(q));
	} else {
		TRY(run_phase(q, IN_ORDER));
		TRY(run_messages(q));
	}
	if (q->on) TRY(order_streams(q, 1));
	return run_phase(q, LAST);
}

static void finish(queue *q, ncclResult_t result) {
	/* The group's other ranks must not wait for a queue that will not go on. */
	if (result != ncclSuccess && has_other_ranks(q) && !only_grows(q->comm, q->batch->tasks, q->batch->task_count))
		tutti_abort(q->comm->handle, ncclGetLastError(q->comm));
	pthread_mutex_lock(&q->batch->lock);
	q->result = result, q->done = 1;
	pthread_cond_broadcast(&q->batch->progress);
	pthread_mutex_unlock(&q->batch->lock);
}

static void *run_queue(void *argument) {
	queue *q = argument;
	pthread_mutex_lock(&q->batch->lock);
	EACH_QUEUE(other, q->batch)
		while (share_gpu(q, other) && other->turn < q->turn && !other->done) pthread_cond_wait(&q->batch->progress, &q->batch->lock);
	pthread_mutex_unlock(&q->batch->lock);
	finish(q, run_tasks(q));
	return NULL;
}

static void find_queues(batch *b) {
	for (const task *t = b->tasks; t < b->tasks + b->task_count; t++) {
		queue *q = b->queues;
		while (q < b->queues + b->queue_count && q->comm != t->comm) q++;
		if (q == b->queues + b->queue_count) b->queues[b->queue_count++] = (queue){.batch = b, .comm = t->comm};
		if (!q->on && t->place.on_gpu) q->on = &t->place;
	}
	EACH_QUEUE(q, b) {
		queue *first = b->queues;
		while (first < q && !(share_gpu(q, first) && first->comm->clique == q->comm->clique)) first++;
		q->turn = first - b->queues;
	}
}

ncclResult_t run_together(const task *tasks, size_t count) {
	if (count == 0) return ncclSuccess;
	queue only;
	batch b = {tasks, count, count == 1 ? &only : calloc(count, sizeof only), 0, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};
	if (!b.queues) return no_memory();
	find_queues(&b);
	EACH_QUEUE(q, &b)
		if (q > b.queues && !(q->threaded = pthread_create(&q->thread, NULL, run_queue, q) == 0))
			finish(q, fail(ncclSystemError, "cannot start a thread for a communicator of the group"));
	run_queue(b.queues);
	ncclResult_t result = ncclSuccess;
	EACH_QUEUE(q, &b) {
		if (q->threaded) pthread_join(q->thread, NULL);
		if (q->result != ncclSuccess && (result == ncclSuccess || result == ncclRemoteError)) result = q->result;
	}
	if (b.queues != &only) free(b.queues);
	return result;
}
