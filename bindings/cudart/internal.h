/* The CUDA runtime's binary interface, for a GPU that another host lends. The library is built once for each major
 * version of CUDA, which CUDA_MAJOR names. It holds what depends on that version, and what runs before main; all else
 * is package cudart, in the Go core.
 *
 * Programs are compiled against NVIDIA's headers. Here, a pointer or a handle that is only passed on is a word. */
#ifndef TUTTI_CUDART_INTERNAL_H
#define TUTTI_CUDART_INTERNAL_H

#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "launch.h"
#include "runtime.h"

typedef int cudaError_t;
typedef uintptr_t word;
typedef struct { unsigned x, y, z; } dim3;

enum {
#define ERROR(number, name, text) name = number,
#include "errors.def"
#undef ERROR
};

#pragma GCC visibility push(hidden)

#define TRY(call)                            \
	do {                                 \
		cudaError_t error_ = (call); \
		if (error_) return error_;   \
	} while (0)

/* errors.c: both print the reason for an error, and make it the thread's last. */
__attribute__((format(printf, 3, 4))) cudaError_t fail(const char *function, cudaError_t error, const char *format, ...);
cudaError_t forward(const char *function, const runtime_call *call);

#define FAIL(...) fail(__func__, __VA_ARGS__)
#define CALL(name, ...) forward(__func__, RUNTIME_CALL(name, __VA_ARGS__))
#define NOT_NULL(pointer) TRY((pointer) ? cudaSuccess : FAIL(cudaErrorInvalidValue, #pointer " is NULL"))

/* device.c: fails unless both exist. */
cudaError_t check_devices(const char *function, int a, int b);

/* nvrtc.c: loads what PyTorch would have. */
void load_nvrtc(void);

/* register.c: a kernel or a variable of the program. Package cudart reads it as a symbol. */
typedef struct {
	const void *host; /* its stand-in on the host, by which the program names it */
	const char *name;
	uint64_t module; /* never used twice */
	const void *image;
	size_t image_bytes;
	const char *refusal; /* why its module cannot run, or NULL */
	uint64_t is_kernel;
} symbol;

cudaError_t find_symbol(const char *function, const void *host, int is_kernel, word *found);

#pragma GCC visibility pop

/* Programs that are compiled with --default-stream per-thread bind a variant of each function that uses a stream. In the
 * body, STREAM turns the stream 0 into the one that the caller means. */
enum { LEGACY_STREAM = 1, PER_THREAD_STREAM = 2 };
#define STREAM(stream) ((stream) ? (stream) : implied)
#define TWINS(name, suffix, parameters, ...)                                                     \
	cudaError_t name parameters { const word implied = LEGACY_STREAM; __VA_ARGS__ }          \
	cudaError_t name##suffix parameters { const word implied = PER_THREAD_STREAM; __VA_ARGS__ }
#define ON_STREAM(name, parameters, ...) TWINS(name, _ptsz, parameters, __VA_ARGS__)
#define ON_DEFAULT_STREAM(name, parameters, ...) TWINS(name, _ptds, parameters, __VA_ARGS__)

#endif
