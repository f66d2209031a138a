/* What libtutti's C half and its Go half, in core/, share. */
#ifndef TUTTI_CALLER_H
#define TUTTI_CALLER_H

#include "tutti.h"

/* The tutti_pending of every call that has succeeded as it started. */
#define SUCCEEDED ((tutti_pending)1 << 62)

/* A call that a wait has found to have succeeded moves to the slot pending % SLOTS, if that is 0. Its handle is then waited
 * for and released without entering Go, which takes two system calls. Slots are read and written atomically. */
enum { SLOTS = 64 };

/* A thread that makes calls. Each function of the core takes it first. */
typedef struct caller {
	int (*look_up)(struct caller *); /* lets signals in, and returns whether the call is to be given up */
	const void *mask;                /* the program's sigset_t, during a call */
	tutti_pending *slots;            /* the same for all threads */
	int64_t slice_began;             /* see yieldInTime */
	int device, capture_mode;        /* for the CUDA runtime */
	int background;                  /* its errors do not reach the program */
	int rank;                        /* to blame for the latest failure */
	char message[2048];
} caller;

#endif
