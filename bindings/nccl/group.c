/* Groups: a thread's tasks are kept until its outermost group ends, and then run so that none blocks another.
 *
 * The tasks of one communicator form a lane. A lane runs its collectives in order, and then all its messages as one
 * exchange. Lanes run side by side, each on a thread, since they may be ranks that wait for each other. But those
 * on a GPU go one clique after another, by number, so that all ranks queue them in the same order. */
#include "internal.h"

static _Thread_local struct group {
	int depth;
	ncclResult_t error;
	int in_progress; /* it has begun a communicator that joins in the background */
	task *tasks;
	size_t count, room;
} group;

typedef struct {
	const struct group *group;
	size_t first;  /* its first task */
	uint64_t wave; /* lanes of one wave run side by side */
	ncclResult_t result;
	int threaded;
	pthread_t thread;
} lane;

#define EACH_TASK(t, l)                                                                          \
	for (task *t = (l)->group->tasks + (l)->first; t < (l)->group->tasks + (l)->group->count; t++) \
		if (t->comm == (l)->group->tasks[(l)->first].comm)

static ncclResult_t no_memory(void) { return fail(ncclSystemError, "out of memory"); }

/* Makes the stream of a lane's exchange follow those of its other messages or, afterwards, them follow it. */
static ncclResult_t order_streams(const lane *l, const tutti_place *on, int afterwards) {
	EACH_TASK(t, l) {
		if (t->run || t->place.stream == on->stream) continue;
		TRY(afterwards ? follow(on->device, t->place.stream, on->stream) : follow(on->device, on->stream, t->place.stream));
	}
	return ncclSuccess;
}

static ncclResult_t run_messages(const lane *l, tutti_message *messages) {
	const task *first = NULL;
	size_t count = 0;
	EACH_TASK(t, l) {
		if (t->run) continue;
		if (!first) first = t;
		if (t->place.on_gpu != first->place.on_gpu)
			return fail(ncclInvalidArgument, "a group sends and receives both GPU memory and host memory on one communicator");
		messages[count++] = t->message;
	}
	if (!first) return ncclSuccess;
	TRY(order_streams(l, &first->place, 0));
	TRY(translate(tutti_exchange(first->comm->handle, messages, count, &first->place, NULL)));
	return order_streams(l, &first->place, 1);
}

static ncclResult_t run_tasks(const lane *l) {
	size_t count = 0;
	EACH_TASK(t, l) {
		if (t->run) TRY(t->run(t));
		else count++;
	}
	if (count == 0) return ncclSuccess;
	tutti_message *messages = calloc(count, sizeof *messages);
	ncclResult_t result = messages ? run_messages(l, messages) : no_memory();
	free(messages);
	return result;
}

/* Ends the waits of the group's other ranks for a lane that will not go on. */
static void release_siblings(const lane *l) {
	ncclComm_t own = l->group->tasks[l->first].comm;
	for (const task *t = l->group->tasks; t < l->group->tasks + l->group->count; t++)
		if (t->comm != own && t->comm->clique == own->clique) {
			tutti_abort(own->handle, ncclGetLastError(own));
			return;
		}
}

static void *run_lane(void *argument) {
	lane *l = argument;
	if ((l->result = run_tasks(l)) != ncclSuccess) release_siblings(l);
	return NULL;
}

static int by_wave(const void *a, const void *b) {
	uint64_t x = ((const lane *)a)->wave, y = ((const lane *)b)->wave;
	return (x > y) - (x < y);
}

/* Fills lanes, in the order of their waves, and returns their number. */
static size_t find_lanes(const struct group *g, lane *lanes) {
	size_t count = 0;
	for (size_t i = 0; i < g->count; i++) {
		const task *t = &g->tasks[i];
		size_t k = 0;
		while (k < count && g->tasks[lanes[k].first].comm != t->comm) k++;
		if (k == count) lanes[count++] = (lane){.group = g, .first = i, .wave = t->place.on_gpu ? t->comm->clique : 0};
	}
	qsort(lanes, count, sizeof *lanes, by_wave);
	return count;
}

static ncclResult_t run_wave(lane *lanes, size_t count) {
	for (lane *l = lanes + 1; l < lanes + count; l++) {
		if ((l->threaded = pthread_create(&l->thread, NULL, run_lane, l) == 0)) continue;
		l->result = fail(ncclSystemError, "cannot start a thread for a rank of the group");
		release_siblings(l);
	}
	run_lane(lanes);
	ncclResult_t result = ncclSuccess;
	for (lane *l = lanes; l < lanes + count; l++) {
		if (l->threaded) pthread_join(l->thread, NULL);
		if (l->result != ncclSuccess && (result == ncclSuccess || result == ncclRemoteError)) result = l->result;
	}
	return result;
}

static ncclResult_t run_group(const struct group *g) {
	if (g->count == 0) return ncclSuccess;
	lane *lanes = calloc(g->count, sizeof *lanes);
	if (!lanes) return no_memory();
	size_t count = find_lanes(g, lanes);
	ncclResult_t result = ncclSuccess;
	for (size_t from = 0, to = 0; from < count && result == ncclSuccess; from = to) {
		while (to < count && lanes[to].wave == lanes[from].wave) to++;
		result = run_wave(lanes + from, to - from);
	}
	free(lanes);
	return result;
}

ncclResult_t note_in_group(ncclResult_t result) {
	if (group.depth == 0) return result;
	if (result == ncclInProgress) group.in_progress = 1;
	else if (group.error == ncclSuccess) group.error = result;
	return result;
}

ncclResult_t submit(task *t) {
	if (group.depth == 0) {
		ncclResult_t result = t->run ? t->run(t) : run_group(&(struct group){.tasks = t, .count = 1});
		free(t->ranks);
		return result;
	}
	if (group.count == group.room) {
		task *more = realloc(group.tasks, (2 * group.room + 4) * sizeof *more);
		if (!more) {
			free(t->ranks);
			return note_in_group(no_memory());
		}
		group.tasks = more, group.room = 2 * group.room + 4;
	}
	group.tasks[group.count++] = *t;
	return ncclSuccess;
}

static void clear_group(void) {
	for (size_t i = 0; i < group.count; i++) free(group.tasks[i].ranks);
	free(group.tasks);
	group = (struct group){0};
}

void discard_group(void) {
	if (group.depth > 0 && --group.depth == 0) clear_group();
}

ncclResult_t ncclGroupStart(void) {
	group.depth++;
	return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void) {
	if (group.depth == 0) return fail(ncclInvalidUsage, "ncclGroupEnd: this thread has not started a group");
	if (--group.depth > 0) return ncclSuccess;
	ncclResult_t result = group.error != ncclSuccess ? group.error : run_group(&group);
	if (result == ncclSuccess && group.in_progress) result = ncclInProgress;
	clear_group();
	return result;
}
