/* How libnccl and the stand-ins for CUDA reach the CUDA runtime in the Go core. This is no part of libtutti's interface. */
#ifndef TUTTI_RUNTIME_H
#define TUTTI_RUNTIME_H

#include <stdint.h>

#include "tutti.h"

/* The table in internal/cudart/calls.go has the names, and says what each one's words are. */
typedef struct {
	const char *name;
	size_t name_bytes;
	uintptr_t words[17];
} runtime_call;

#define RUNTIME_CALL(name, ...) (&(runtime_call){#name, sizeof #name - 1, {__VA_ARGS__}})

/* Sets *error to a cudaError_t, whose message tutti_error has. It fails only if the core cannot be used. */
tutti_status tutti_private_runtime(const runtime_call *call, int *error);

/* tutti_check for a watchdog thread: the streams that a failure holds stay held, until the communicator is aborted. */
tutti_status tutti_private_peek(tutti_comm comm);

/* Returns the thread's current device, or -1 if only the core can say why there is none. It does not enter the core, since
 * PyTorch asks several times for each kernel. */
int tutti_private_device(void);

/* A call of libnccl that a graph has captured. It gets a copy of the data that was captured with it. */
typedef int (*runtime_replay)(const void *data, size_t bytes, uintptr_t stream);

#endif
