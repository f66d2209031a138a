/* NCCL's interface, written on tutti.h. Each call becomes a task, which runs at once or at the end of its group.
 * Calls point one way: from the files of NCCL's functions to those below, and there from each to the later ones. */
#ifndef TUTTI_NCCL_INTERNAL_H
#define TUTTI_NCCL_INTERNAL_H

#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "libnccl.h"
#include "nccl.h"
#include "backend.h"
#include "runtime.h"

#pragma GCC visibility push(hidden)

#define TRY(call)                                      \
	do {                                           \
		ncclResult_t result_ = (call);         \
		if (result_ != ncclSuccess) return result_; \
	} while (0)

/* The factor of a pre-multiplied sum. */
typedef struct {
	int in_use;
	ncclDataType_t type;
	const void *on_device; /* read when the call runs; if NULL, it is value */
	uint64_t value;
} factor;

/* A communicator is never freed, since one thread may abort it while another is inside a call. */
struct ncclComm {
	_Atomic unsigned mark;      /* OPEN, until it is destroyed */
	_Atomic ncclResult_t state; /* how making it has gone, or the latest asynchronous job */
	_Atomic tutti_comm handle;
	int rank, size, device, blocking;
	int max_blocks;  /* of its kernels, or 0 */
	uint64_t clique; /* the same for all of its ranks */
	uint64_t splits;

	int jobs;           /* its tasks that run in the background */
	uint8_t *connected; /* for each rank, the kinds of call that have been made with it; only if it is not blocking */
	_Atomic int aborted, finalized, revoked, suspended;
	_Atomic int interrupted;  /* its calls have been aborted, by ncclCommShrink or ncclCommRevoke */
	_Atomic int interrupting; /* while that waits for its asynchronous jobs */

	factor *factors;
	size_t factor_count;
};

enum { OPEN = 0x74757474 };

typedef struct task {
	ncclComm_t comm;
	enum phase { IN_ORDER, MESSAGE, LAST } phase; /* a group's messages are one exchange, after its collectives */
	ncclResult_t (*run)(struct task *);           /* NULL for a message */
	enum { COMMUNICATES, MANAGES, GROWS, DESTROYS } kind;
	int in_background;
	tutti_place place;

	tutti_call call;
	factor factor;
	tutti_message message;

	/* For making a communicator. */
	ncclComm_t child, *out;
	tutti_id id;
	int color, key;
	int *ranks; /* freed with the task */
} task;

/* group.c: submit runs a task, or adds it to this thread's group. An error in a group makes its end do nothing,
 * unless it is an invalid argument, which concerns that call alone. */
ncclResult_t submit(task *t);
ncclResult_t note_in_group(ncclResult_t result);
void discard_group(void);

/* async.c: launch runs tasks and releases them, or returns ncclInProgress and does so later. */
ncclResult_t launch(task *tasks, size_t count);
void release_tasks(task *tasks, size_t count);

/* schedule.c */
ncclResult_t run_together(const task *tasks, size_t count);

/* state.c: set_states notes that an asynchronous job begins, with jobs 1, or has ended, with -1. interrupt_on_abort
 * makes a thread of the library's own give up its waits once a communicator of the task is aborted. If comm only_grows,
 * a failure of the tasks is its child's alone. Each check includes the one before it. */
void set_states(const task *tasks, size_t count, ncclResult_t state, int jobs);
ncclResult_t state_of(ncclComm_t comm);
void await_jobs(ncclComm_t comm);
void interrupt_on_abort(const task *t);
int only_grows(ncclComm_t comm, const task *tasks, size_t count);
ncclResult_t check_open(const char *function, ncclComm_t comm);
ncclResult_t check_ready(const char *function, ncclComm_t comm);
ncclResult_t check_active(const char *function, ncclComm_t comm);

/* cuda.c: all of these work without a driver. */
int current_device(void);
int count_devices(void);
tutti_place place_of(const void *memory, int device, cudaStream_t stream);
ncclResult_t follow(int device, cudaStream_t later, cudaStream_t earlier);

/* cuda.c: a remote GPU's graphs can hold a call, by making it again at each launch. */
int can_capture(const tutti_place *place);
ncclResult_t capture(const tutti_place *place, runtime_replay replay, const void *data, size_t bytes);

/* errors.c: both keep the message for ncclGetLastError, and print it. */
__attribute__((format(printf, 2, 3))) ncclResult_t fail(ncclResult_t result, const char *format, ...);
ncclResult_t translate(tutti_status status);
#define no_memory() fail(ncclSystemError, "out of memory")
#define NOT_NULL(pointer) TRY((pointer) ? ncclSuccess : fail(ncclInvalidArgument, "%s: %s is NULL", __func__, #pointer))

#pragma GCC visibility pop

#endif
