// Package gpu runs tutti's calls on GPU memory, ordered on the caller's stream.
//
// Streams talk to each other, and to the host, through flags in pinned host memory, which they write and wait for
// without a kernel. The calling goroutine queues all of a call's GPU work. Goroutines that a stream waits for touch
// only host memory, since the driver may hold its locks while it waits for that stream.
//
//   - Ranks that can map each other's memory form a team, and a collective among them is a fused pass. If they have
//     a GPU each, their kernels meet in peer buffers; otherwise their hosts do, in a control block.
//   - A Send and its Recv on such ranks meet in the control block of their pair.
//   - On a GPU server, a team or a pair is a group whose passes the server matches and launches.
//   - All else is relayed: it passes through pinned memory, in pieces, to the host's own calls.
//   - Kernels make their own requests through a [Proxy], on which [Channels] stand.
package gpu
