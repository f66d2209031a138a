/* tutti's parameter server: a store of tensors and embedding tables. `go doc ./kvstore` has its rules, and
 * examples/c/store.c is a whole program.
 *
 * A call that returns TUTTI_REFUSED has changed nothing, and left the store usable. Keys and names are UTF-8. */
#ifndef TUTTI_KV_H
#define TUTTI_KV_H

#include "tutti.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef uint64_t tutti_kv;

/* All zeros is no optimizer. momentum is also beta1; smoothing is beta2, alpha or rho; clip limits each element of a gradient. */
typedef struct {
	char name[16];
	double rate, momentum, smoothing, epsilon, weight_decay, clip;
} tutti_kv_optimizer;

/* Fills in PyTorch's defaults for sgd, adagrad, row-adagrad, adadelta, rmsprop, adam, adamw or adamax. */
tutti_status tutti_kv_make_optimizer(const char *name, double rate, tutti_kv_optimizer *optimizer);

typedef enum { TUTTI_KV_SYNC, TUTTI_KV_ASYNC, TUTTI_KV_GEO } tutti_kv_mode;
typedef enum { TUTTI_KV_FLOAT16 = 1, TUTTI_KV_BFLOAT16, TUTTI_KV_TWO_BIT, TUTTI_KV_ONE_BIT } tutti_kv_compression;

/* Leave what does not apply zero. */
typedef struct {
	tutti_kv_mode mode;
	int staleness; /* async: a gradient is dropped after more pushes of others since the worker's pull */
	int geo_steps; /* geo: the steps that a worker takes on its own; 0 is 8 */
	tutti_kv_compression compression;
	double threshold;             /* of TUTTI_KV_TWO_BIT; 0 follows the gradient */
	tutti_kv_optimizer optimizer; /* of the keys that name none */
	const char *checkpoints;      /* a folder */
	int checkpoint_every;         /* steps */
	const char *servers, *token;  /* in place of TUTTI_SERVERS and TUTTI_TOKEN */
} tutti_kv_config;

/* Collective. config may be NULL. The store's calls have the time limit that comm has now. */
tutti_status tutti_kv_open(tutti_comm comm, const tutti_kv_config *config, tutti_kv *kv);

/* Waits for what has been started, and frees kv. */
tutti_status tutti_kv_close(tutti_kv kv);

/* All workers make each key. Rank 0's value wins, unless a checkpoint has one. optimizer and place may be NULL. */
tutti_status tutti_kv_init(tutti_kv kv, const char *key, const void *value, size_t count, tutti_type type,
	const tutti_kv_optimizer *optimizer, const tutti_place *place);

/* A table maps ids to rows of floats. Leave what does not apply zero. */
typedef struct {
	int width;              /* of a row */
	int admit;              /* an id gets a row once it has been pushed so many times, */
	int evict;              /* and loses it after so many pushes of the table without it */
	uint64_t seed;
	double uniform, normal; /* a new row is uniform within this bound, or normal with this deviation, or zero */
	size_t limit;           /* bytes on each server */
	tutti_kv_optimizer optimizer;
} tutti_kv_table;

tutti_status tutti_kv_init_table(tutti_kv kv, const char *key, const tutti_kv_table *table);

/* Hands in a gradient; copies the value to dst, once this worker's pushes have taken effect; or does both, with both
 * directions under way at once. dst may be grad. Here and below, place may be NULL for the host. */
tutti_status tutti_kv_push(tutti_kv kv, const char *key, const void *grad, size_t count, tutti_type type, const tutti_place *place);
tutti_status tutti_kv_pull(tutti_kv kv, const char *key, void *dst, size_t count, tutti_type type, const tutti_place *place);
tutti_status tutti_kv_push_pull(tutti_kv kv, const char *key, void *dst, const void *grad, size_t count, tutti_type type,
	const tutti_place *place);

/* The same for a table, with count floats: a row for each of ids. Those are in the host's memory, may repeat, and be in
 * any order. A pull makes the rows that the table lacks; a peek gives the same values, and makes none. */
tutti_status tutti_kv_push_rows(tutti_kv kv, const char *key, const uint64_t *ids, size_t id_count, const float *grads, size_t count,
	const tutti_place *place);
tutti_status tutti_kv_pull_rows(tutti_kv kv, const char *key, const uint64_t *ids, size_t id_count, float *dst, size_t count,
	const tutti_place *place);
tutti_status tutti_kv_peek_rows(tutti_kv kv, const char *key, const uint64_t *ids, size_t id_count, float *dst, size_t count,
	const tutti_place *place);

/* A push, a pull, or the one and then the other. */
typedef struct {
	const char *key;
	const uint64_t *ids; /* of a table's rows */
	size_t id_count;
	const void *push; /* NULL if it is not wanted; so a buffer of no elements needs an address too */
	void *pull;       /* likewise */
	size_t count;     /* the elements of each of those two */
	tutti_type type;
	int peek;     /* the pull makes no row */
	int priority; /* of the ops that wait for a server, those with more go first */
	tutti_place place;
} tutti_kv_op;

/* Begins a batch of ops on different keys; leave their buffers and ids alone until tutti_wait says that it is done,
 * and then call tutti_release. With pending NULL, it waits itself. If one op is refused, none is done. */
tutti_status tutti_kv_start(tutti_kv kv, const tutti_kv_op *ops, size_t count, tutti_pending *pending);

/* Is tutti_kv_init for many keys at once, with the store's optimizer. Each op has a key, and its value as push. If one is
 * refused, none is made. */
tutti_status tutti_kv_init_many(tutti_kv kv, const tutti_kv_op *ops, size_t count);

/* For this worker's later pushes of a key or, with NULL, of all. */
tutti_status tutti_kv_set_rate(tutti_kv kv, const char *key, double rate);

/* This worker's pushes of a key, added to the step of the checkpoint that was restored. */
tutti_status tutti_kv_step(tutti_kv kv, const char *key, uint64_t *step);

/* In a synchronous store all workers call this, and otherwise any one. */
tutti_status tutti_kv_checkpoint(tutti_kv kv);

/* Describes a key or, with NULL, all: the rows, the bytes, and this worker's pushes that were too stale. */
typedef struct { uint64_t rows, bytes, dropped; } tutti_kv_info;
tutti_status tutti_kv_stats(tutti_kv kv, const char *key, tutti_kv_info *stats);

/* Steps that died with a server. This fills in as many as there is room for, and says how many there are. */
typedef struct { uint64_t first, last; int server; char key[1025]; } tutti_kv_lost_steps;
tutti_status tutti_kv_lost(tutti_kv kv, tutti_kv_lost_steps *lost, size_t room, size_t *count);

/* Gives all workers a blob, under a name that no other worker publishes. It does not wait for them. */
enum { TUTTI_KV_MAX_BLOB = 32768 };
tutti_status tutti_kv_publish(tutti_kv kv, const char *name, const void *blob, size_t size);

/* Waits for up to timeout seconds, or with 0 for the store's limit. A blob larger than room is refused, with its size. */
tutti_status tutti_kv_wait_for(tutti_kv kv, const char *name, void *blob, size_t room, size_t *size, double timeout);

#ifdef __cplusplus
}
#endif

#endif
