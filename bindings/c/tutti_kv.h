/* tutti's parameter server: a store of tensors and embedding tables. docs/parameter-server.md describes it.
 *
 * A call that returns TUTTI_REFUSED has left the store usable. Keys and names are UTF-8. */
#ifndef TUTTI_KV_H
#define TUTTI_KV_H

#include "tutti.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef uint64_t tutti_kv;

/* All zeros is no optimizer. */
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
	int staleness, geo_steps;
	tutti_kv_compression compression;
	double threshold;
	tutti_kv_optimizer optimizer; /* of the keys that name none */
	const char *checkpoints;      /* a folder */
	int checkpoint_every;
	const char *servers, *token;  /* in place of TUTTI_SERVERS and TUTTI_TOKEN */
} tutti_kv_config;

/* Collective. config may be NULL. The store's calls have the time limit that comm has now. */
tutti_status tutti_kv_open(tutti_comm comm, const tutti_kv_config *config, tutti_kv *kv);

/* Waits for what has been started, and frees kv. */
tutti_status tutti_kv_close(tutti_kv kv);

/* All workers make each key. Rank 0's value wins, unless a checkpoint has one. optimizer and place may be NULL. */
tutti_status tutti_kv_init(tutti_kv kv, const char *key, const void *value, size_t count, tutti_type type,
	const tutti_kv_optimizer *optimizer, const tutti_place *place);

typedef struct {
	int width, admit, evict;
	uint64_t seed;
	double uniform, normal;
	size_t limit;
	tutti_kv_optimizer optimizer;
} tutti_kv_table;

tutti_status tutti_kv_init_table(tutti_kv kv, const char *key, const tutti_kv_table *table);

/* A dense key, in the host's memory. */
tutti_status tutti_kv_push(tutti_kv kv, const char *key, const void *grad, size_t count, tutti_type type);
tutti_status tutti_kv_pull(tutti_kv kv, const char *key, void *dst, size_t count, tutti_type type);

/* A peek is a pull that makes no rows. */
enum { TUTTI_KV_PUSH = 1, TUTTI_KV_PULL = 2, TUTTI_KV_PEEK = 4 };

/* A push, a pull, or the one and then the other, of a dense key or of a table's rows. */
typedef struct {
	const char *key;
	int verbs, priority;
	const uint64_t *ids; /* in the host's memory */
	size_t id_count;
	const void *grad;
	void *dst;
	size_t count; /* the elements of each of those two */
	tutti_type type;
	tutti_place place;
} tutti_kv_op;

/* Does a batch of ops. With pending, it returns at once, and their buffers and ids must stay until tutti_wait. */
tutti_status tutti_kv_run(tutti_kv kv, const tutti_kv_op *ops, size_t count, tutti_pending *pending);

/* For this worker's later pushes of a key or, with NULL, of all. */
tutti_status tutti_kv_set_rate(tutti_kv kv, const char *key, double rate);

/* This worker's pushes of a key, added to the step of the checkpoint that was restored. */
tutti_status tutti_kv_step(tutti_kv kv, const char *key, uint64_t *step);

/* In a synchronous store all workers call this, and otherwise any one. */
tutti_status tutti_kv_checkpoint(tutti_kv kv);

/* What a key takes or, with NULL, what all do; and how many of this worker's pushes were too stale. */
typedef struct { uint64_t rows, bytes, dropped; } tutti_kv_usage;
tutti_status tutti_kv_stats(tutti_kv kv, const char *key, tutti_kv_usage *usage);

/* Steps that died with a server. This fills in as many as there is room for, and says how many there are. */
typedef struct { uint64_t first, last; int server; char key[1025]; } tutti_kv_loss;
tutti_status tutti_kv_losses(tutti_kv kv, tutti_kv_loss *losses, size_t room, size_t *count);

enum { TUTTI_KV_MAX_BLOB = 32768 };
tutti_status tutti_kv_publish(tutti_kv kv, const char *name, const void *blob, size_t size);

/* Waits for up to timeout seconds, or with 0 for the store's limit. A blob larger than room is refused, with its size. */
tutti_status tutti_kv_await(tutti_kv kv, const char *name, void *blob, size_t room, size_t *size, double timeout);

#ifdef __cplusplus
}
#endif

#endif
