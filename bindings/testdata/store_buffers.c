/* Pushes and pulls buffers from tutti_alloc, as one of several ranks. The argument is "host" or "gpu". */
#define LAST_ERROR tutti_error()
#include "check.h"

#include <dlfcn.h>
#include <tutti_kv.h>

enum { N = 200000 }; /* several blocks */

static tutti_place place;
static int (*cuMemcpy)(void *dst, const void *src, size_t bytes);

/* The test copies through the driver itself, on the default stream, which is also the store's. */
static void open_gpu(void) {
	void *cuda = dlopen("libcuda.so.1", RTLD_NOW), *context;
	CHECK(cuda);
	OK(((int (*)(unsigned))dlsym(cuda, "cuInit"))(0));
	OK(((int (*)(void **, int))dlsym(cuda, "cuDevicePrimaryCtxRetain"))(&context, 0));
	OK(((int (*)(void *))dlsym(cuda, "cuCtxSetCurrent"))(context));
	cuMemcpy = (int (*)(void *, const void *, size_t))dlsym(cuda, "cuMemcpy");
	place.on_gpu = 1;
}

static float host[N];

static void copy(float *dst, const float *src) {
	if (place.on_gpu) OK(cuMemcpy(dst, src, sizeof host));
	else memcpy(dst, src, sizeof host);
}

/* Element i of a buffer is a factor times this. */
static float pattern(int i) { return i % 251 + 1; }

static float *holding(float *buffer, float factor) {
	EACH(i, N) host[i] = factor * pattern(i);
	copy(buffer, host);
	return buffer;
}

static int holds(const float *buffer, int count, float factor) {
	copy(host, buffer);
	EACH(i, count) if (host[i] != factor * pattern(i)) return 0;
	return 1;
}

int main(int argc, char **argv) {
	tutti_comm comm;
	tutti_info me;
	tutti_kv kv;
	tutti_kv_optimizer sgd;
	float *a, *b;
	CHECK(argc == 2);
	if (strcmp(argv[1], "gpu") == 0) open_gpu();
	OK(tutti_join(&comm));
	OK(tutti_describe(comm, &me));
	OK(tutti_kv_open(comm, NULL, &kv));
	OK(tutti_kv_make_optimizer("sgd", 1, &sgd));
	OK(tutti_alloc(sizeof host, &place, (void **)&a));
	OK(tutti_alloc(sizeof host, &place, (void **)&b));
	float own = me.rank + 1, sum = me.size * (me.size + 1) / 2;

	OK(tutti_kv_init(kv, "sum", holding(a, own), N, TUTTI_FLOAT32, NULL, &place));
	OK(tutti_kv_pull(kv, "sum", b, N, TUTTI_FLOAT32, &place));
	CHECK(holds(b, N, 1));
	FAILS(tutti_kv_push_pull(kv, "sum", NULL, a, N, TUTTI_FLOAT32, &place), TUTTI_REFUSED, "NULL");
	OK(tutti_kv_push_pull(kv, "sum", a, a, N, TUTTI_FLOAT32, &place));
	CHECK(holds(a, N, sum));

	tutti_pending pending;
	OK(tutti_kv_init(kv, "w", a, N, TUTTI_FLOAT32, &sgd, &place));
	OK(tutti_kv_push(kv, "w", holding(b, own), N, TUTTI_FLOAT32, &place));
	OK(tutti_kv_start(kv, &(tutti_kv_op){.key = "w", .push = b, .pull = a, .count = N, .type = TUTTI_FLOAT32, .place = place}, 1, &pending));
	OK(tutti_wait(pending, -1));
	OK(tutti_release(pending));
	CHECK(holds(a, N, -sum));

	const uint64_t ids[] = {UINT64_MAX, 3, 4};
	tutti_kv_info stats;
	OK(tutti_kv_init_table(kv, "t", &(tutti_kv_table){.width = 4, .optimizer = sgd}));
	OK(tutti_kv_push_rows(kv, "t", ids, 2, b, 8, &place));
	OK(tutti_kv_push_rows(kv, "t", NULL, 0, NULL, 0, &place));
	OK(tutti_kv_peek_rows(kv, "t", ids, 3, holding(a, 0), 12, &place));
	OK(tutti_kv_stats(kv, "t", &stats));
	CHECK(holds(a, 8, -sum) && stats.rows == 2);
	OK(tutti_barrier(comm));
	OK(tutti_kv_pull_rows(kv, "t", ids, 3, holding(a, 0), 12, &place));
	OK(tutti_kv_stats(kv, "t", &stats));
	CHECK(holds(a, 8, -sum) && stats.rows == 3);

	OK(tutti_kv_close(kv));
	OK(tutti_free(a));
	OK(tutti_free(b));
	OK(tutti_close(comm));
}
