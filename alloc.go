package tutti

import (
	"fmt"
	"math"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/shared"
)

// Alloc returns n zeroed elements that the ranks on this host can map, so that calls on them, or on any
// part of them, copy less. It is not collective. The memory works with every communicator, and lives
// until [Comm.Free], also past [Comm.Close].
//
// Each allocation takes a file descriptor and is committed at once, so slice a large one instead of making thousands.
// Asking for more than the host or the cgroup has free is an error.
//
// A frozen peer could still write to this memory after a call has failed, so [Comm.Shrink] and Close may move it to fresh
// pages at the same address. The program must not write to it while they run.
func Alloc[T Element](c *Comm, n int) ([]T, error) {
	size := elem.Type(TypeOf[T]()).Size()
	switch {
	case c == nil:
		return nil, inCall("Alloc", errNilComm)
	case n < 0 || n > math.MaxInt/2/size:
		return nil, inCall("Alloc", fmt.Errorf("n is %d, which is not a possible length", n))
	case n == 0:
		return []T{}, nil
	}
	mem, err := shared.Alloc(n * size)
	if err != nil {
		return nil, inCall("Alloc", err)
	}
	return buffer.As[T](mem), nil
}

// Free releases the whole of a slice that [Alloc] returned. It refuses one that a call is using. Touching
// the slice afterwards crashes the program.
func (c *Comm) Free(b Buffer) error {
	v := b.view
	if !v.OnHost() {
		return inCall("Free", fmt.Errorf("the buffer is on %v, and did not come from Alloc", v.Device()))
	}
	if err := shared.Free(v.Bytes()); err != nil {
		return inCall("Free", err)
	}
	return nil
}
