package gpu

import (
	"math/bits"

	"github.com/tutti/tutti/internal/gpu/driver"
)

// A crew is a set of mates.
type crew uint32

func (c crew) has(mate int) bool { return c>>mate&1 != 0 }
func (c crew) size() int         { return bits.OnesCount32(uint32(c)) }
func (c crew) first() int        { return bits.TrailingZeros32(uint32(c)) }

// place returns how many of the crew come before a mate.
func (c crew) place(mate int) int { return (c & (1<<mate - 1)).size() }

// maxMates is the most ranks of a team. A set of them fits half a word, and a move among them one launch.
const maxMates = 32

// A mate is a rank of a team.
type mate struct {
	rank int
	gpu  int // the index of the first mate on the same GPU
}

// A layout is a team as one mate sees it, with the buffers of the current pass.
type layout struct {
	mates    []mate // by rank; the first is the leader
	me       int    // index into mates
	dst, src [maxMates]operand
	space    [2][maxMates]driver.Ptr // for addWindow
}

// firstOnGPUs returns the first mate of each GPU.
func (t *layout) firstOnGPUs() (first crew) {
	for _, m := range t.mates {
		first |= 1 << m.gpu
	}
	return first
}
