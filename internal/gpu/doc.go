// Package gpu runs tutti's calls on GPU memory, ordered on the caller's stream. It chooses each call's path, and has
// those on which ranks use each other's GPU memory. Package stream queues the work.
//
//   - Ranks that can map each other's memory form a team, and a collective among them is a fused pass. If they have
//     a GPU each, their kernels meet in peer buffers; otherwise their hosts do, in a control block.
//   - A Send and its Recv on such ranks meet in the control block of their pair.
//   - On a GPU server, a team or a pair is a group whose passes the server matches and launches.
//   - Package net relays all else.
package gpu
