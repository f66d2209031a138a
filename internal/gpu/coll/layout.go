package coll

import (
	"math/bits"

	"github.com/tutti/tutti/internal/gpu/driver"
)

// A RankSet is a set of local ranks.
type RankSet uint32

func (c RankSet) Has(localRank int) bool { return c>>localRank&1 != 0 }
func (c RankSet) Size() int              { return bits.OnesCount32(uint32(c)) }
func (c RankSet) First() int             { return bits.TrailingZeros32(uint32(c)) }

// Place returns how many of the set come before a local rank.
func (c RankSet) Place(localRank int) int { return (c & (1<<localRank - 1)).Size() }

// MaxLocalRanks is the most ranks of a team. A set of them fits half a word, and a move among them one launch.
const MaxLocalRanks = 32

// A LocalRank is a rank of a team.
type LocalRank struct {
	Rank int
	GPU  int // the index of the first local rank on the same GPU
}

// A Layout is a team as one local rank sees it, with the buffers of the current pass.
type Layout struct {
	LocalRanks []LocalRank // by rank; the first is the leader
	Me         int         // index into local ranks
	Dst, Src   [MaxLocalRanks]Operand
	space      [2][MaxLocalRanks]driver.Ptr // for addWindow
}

// FirstOnGPUs returns the first local rank of each GPU.
func (t *Layout) FirstOnGPUs() (first RankSet) {
	for _, m := range t.LocalRanks {
		first |= 1 << m.GPU
	}
	return first
}
