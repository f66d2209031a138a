package p2p

import (
	"slices"

	"github.com/tutti/tutti/internal/shared"
)

// A bouncePool has the buffers into which a network card reads operands, which are then reduced there. They are parts
// of one segment, so the card registers them once.
type bouncePool struct {
	memory  []byte
	free    [][]byte
	refused bool // the process could have no more shared memory
}

// A buffer takes the longest piece of a plan. An operand that finds none comes through the link.
const (
	bounceSize    = 512 << 10
	bounceBuffers = 16
)

// get returns nil if there is no buffer of that size.
func (p *bouncePool) get(size int) []byte {
	if p.memory == nil && !p.refused {
		var err error
		p.memory, err = shared.Alloc(bounceBuffers * bounceSize)
		p.refused, p.free = err != nil, slices.Collect(slices.Chunk(p.memory, bounceSize))
	}
	n := len(p.free) - 1
	if n < 0 || size > bounceSize {
		return nil
	}
	b := p.free[n]
	p.free = p.free[:n]
	return b[:size]
}

func (p *bouncePool) put(b []byte) { p.free = append(p.free, b) }

func (p *bouncePool) close() error { return shared.Free(p.memory) }
