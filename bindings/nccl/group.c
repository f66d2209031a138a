/* Groups: a thread's tasks are kept until its outermost group ends. */
#include "internal.h"

static _Thread_local struct group {
	int depth;
	ncclResult_t error;
	task *tasks;
	size_t count, room;
} group;

ncclResult_t note_in_group(ncclResult_t result) {
	if (group.depth > 0 && result != ncclInvalidArgument && group.error == ncclSuccess) group.error = result;
	return result;
}

ncclResult_t submit(task *t) {
	if (group.depth == 0) return launch(t, 1);
	if (group.count == group.room) {
		task *more = realloc(group.tasks, (2 * group.room + 4) * sizeof *more);
		if (!more) {
			release_tasks(t, 1);
			return note_in_group(no_memory());
		}
		group.tasks = more, group.room = 2 * group.room + 4;
	}
	group.tasks[group.count++] = *t;
	return ncclSuccess;
}

static void clear_group(void) {
	release_tasks(group.tasks, group.count);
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
	ncclResult_t result = group.error;
	if (result == ncclSuccess) result = launch(group.tasks, group.count), group.count = 0;
	if (result == ncclInvalidArgument) result = ncclInvalidUsage; /* which would promise that nothing has happened */
	clear_group();
	return result;
}
