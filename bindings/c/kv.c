/* The functions of tutti_kv.h. */
#include "forward.h"
#include "tutti_kv.h"

FORWARD(kv_make_optimizer, (const char *name, double rate, tutti_kv_optimizer *optimizer), (name, rate, optimizer))
FORWARD(kv_open, (tutti_comm comm, const tutti_kv_config *config, tutti_kv *kv), (comm, config, kv))
FORWARD(kv_close, (tutti_kv kv), (kv))
FORWARD(kv_init, (tutti_kv kv, const char *key, const void *value, size_t count, tutti_type type,
	const tutti_kv_optimizer *optimizer, const tutti_place *place), (kv, key, value, count, type, optimizer, place))
FORWARD(kv_init_table, (tutti_kv kv, const char *key, const tutti_kv_table *table), (kv, key, table))
FORWARD(kv_run, (tutti_kv kv, const tutti_kv_op *ops, size_t count, tutti_pending *pending), (kv, ops, count, pending))
FORWARD(kv_set_rate, (tutti_kv kv, const char *key, double rate), (kv, key, rate))
FORWARD(kv_step, (tutti_kv kv, const char *key, uint64_t *step), (kv, key, step))
FORWARD(kv_checkpoint, (tutti_kv kv), (kv))
FORWARD(kv_stats, (tutti_kv kv, const char *key, tutti_kv_usage *usage), (kv, key, usage))
FORWARD(kv_losses, (tutti_kv kv, tutti_kv_loss *losses, size_t room, size_t *count), (kv, losses, room, count))
FORWARD(kv_publish, (tutti_kv kv, const char *name, const void *blob, size_t size), (kv, name, blob, size))
FORWARD(kv_await, (tutti_kv kv, const char *name, void *blob, size_t room, size_t *size, double timeout),
	(kv, name, blob, room, size, timeout))

tutti_status tutti_kv_push(tutti_kv kv, const char *key, const void *grad, size_t count, tutti_type type) {
	return tutti_kv_run(kv, &(tutti_kv_op){.key = key, .verbs = TUTTI_KV_PUSH, .grad = grad, .count = count, .type = type}, 1, NULL);
}

tutti_status tutti_kv_pull(tutti_kv kv, const char *key, void *dst, size_t count, tutti_type type) {
	return tutti_kv_run(kv, &(tutti_kv_op){.key = key, .verbs = TUTTI_KV_PULL, .dst = dst, .count = count, .type = type}, 1, NULL);
}
