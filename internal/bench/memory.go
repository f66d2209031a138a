package bench

import (
	"runtime/debug"
	"time"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/bridge"
	"github.com/tutti/tutti/internal/elem"
)

// A Memory holds one rank's buffers, and times the calls that use them.
type Memory interface {
	Alloc(count int, t tutti.Type) (tutti.Buffer, error)
	Free(b tutti.Buffer) error

	// Write sets all of b to the bytes that fill writes.
	Write(b tutti.Buffer, fill func([]byte)) error

	// Read shows inspect the bytes of b, as the calls made so far leave them.
	Read(b tutti.Buffer, inspect func([]byte)) error

	// Stop waits until the calls made since Start are complete, and returns how long they took.
	Start() error
	Stop() (time.Duration, error)

	Close() error
}

// An annotator is a Memory that has more to say about a row. All ranks call Annotate together.
type annotator interface {
	Annotate(row *Row) error
}

// memories lists the values of Config.Memory.
var memories = map[string]func(*tutti.Comm) (Memory, error){
	"go":    func(*tutti.Comm) (Memory, error) { return &goMemory{}, nil },
	"alloc": func(c *tutti.Comm) (Memory, error) { return &allocMemory{comm: c}, nil },
	"cuda":  func(c *tutti.Comm) (Memory, error) { return openGPU(c) },
}

// OpenMemory returns the kind of memory with this name, which must be one of Config.Memory's values.
func OpenMemory(c *tutti.Comm, name string) (Memory, error) { return memories[name](c) }

// epoch lets a stopwatch read only the monotonic clock, which costs half as much as time.Now.
var epoch = time.Now()

// hostMemory is what the kinds of memory that a processor can address have in common.
type hostMemory struct{ started time.Duration }

func (*hostMemory) Write(b tutti.Buffer, fill func([]byte)) error {
	fill(bridge.View(b).Bytes())
	return nil
}

func (*hostMemory) Read(b tutti.Buffer, inspect func([]byte)) error {
	inspect(bridge.View(b).Bytes())
	return nil
}

func (m *hostMemory) Start() error {
	m.started = time.Since(epoch)
	return nil
}

func (m *hostMemory) Stop() (time.Duration, error) { return time.Since(epoch) - m.started, nil }

func (*hostMemory) Close() error { return nil }

// goMemory is ordinary slices.
type goMemory struct{ hostMemory }

func (*goMemory) Alloc(count int, t tutti.Type) (tutti.Buffer, error) {
	size := count * elem.Type(t).Size()
	b := make([]byte, size)
	if Size(size) >= MiB {
		debug.FreeOSMemory() // now, and not in the background of a timed call
	}
	return tutti.OfBytes(b, t), nil
}

func (*goMemory) Free(tutti.Buffer) error { return nil }

// allocMemory comes from tutti.Alloc.
type allocMemory struct {
	hostMemory
	comm *tutti.Comm
}

func (m *allocMemory) Alloc(count int, t tutti.Type) (tutti.Buffer, error) {
	b, err := tutti.Alloc[uint8](m.comm, count*elem.Type(t).Size())
	return tutti.OfBytes(b, t), err
}

func (m *allocMemory) Free(b tutti.Buffer) error { return m.comm.Free(b) }
