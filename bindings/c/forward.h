/* How a public function reaches its implementation in the Go core. */
#ifndef TUTTI_FORWARD_H
#define TUTTI_FORWARD_H

#include <signal.h>

#include "caller.h"

#pragma GCC visibility push(hidden)

/* enter returns the calling thread, with the core's function of that name in *function; then leave must follow.
 * It returns NULL if the core cannot be used. */
caller *enter(const char *name, void *_Atomic *function, sigset_t *saved);
void leave(const sigset_t *saved);

extern _Atomic tutti_pending slots[SLOTS];

#pragma GCC visibility pop

#define SPREAD(...) __VA_ARGS__

/* Defines tutti_NAME, which calls core_NAME with the calling thread before its own arguments, unless it has
 * nothing to do. */
#define FORWARD_UNLESS(nothing, name, parameters, arguments)                                            \
	tutti_status tutti_##name parameters {                                                          \
		static void *_Atomic function;                                                          \
		if (nothing) return TUTTI_OK;                                                           \
		sigset_t saved;                                                                         \
		caller *self = enter("core_" #name, &function, &saved);                                 \
		if (!self) return TUTTI_FAILED;                                                         \
		tutti_status status = ((int (*)(caller *, SPREAD parameters))function)(self, SPREAD arguments); \
		leave(&saved);                                                                          \
		return status;                                                                          \
	}

#define FORWARD(name, parameters, arguments) FORWARD_UNLESS(0, name, parameters, arguments)

#endif
