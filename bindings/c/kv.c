/* The functions of tutti_kv.h. */
#include "forward.h"
#include "tutti_kv.h"

FORWARD(kv_make_optimizer, (const char *name, double rate, tutti_kv_optimizer *optimizer), (name, rate, optimizer))
FORWARD(kv_open, (tutti_comm comm, const tutti_kv_config *config, tutti_kv *kv), (comm, config, kv))
FORWARD(kv_close, (tutti_kv kv), (kv))
FORWARD(kv_init, (tutti_kv kv, const char *key, const void *value, size_t count, tutti_type type,
	const tutti_kv_optimizer *optimizer, const tutti_place *place), (kv, key, value, count, type, optimizer, place))
FORWARD(kv_init_table, (tutti_kv kv, const char *key, const tutti_kv_table *table), (kv, key, table))
FORWARD(kv_start, (tutti_kv kv, const tutti_kv_op *ops, size_t count, tutti_pending *pending), (kv, ops, count, pending))
FORWARD(kv_init_many, (tutti_kv kv, const tutti_kv_op *ops, size_t count), (kv, ops, count))
FORWARD(kv_set_rate, (tutti_kv kv, const char *key, double rate), (kv, key, rate))
FORWARD(kv_step, (tutti_kv kv, const char *key, uint64_t *step), (kv, key, step))
FORWARD(kv_checkpoint, (tutti_kv kv), (kv))
FORWARD(kv_stats, (tutti_kv kv, const char *key, tutti_kv_info *stats), (kv, key, stats))
FORWARD(kv_lost, (tutti_kv kv, tutti_kv_lost_steps *lost, size_t room, size_t *count), (kv, lost, room, count))
FORWARD(kv_publish, (tutti_kv kv, const char *name, const void *blob, size_t size), (kv, name, blob, size))
FORWARD(kv_wait_for, (tutti_kv kv, const char *name, void *blob, size_t room, size_t *size, double timeout),
	(kv, name, blob, room, size, timeout))

/* An empty buffer may be NULL in a call, but in an op that would leave it out. */
static void *given(const void *buffer, size_t count) {
	static max_align_t empty;
	return count ? (void *)buffer : &empty;
}

static tutti_status one(tutti_kv kv, tutti_kv_op op, size_t count, tutti_type type, const tutti_place *place) {
	op.count = count;
	op.type = type;
	if (place) op.place = *place;
	return tutti_kv_start(kv, &op, 1, NULL);
}

static tutti_status rows(tutti_kv kv, tutti_kv_op op, const uint64_t *ids, size_t id_count, size_t count, const tutti_place *place) {
	op.ids = ids;
	op.id_count = id_count;
	return one(kv, op, count, TUTTI_FLOAT32, place);
}

tutti_status tutti_kv_push(tutti_kv kv, const char *key, const void *grad, size_t count, tutti_type type, const tutti_place *place) {
	return one(kv, (tutti_kv_op){.key = key, .push = given(grad, count)}, count, type, place);
}

tutti_status tutti_kv_pull(tutti_kv kv, const char *key, void *dst, size_t count, tutti_type type, const tutti_place *place) {
	return one(kv, (tutti_kv_op){.key = key, .pull = given(dst, count)}, count, type, place);
}

tutti_status tutti_kv_push_pull(tutti_kv kv, const char *key, void *dst, const void *grad, size_t count, tutti_type type,
	const tutti_place *place) {
	if (!dst || !grad) grad = dst = NULL; /* so that it is refused, and not half done */
	return one(kv, (tutti_kv_op){.key = key, .push = given(grad, count), .pull = given(dst, count)}, count, type, place);
}

tutti_status tutti_kv_push_rows(tutti_kv kv, const char *key, const uint64_t *ids, size_t id_count, const float *grads, size_t count,
	const tutti_place *place) {
	return rows(kv, (tutti_kv_op){.key = key, .push = given(grads, count)}, ids, id_count, count, place);
}

tutti_status tutti_kv_pull_rows(tutti_kv kv, const char *key, const uint64_t *ids, size_t id_count, float *dst, size_t count,
	const tutti_place *place) {
	return rows(kv, (tutti_kv_op){.key = key, .pull = given(dst, count)}, ids, id_count, count, place);
}

tutti_status tutti_kv_peek_rows(tutti_kv kv, const char *key, const uint64_t *ids, size_t id_count, float *dst, size_t count,
	const tutti_place *place) {
	return rows(kv, (tutti_kv_op){.key = key, .pull = given(dst, count), .peek = 1}, ids, id_count, count, place);
}
