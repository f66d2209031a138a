package coll

import (
	"fmt"

	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/gpu/mem"
	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/reduce"
)

// A Signature is the engine's, and which of the captured collectives the call is, from 1, or else zero.
type Signature struct {
	comm.Signature
	Capture uint64
}

func (s Signature) String() string { return s.Signature.String() + captured(s.Capture) }

func captured(number uint64) string {
	if number == 0 {
		return ""
	}
	return fmt.Sprintf(" as capture #%d", number)
}

// A Call is one call, as this rank sees it. A buffer that does not matter on this rank is empty.
type Call struct {
	plan.Request
	Dst, Src mem.Region
	Finish   *reduce.Spec // of a relayed all-reduce, if its results are narrower than its sources
}

// Transfers returns the messages of a pairwise call.
func (op *Call) Transfers(rank, ranks int) (list []Transfer) {
	for i, r := range [2]mem.Region{op.Dst, op.Src} {
		send, offset := i == 1, 0
		for peer := range ranks {
			if send && op.Sends(rank, peer) || !send && op.Sends(peer, rank) {
				count := op.Between(rank, peer, send)
				list = append(list, Transfer{r.Slice(offset, count*op.Type.Size()), Route{peer, blockTag(&op.Request), send}, Payload{Count: count, Type: op.Type}})
				offset += count * op.Type.Size()
			}
		}
	}
	return list
}
