package gpu

import (
	"context"
	"fmt"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/mem"
	"github.com/tutti/tutti/internal/plan"
)

// A signature is the arguments of a collective on which all ranks must agree.
type signature struct {
	operation plan.Operation
	typ       elem.Type
	op        elem.Op
	uneven    bool
	root      int32
	count     uint64 // of an uneven call, a digest of the counts that all ranks know
	capture   uint64 // which of the captured collectives it is, from 1; otherwise zero
}

func signatureOf(r *plan.Request) signature {
	sig := signature{r.Operation, r.Type, r.Op, r.Uneven, int32(r.Root), 0, 0}
	if !r.Uneven {
		sig.count = uint64(r.Count)
	} else if r.Pairwise() {
		sig.typ = elem.Uint8 // a rank with no elements need not have a type
	} else {
		for _, n := range r.Counts {
			sig.count = (sig.count ^ uint64(n) + 1) * 0x9E3779B97F4A7C15
			sig.count ^= sig.count >> 29
		}
	}
	return sig
}

func (s signature) String() string {
	text := fmt.Sprintf("%v(%v x %d", s.operation, s.typ, s.count)
	if s.uneven && s.count == 0 {
		text = fmt.Sprintf("%vV(blocks", s.operation)
	} else if s.uneven {
		text = fmt.Sprintf("%vV(%v in parts whose lengths hash to %x", s.operation, s.typ, s.count)
	}
	if s.op != 0 {
		text += fmt.Sprintf(", %v", s.op)
	}
	if s.operation.Rooted() {
		text += fmt.Sprintf(", root %d", s.root)
	}
	return text + ", on a GPU)" + captured(s.capture)
}

func captured(number uint64) string {
	if number == 0 {
		return ""
	}
	return fmt.Sprintf(" as capture #%d", number)
}

// mismatch fails the communicator, and returns its error.
func (s *session) mismatch(rankA int, a fmt.Stringer, rankB int, b fmt.Stringer) error {
	s.comm.Mismatch(rankA, a.String(), rankB, b.String())
	return s.cause()
}

// agree checks that all ranks of net have made the same call, which its pieces alone would not show.
func (s *session) agree(ctx context.Context, net *comm.Comm, sig signature) error {
	s.agreeing.Add(1)
	defer s.agreeing.Add(-1)
	words := buffer.As[uint64](mem.Raw([]signature{sig}).Bytes())
	bounds := []uint64{words[0], words[1], words[2], ^words[0], ^words[1], ^words[2]} // their maxima give each word's highest and lowest
	view := buffer.Of(bounds, elem.Uint64)
	request := plan.Request{Operation: plan.AllReduce, Type: elem.Uint64, Op: elem.Max, Count: len(bounds), InPlace: true}
	if err := net.Collective(ctx, &comm.Call{Request: request, Dst: view, Src: view}); err != nil {
		return err
	}
	if bounds[0] == ^bounds[3] && bounds[1] == ^bounds[4] && bounds[2] == ^bounds[5] {
		return nil
	}
	type signed struct {
		signature signature
		rank      int
	}
	all, err := allGather(ctx, net, signed{sig, s.comm.Rank()})
	for _, other := range all {
		if err == nil && other.signature != all[0].signature {
			err = s.mismatch(all[0].rank, all[0].signature, other.rank, other.signature)
		}
	}
	return err
}
