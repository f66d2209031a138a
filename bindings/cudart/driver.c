/* The driver's functions, which are those of tutti's libcuda. */
#include "internal.h"

#include <dlfcn.h>

static cudaError_t find_entry(const char *function, const char *name, void **entry, unsigned long long flags, int *status) {
	enum { PER_THREAD = 2, FOUND = 0, NOT_FOUND = 1 };
	if (!name || !entry) return fail(function, cudaErrorInvalidValue, "the name, or the place for the answer, is NULL");
	if (flags & PER_THREAD) return fail(function, cudaErrorNotSupported, "a remote GPU's driver has no per-thread default stream");
	void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
	if (!driver) return fail(function, cudaErrorInsufficientDriver, "%s", dlerror());
	char newer[256];
	snprintf(newer, sizeof newer, "%s_v2", name);
	if (!(*entry = dlsym(driver, newer))) *entry = dlsym(driver, name);
	dlerror(); /* which the program must not take for its own */
	if (status) *status = *entry ? FOUND : NOT_FOUND;
	return cudaSuccess;
}

/* Each function has had one form since CUDA 12.0. */
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **entry, unsigned version, unsigned long long flags, int *status) {
	if (version < 12000) return FAIL(cudaErrorNotSupported, "a remote GPU's driver has no functions of CUDA %u", version);
	return find_entry(__func__, name, entry, flags, status);
}

cudaError_t cudaGetDriverEntryPoint(const char *name, void **entry, unsigned long long flags, int *status) {
	return find_entry(__func__, name, entry, flags, status);
}
