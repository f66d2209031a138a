/* tutti moves and reduces tensors between the processes of a training job.
 *
 * Compile with `pkg-config --cflags --libs tutti`. Any thread may make any call. Every function that can fail
 * returns a status, and leaves a message for tutti_error. Numbers and structures here will not change. */
#ifndef TUTTI_H
#define TUTTI_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
	TUTTI_OK,
	TUTTI_REFUSED,     /* a bad argument; nothing was sent, and the communicator is usable */
	TUTTI_PEER,        /* another rank exited, fell silent or gave up; see tutti_error_rank */
	TUTTI_MISMATCH,    /* two ranks made different calls */
	TUTTI_TIMED_OUT,   /* see tutti_set_call_timeout */
	TUTTI_INTERRUPTED, /* by the function given to tutti_set_interrupt */
	TUTTI_FAILED,      /* anything else: the system, the GPU, tutti_abort */
	TUTTI_PENDING      /* from tutti_wait: not finished yet */
} tutti_status;

/* The message of this thread's latest failure, valid until its next one, and the rank to blame, or -1. */
const char *tutti_error(void);
int tutti_error_rank(void);

/* A result that overflows is the largest number, 448, in E4M3, and infinite in E5M2. */
typedef enum {
	TUTTI_INT8 = 1, TUTTI_UINT8, TUTTI_INT32, TUTTI_UINT32, TUTTI_INT64, TUTTI_UINT64,
	TUTTI_FLOAT16, TUTTI_BFLOAT16, TUTTI_FLOAT32, TUTTI_FLOAT64,
	TUTTI_BOOL, TUTTI_INT16, TUTTI_FLOAT8_E4M3, TUTTI_FLOAT8_E5M2
} tutti_type;

/* The last three are bitwise, and take no floats. */
typedef enum { TUTTI_SUM = 1, TUTTI_PROD, TUTTI_MIN, TUTTI_MAX, TUTTI_AVG, TUTTI_AND, TUTTI_OR, TUTTI_XOR } tutti_op;

/* Where a call's buffers are. All zeros is the host. On a GPU, success means that the call is queued on the
 * stream; a later failure comes from tutti_check, and from the next call. */
typedef struct {
	int on_gpu;
	int device;   /* CUDA's ordinal */
	void *stream; /* a cudaStream_t of that device */
} tutti_place;

/* Handles. One that is not open is refused. Zero is none, and closing or releasing it does nothing. */
typedef uint64_t tutti_comm;
typedef uint64_t tutti_pending; /* a call that has been started */

/* ---- Communicators ---- */

/* Joins the job that this process's launcher started. With no launcher, the job has this one rank. */
tutti_status tutti_join(tutti_comm *comm);

/* Without a launcher, any process makes an id and hands it to all ranks. It must live until they have joined.
 * The id holds the job's secret, and serves one job. Joining takes at most timeout seconds; 0 is 30 minutes.
 * Its maker listens at a port of TUTTI_PORTS, on all addresses unless TUTTI_IFACE=lo, until all ranks have called. */
typedef struct { char bytes[128]; } tutti_id;
tutti_status tutti_new_id(tutti_id *id);
tutti_status tutti_join_id(const tutti_id *id, int rank, int size, double timeout, tutti_comm *comm);

typedef struct { int rank, size, local_rank, local_size; } tutti_info;
tutti_status tutti_describe(tutti_comm comm, tutti_info *info);

/* Returns why the communicator has failed, or TUTTI_OK. */
tutti_status tutti_check(tutti_comm comm);

/* Limits each call on comm, and on those made from it, to so many seconds. The default, 0, is no limit.
 * It is checked ten times a second. A host message that was only started is exempt. */
tutti_status tutti_set_call_timeout(tutti_comm comm, double seconds);

/* Collective: the ranks that give one color get a communicator, ordered by key. A negative color gets 0. */
tutti_status tutti_split(tutti_comm comm, int color, int key, tutti_comm *part);

/* Only the listed ranks call this, all with the same list. It also works after comm has failed. */
tutti_status tutti_subset(tutti_comm comm, const int *ranks, int count, tutti_comm *part);

/* All ranks that are left call this. It closes comm. */
tutti_status tutti_shrink(tutti_comm comm, tutti_comm *survivors);

/* Collective: admits the processes that wait to enter the job, after comm's ranks, and closes comm; their tutti_join
 * returns the same communicator. If none waits, *grown is comm. */
tutti_status tutti_grow(tutti_comm comm, tutti_comm *grown);

/* Fails the communicator on all ranks, which are told the reason. Close or shrink it afterwards. */
tutti_status tutti_abort(tutti_comm comm, const char *reason);

/* Waits for what has been started, frees comm, and returns a failure that no call has returned yet. */
tutti_status tutti_close(tutti_comm comm);

/* ---- Collectives ----
 *
 * Where a buffer has a block for each rank, count is the elements of one block. A buffer that matters only at the
 * root may be NULL elsewhere. In place, dst is src, or the shorter is this rank's block of the longer. A NULL
 * place is the host. */

tutti_status tutti_all_reduce(tutti_comm comm, void *dst, const void *src, size_t count, tutti_type type, tutti_op op, const tutti_place *place);
tutti_status tutti_reduce(tutti_comm comm, void *dst, const void *src, size_t count, tutti_type type, tutti_op op, int root, const tutti_place *place);
tutti_status tutti_reduce_scatter(tutti_comm comm, void *dst, const void *src, size_t count, tutti_type type, tutti_op op, const tutti_place *place);
tutti_status tutti_all_gather(tutti_comm comm, void *dst, const void *src, size_t count, tutti_type type, const tutti_place *place);
tutti_status tutti_all_to_all(tutti_comm comm, void *dst, const void *src, size_t count, tutti_type type, const tutti_place *place);
tutti_status tutti_gather(tutti_comm comm, void *dst, const void *src, size_t count, tutti_type type, int root, const tutti_place *place);
tutti_status tutti_scatter(tutti_comm comm, void *dst, const void *src, size_t count, tutti_type type, int root, const tutti_place *place);
tutti_status tutti_broadcast(tutti_comm comm, void *buf, size_t count, tutti_type type, int root, const tutti_place *place);
tutti_status tutti_barrier(tutti_comm comm);

typedef enum {
	TUTTI_ALL_REDUCE = 1, TUTTI_REDUCE, TUTTI_REDUCE_SCATTER, TUTTI_ALL_GATHER, TUTTI_ALL_TO_ALL,
	TUTTI_GATHER, TUTTI_SCATTER, TUTTI_BROADCAST, TUTTI_BARRIER
} tutti_operation;

/* Any of the above, with what they cannot say. Leave what does not apply zero. A broadcast copies the root's src to
 * every dst. */
typedef struct {
	tutti_operation operation;
	tutti_type type;
	tutti_op op;
	int root;
	void *dst;
	const void *src;
	size_t count;

	/* For uneven blocks: the elements of each rank's block, in the buffer that has one for each rank. All
	 * ranks give a list, also where only the root's matters. */
	const size_t *dst_counts, *src_counts;

	/* One element of the call's type, by which this rank's src is multiplied before it is reduced. */
	const void *factor;
	int factor_on_gpu;

	tutti_place place;
} tutti_call;

/* With pending NULL, makes the call. Otherwise only starts it; its buffers must then be left alone until it has
 * finished. Either way, the collectives of a communicator run in the order in which they were made. */
tutti_status tutti_collective(tutti_comm comm, const tutti_call *call, tutti_pending *pending);

/* ---- Messages ----
 *
 * Those between two ranks with one tag, which is not negative, arrive in order. A send may wait for its receive. */

tutti_status tutti_send(tutti_comm comm, const void *buf, size_t count, tutti_type type, int to, int tag, const tutti_place *place);
tutti_status tutti_recv(tutti_comm comm, void *buf, size_t count, tutti_type type, int from, int tag, const tutti_place *place);

typedef struct {
	void *buf;
	size_t count;
	tutti_type type;
	int peer, tag;
	int is_send;
} tutti_message;

/* Does, or starts, all of the messages at once, so they cannot deadlock. */
tutti_status tutti_exchange(tutti_comm comm, const tutti_message *messages, size_t count, const tutti_place *place, tutti_pending *pending);

/* Waits until some rank has sent a host message with this tag that no receive has asked for. Once it has had to wait, the
 * exit of any rank fails the communicator. */
tutti_status tutti_probe(tutti_comm comm, int tag, int *rank);

/* ---- Waiting ---- */

/* Returns the outcome of a call that was started, or TUTTI_PENDING after so many seconds; negative is no limit.
 * The call goes on if the wait is interrupted. */
tutti_status tutti_wait(tutti_pending pending, double seconds);

/* Frees the handle. Its call goes on. */
tutti_status tutti_release(tutti_pending pending);

/* While this thread waits in any call, interrupted is called on it ten times a second. If that returns other than
 * 0, the call is given up, which fails the communicator if peers have begun it. NULL removes the function.
 * It, and a signal handler that runs during a call, must return, and not jump out. */
void tutti_set_interrupt(int (*interrupted)(void));

/* ---- Memory ---- */

/* Zeroed memory. On the host, the other ranks there can map it, so calls on it copy less. */
tutti_status tutti_alloc(size_t bytes, const tutti_place *place, void **memory);
/* Refuses host memory that a call is using, or has been started on. */
tutti_status tutti_free(void *memory);

#ifdef __cplusplus
}
#endif

#endif
