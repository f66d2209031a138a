/* NVRTC 13.0 does not find its own builtins in PyPI's folder, so PyTorch loads them for it. But it first loads NVIDIA's
 * cuBLAS by its path, which fails beside tutti's cuBLASLt, and then gives up. This does the rest. */
#include "internal.h"

#include <dlfcn.h>
#include <glob.h>
#include <stdatomic.h>

/* The folder is that of cuRAND, which PyTorch links and tutti leaves alone. */
static void load(void) {
	void *neighbour = dlopen("libcurand.so.10", RTLD_LAZY | RTLD_NOLOAD), *function = neighbour ? dlsym(neighbour, "curandGetVersion") : NULL;
	Dl_info info;
	const char *slash = function && dladdr(function, &info) ? strrchr(info.dli_fname, '/') : NULL;
	char *pattern;
	if (slash && asprintf(&pattern, "%.*s/libnvrtc{,-builtins}.so.%d*", (int)(slash - info.dli_fname), info.dli_fname, CUDA_MAJOR) > 0) {
		glob_t found;
		if (glob(pattern, GLOB_BRACE, NULL, &found) == 0)
			for (size_t i = 0; i < found.gl_pathc; i++) dlopen(found.gl_pathv[i], RTLD_LAZY | RTLD_LOCAL);
		globfree(&found);
		free(pattern);
	}
	if (neighbour) dlclose(neighbour);
	dlerror(); /* which the program must not take for its own */
}

/* Nobody waits for the first caller: a library's constructor, which holds the loader's lock, may be the second. */
void load_nvrtc(void) {
	static atomic_flag tried = ATOMIC_FLAG_INIT;
	if (!atomic_flag_test_and_set(&tried)) load();
}
