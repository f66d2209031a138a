/* What the PyTorch backend needs beyond tutti.h. This is no part of libtutti's interface. */
#ifndef TUTTI_BACKEND_H
#define TUTTI_BACKEND_H

#include "tutti.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A call on the host may give the address of each rank's block, in the place of a buffer that has one for each. */
typedef struct {
	tutti_call call;
	void *const *dst_blocks, *const *src_blocks;
} listed_call;

/* Makes or starts calls, one after another. If one is refused, none is made. They have so many seconds each; 0 is the
 * communicator's limit. If calls that were to be started have succeeded already, *pending is 0. */
tutti_status tutti_private_collectives(tutti_comm comm, const listed_call *calls, size_t count, double seconds, tutti_pending *pending);

/* Starts a receive on the host from whichever rank sends first. Its peer is set when it has finished. */
tutti_status tutti_private_recv_any(tutti_comm comm, tutti_message *message, tutti_pending *pending);

/* Like tutti_wait with no limit, except that messages now have the limit of their communicator. */
tutti_status tutti_private_await(tutti_pending pending);

/* Says that this thread keeps its errors for later. They then release no stream that a failure holds. */
void tutti_private_background(void);

#ifdef __cplusplus
}
#endif

#endif
