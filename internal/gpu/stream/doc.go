// Package stream queues a call's work on a GPU's stream, holds the stream after a failure, and watches it. It knows no
// collective.
//
// Streams talk to each other, and to the host, through flags in pinned host memory, which they write and wait for
// without a kernel. The calling goroutine queues all of a call's GPU work. Goroutines that a stream waits for touch
// only host memory, since the driver may hold its locks while it waits for that stream.
package stream
