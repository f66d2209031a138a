/* A dense key and an embedding table in the parameter server.
 *
 *     cc store.c $(pkg-config --cflags --libs tutti)
 *     tutti run -n 2 --servers 1 -- ./a.out */
#include <stdio.h>
#include <tutti_kv.h>

static int fail(void) {
	fprintf(stderr, "%s\n", tutti_error());
	return 1;
}

int main(void) {
	tutti_comm comm;
	tutti_kv kv;
	tutti_kv_config config = {0};
	if (tutti_join(&comm) || tutti_kv_make_optimizer("sgd", 0.5, &config.optimizer) || tutti_kv_open(comm, &config, &kv)) return fail();

	float w[2] = {10, 20}, grad[2] = {1, 2};
	if (tutti_kv_init(kv, "w", w, 2, TUTTI_FLOAT32, NULL, NULL) || tutti_kv_push_pull(kv, "w", w, grad, 2, TUTTI_FLOAT32, NULL))
		return fail();

	uint64_t id = 7;
	float row[2];
	if (tutti_kv_init_table(kv, "words", &(tutti_kv_table){.width = 2}) || tutti_kv_push_rows(kv, "words", &id, 1, grad, 2, NULL) ||
		tutti_kv_pull_rows(kv, "words", &id, 1, row, 2, NULL))
		return fail();

	printf("%g %g\n", w[1], row[1]); // prints 18 -2
	return tutti_kv_close(kv) || tutti_close(comm) ? fail() : 0;
}
