/* The kernels and variables that nvcc's code registers. That happens before main, and so before any fork: the Go
 * core is left alone until one of them is used. */
#include "internal.h"

#include <search.h>

typedef struct member {
	symbol symbol;
	struct member *next;
} member;

typedef struct {
	symbol common; /* what its symbols share */
	member *members;
} module;

static pthread_rwlock_t lock = PTHREAD_RWLOCK_INITIALIZER;
static void *symbols; /* a tree, by host address */

static int by_host(const void *a, const void *b) {
	word x = (word)((const symbol *)a)->host, y = (word)((const symbol *)b)->host;
	return (x > y) - (x < y);
}

/* These functions have no way to fail. */
static void *must(void *memory) {
	if (memory) return memory;
	fputs("tutti: out of memory while registering the program's kernels\n", stderr);
	abort();
}

enum { WRAPPER_MAGIC = 0x466243b1 };
#define FAT_MAGIC 0xba55ed50u
typedef struct { uint32_t magic; uint16_t version, header_bytes; uint64_t body_bytes; } fat_binary;
typedef struct { int magic, version; const fat_binary *image; } wrapper;

module *__cudaRegisterFatBinary(const wrapper *w) {
	static _Atomic uint64_t count;
	module *m = must(calloc(1, sizeof *m));
	m->common.module = ++count;
	if (w->magic == WRAPPER_MAGIC && w->image->magic == FAT_MAGIC) {
		m->common.image = w->image;
		m->common.image_bytes = w->image->header_bytes + w->image->body_bytes;
	} else {
		m->common.refusal = "is in a format that tutti does not know";
	}
	return m;
}

static void add(module *m, const void *host, const char *name, int is_kernel) {
	member *e = must(malloc(sizeof *e));
	*e = (member){m->common, m->members};
	e->symbol.host = host, e->symbol.name = name, e->symbol.is_kernel = is_kernel;
	m->members = e;
}

/* The arguments that follow these are of no use. */
void __cudaRegisterFunction(module *m, const void *host, const char *device, const char *name) { (void)device, add(m, host, name, 1); }
void __cudaRegisterVar(module *m, const void *host, const char *device, const char *name) { (void)device, add(m, host, name, 0); }
void __cudaRegisterManagedVar(module *m) { m->common.refusal = "has __managed__ variables, which a remote GPU does not support"; }
void __cudaRegisterHostVar(module *m) { m->common.refusal = "uses host variables, which a remote GPU cannot reach"; }
void __cudaRegisterUnifiedTable(module *m) { m->common.refusal = "has unified functions, which a remote GPU does not support"; }

/* Of a template's kernel that several modules hold, the first serves. */
void __cudaRegisterFatBinaryEnd(module *m) {
	pthread_rwlock_wrlock(&lock);
	for (member *e = m->members; e; e = e->next) {
		e->symbol.refusal = m->common.refusal;
		must(tsearch(&e->symbol, &symbols, by_host));
	}
	pthread_rwlock_unlock(&lock);
}

/* The host calls this before it first touches a __managed__ variable. */
char __cudaInitModule(module *m) {
	if (m->common.refusal) FAIL(cudaErrorNotSupported, "a module of the program %s", m->common.refusal);
	return !m->common.refusal;
}

/* The members stay, because at exit another thread may be in the middle of a launch. */
void __cudaUnregisterFatBinary(module *m) {
	pthread_rwlock_wrlock(&lock);
	for (member *e = m->members; e; e = e->next) {
		symbol **found = tfind(&e->symbol, &symbols, by_host);
		if (found && *found == &e->symbol) tdelete(&e->symbol, &symbols, by_host);
	}
	pthread_rwlock_unlock(&lock);
}

cudaError_t find_symbol(const char *function, const void *host, int is_kernel, word *found) {
	pthread_rwlock_rdlock(&lock);
	symbol **node = tfind(&(symbol){.host = host}, &symbols, by_host), *s = node ? *node : NULL;
	pthread_rwlock_unlock(&lock);
	if (s && s->is_kernel == (uint64_t)is_kernel) {
		*found = (word)s;
		return s->refusal ? fail(function, cudaErrorNotSupported, "the module of %s %s", s->name, s->refusal) : cudaSuccess;
	}
	const cudaError_t no_kernel = CUDA_MAJOR < 13 || !host ? cudaErrorInvalidDeviceFunction : cudaErrorInvalidResourceHandle;
	if (is_kernel) return fail(function, no_kernel, "%p is no kernel of the program", host);
	return fail(function, cudaErrorInvalidSymbol, "%p is no __device__ or __constant__ variable of the program", host);
}
