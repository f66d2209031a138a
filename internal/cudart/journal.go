//go:build linux

package cudart

import (
	"sync/atomic"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/remotegpu/library"
)

// A journal is the ring in which a stand-in notes the calls that cannot fail yet; see [library.Function.Noted]. Entering
// Go costs more than they do, and a product comes with twenty of them. bindings/cudalibs/forward.c writes it.
type journal struct {
	written, read atomic.Uint64
	notes         [64]note
}

type note struct {
	name  uintptr
	words [5]uintptr // with a new descriptor's handle, and not its place
	value [16]byte   // an attribute's
}

// replay makes the calls that have been noted. What is wrong with one is reported when its descriptor is used.
func (t *Thread) replay(j *journal) {
	for i := j.read.Load(); i < j.written.Load(); i++ {
		n := &j.notes[i%uint64(len(j.notes))]
		f := findLibraryFunction(n.name)
		if f.Role == library.SetAttribute {
			n.words[2] = buffer.Address(n.value[:])
		}
		r := request{thread: t, words: n.words[:len(f.Params)], noted: true}
		if _, err := r.make(f); err != nil && state.descriptors[n.words[0]] != nil {
			state.descriptors[n.words[0]].failure = err
		}
		j.read.Store(i + 1)
	}
}
