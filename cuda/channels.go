package cuda

import (
	"context"
	"errors"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/bridge"
	"github.com/tutti/tutti/internal/gpu/channels"
)

// Channels let kernels put data into the windows of all ranks of a communicator, and signal and wait for each other.
// Pass them to [Stream.Launch]. The kernel's side is tutti.cuh, in the folder that this prints:
//
//	go list -f {{.Dir}} github.com/tutti/tutti/cuda
type Channels struct{ inner *channels.Channels }

// Connect makes a GPU buffer this rank's window, after the work on its stream. It is collective. The windows may
// differ in size, and must live until Close. A put outside a window fails c.
func Connect(ctx context.Context, c *tutti.Comm, window tutti.Buffer) (*Channels, error) {
	s := streamOf(window)
	if s == nil || c == nil {
		return nil, inCall("Connect", errors.New("it needs a communicator, and a window on a GPU"))
	}
	ch, err := channels.Connect(ctx, s, bridge.Engine(c), bridge.View(window))
	if err != nil {
		return nil, inCall("Connect", err)
	}
	return &Channels{ch}, nil
}

// Close waits for this rank's kernels, and for all ranks to close; closing the communicator does it too. A peer's kernel
// that still waits for this rank fails the communicator.
//
// Afterwards no peer writes to the window, also after a failure. The exception is a peer's kernel that outlives a
// failure by three seconds: the error then names its rank, the window must not be used again, and [Free] leaves it be.
func (ch *Channels) Close() error { return inCall("Close", ch.inner.Close()) }

// A Queue carries triggers from any number of GPU threads to a Go function. Pass it to [Stream.Launch]. Its
// goroutine polls while such a kernel is queued, and sleeps otherwise.
type Queue struct{ inner *channels.Proxy }

// NewQueue makes a queue with room for slots triggers, a power of two. handle gets the two 63-bit words of each trigger,
// in order. It must not wait for the kernel, and an error from it fails the queue.
func (d *Device) NewQueue(slots int, handle func(a, b uint64) error) (*Queue, error) {
	if handle == nil {
		return nil, inCall("NewQueue", errors.New("handle is nil"))
	}
	p, err := channels.NewProxy(d.inner, slots, handle)
	if err != nil {
		return nil, inCall("NewQueue", err)
	}
	return &Queue{p}, nil
}

// Close waits for the kernels that use q, frees it, and returns its failure.
func (q *Queue) Close() error { return inCall("Close", q.inner.Close()) }
