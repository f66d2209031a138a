/* The binary interfaces of NVIDIA's driver and libraries, for a GPU that another host lends. Each library is one file
 * and forward.c; what the calls do is package cudart, in the Go core.
 *
 * Programs are compiled against NVIDIA's headers. Here, whatever is only passed on is a word. */
#ifndef TUTTI_CUDALIBS_INTERNAL_H
#define TUTTI_CUDALIBS_INTERNAL_H

#include <stdio.h>
#include <string.h>

#include "launch.h"
#include "reason.h"
#include "runtime.h"

typedef uintptr_t word;

/* The runtime and the driver have the same numbers for these. */
enum { SUCCESS = 0, INVALID_VALUE = 1, NOT_INITIALIZED = 3, INVALID_CONTEXT = 201, INVALID_HANDLE = 400, NOT_SUPPORTED = 801 };

/* A library's statuses for a bad argument, for what a remote GPU cannot do, and for any other failure. */
typedef struct { int invalid, unsupported, failed; } statuses;

#pragma GCC visibility push(hidden)

/* Why the thread's latest call has failed. */
extern _Thread_local char reason[REASON_BYTES];

/* Both print the reason for an error. forward returns the driver's number for it. */
__attribute__((format(printf, 3, 4))) int fail(const char *function, int error, const char *format, ...);
int forward(const char *function, const runtime_call *call);

/* Makes a call that package library describes. With no statuses, the function returns a number, or 0 if it fails. */
word call_library(const char *function, const statuses *own, const word *arguments);

/* The same for a call that need only be noted. The place for a new descriptor is the first argument, and an attribute
 * and its size are the third and fourth. */
typedef struct { word words[5]; } few_words;
enum noted { PLAIN, CREATES, SETS_ATTRIBUTE };
int note_call(const char *function, const statuses *own, enum noted kind, few_words arguments);

#pragma GCC visibility pop

#define FAIL(...) fail(__func__, __VA_ARGS__)
#define CALL(name, ...) forward(__func__, RUNTIME_CALL(name, __VA_ARGS__))
#define TRY(call)                          \
	do {                               \
		int error_ = (call);       \
		if (error_) return error_; \
	} while (0)
#define NOT_NULL(pointer) TRY((pointer) ? SUCCESS : FAIL(INVALID_VALUE, #pointer " is NULL"))

static inline word bits(double value) {
	word w;
	memcpy(&w, &value, sizeof w);
	return w;
}

static inline word float_bits(float value) {
	uint32_t w;
	memcpy(&w, &value, sizeof w);
	return w;
}

/* For a file that defines its statuses as own. The .def files, which are generated, use the first three. A function that
 * is refused exists because programs bind it, and looks at no argument. */
#define FUNCTION(name, parameters, ...) int name parameters { return (int)call_library(#name, &own, (word[]){__VA_ARGS__}); }
#define NOTED(kind, name, parameters, ...) int name parameters { return note_call(#name, &own, kind, (few_words){{__VA_ARGS__}}); }
#define VALUE(name) size_t name(void) { return call_library(#name, NULL, NULL); }
#define REFUSED(name) int name(void) { return FAIL(own.unsupported, "a remote GPU does not support %s", WHAT); }

#endif
