/* Uses a store, as one of several ranks. The argument is a folder for checkpoints. */
#define LAST_ERROR tutti_error()
#include "check.h"

#include <tutti_kv.h>

int main(int argc, char **argv) {
	tutti_comm comm;
	tutti_info me;
	tutti_kv kv;
	CHECK(argc == 2);
	OK(tutti_join(&comm));
	OK(tutti_describe(comm, &me));
	tutti_kv_config config = {.mode = 9, .checkpoints = argv[1]};
	FAILS(tutti_kv_open(comm, &config, &kv), TUTTI_REFUSED, "no mode 9");
	FAILS(tutti_kv_make_optimizer("lion", 1, &config.optimizer), TUTTI_REFUSED, "choose from");
	config.mode = TUTTI_KV_SYNC;
	OK(tutti_kv_make_optimizer("sgd", 0.5, &config.optimizer));
	OK(tutti_kv_open(comm, &config, &kv));

	float w[2] = {10 + me.rank, 20}, grad[2] = {2, 4}, rows[2];
	uint64_t step, ids[2] = {UINT64_MAX, UINT64_MAX};
	OK(tutti_kv_init(kv, "w", w, 2, TUTTI_FLOAT32, NULL, NULL));
	OK(tutti_kv_set_rate(kv, "w", 0.5)); /* a checkpoint has the rate that is set below */
	OK(tutti_kv_init_table(kv, "t", &(tutti_kv_table){.width = 1}));
	tutti_kv_op many[2] = {{.key = "a", .push = w, .count = 2, .type = TUTTI_FLOAT32}, {.key = "a", .push = grad, .count = 2, .type = TUTTI_FLOAT32}};
	FAILS(tutti_kv_init_many(kv, many, 2), TUTTI_REFUSED, "needs one op");
	many[1].key = "b";
	OK(tutti_kv_init_many(kv, many, 2));
	OK(tutti_kv_pull(kv, "b", rows, 2, TUTTI_FLOAT32, NULL));
	CHECK(rows[1] == 4);
	FAILS(tutti_kv_push(kv, "v", grad, 2, TUTTI_FLOAT32, NULL), TUTTI_REFUSED, "\"v\"");
	FAILS(tutti_kv_push(kv, "w", grad, 1, TUTTI_FLOAT32, NULL), TUTTI_REFUSED, "float32 x 2");
	FAILS(tutti_kv_push(kv, "w", NULL, 2, TUTTI_FLOAT32, NULL), TUTTI_REFUSED, "NULL");
	FAILS(tutti_kv_push(kv, NULL, grad, 2, TUTTI_FLOAT32, NULL), TUTTI_REFUSED, "no such key");
	OK(tutti_kv_push(kv, "w", grad, 2, TUTTI_FLOAT32, NULL));
	OK(tutti_kv_pull(kv, "w", w, 2, TUTTI_FLOAT32, NULL));
	OK(tutti_kv_step(kv, "w", &step));
	CHECK(w[0] == 10 - step * me.size && w[1] == 20 - 2 * step * me.size);

	tutti_pending pending;
	tutti_kv_op op = {.key = "t", .ids = ids, .id_count = 2, .push = grad, .pull = rows, .count = 2, .type = TUTTI_FLOAT32};
	OK(tutti_kv_set_rate(kv, NULL, 1));
	OK(tutti_kv_start(kv, &op, 1, &pending));
	OK(tutti_wait(pending, -1));
	OK(tutti_release(pending));
	CHECK(rows[1] == -6.0f * step * me.size);

	tutti_kv_info stats;
	char blob[4];
	size_t size;
	OK(tutti_kv_stats(kv, "t", &stats));
	OK(tutti_kv_lost(kv, NULL, 0, &size));
	CHECK(stats.rows == 1 && size == 0);
	if (me.rank == 1) OK(tutti_kv_publish(kv, "id", "abc", 4));
	FAILS(tutti_kv_wait_for(kv, "id", blob, 3, &size, 0), TUTTI_REFUSED, "has 4 bytes");
	OK(tutti_kv_wait_for(kv, "id", blob, 4, &size, 0));
	CHECK(strcmp(blob, "abc") == 0);

	OK(tutti_kv_checkpoint(kv));
	OK(tutti_kv_close(kv));
	FAILS(tutti_kv_checkpoint(kv), TUTTI_REFUSED, "not open");
	OK(tutti_close(comm));
	if (me.rank == 0) printf("step %d\n", (int)step);
}
