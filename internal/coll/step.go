package coll

import (
	"github.com/tutti/tutti/internal/p2p"
	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/reduce"
)

// A step is a plan.Step with all worked out that does not change from call to call: bytes for elements, and channels
// for ranks.
type step struct {
	kind    plan.Kind
	use     p2p.Use // of a Send
	short   bool    // a Copy or a Fold that is best done as it starts
	streams bool    // in a large call, dst is stored past the cache
	urgent  bool    // the next step is a Send that need not wait for this one

	after, count int
	bytes        int // of count elements that are not wide
	dst, src     place
	channel      *p2p.Channel

	spec     reduce.Spec
	operands []operand
	sources  []reduce.Source // one for each
}

// A place is a range of bytes in one of the executor's spaces.
type place struct {
	space, from, to int
	element         int // its size
}

// An operand is a place or, if it has a channel, a message as long as that.
type operand struct {
	place
	channel *p2p.Channel
}

// maxPromptCopy is the longest Copy that is done as it starts. A longer one lets the links have their turn first.
const maxPromptCopy = 4 << 10

// lower turns the steps of a call's plan into the executor's, for which steps may have room.
func (r *Runner) lower(steps []step, call *plan.Request, planned []plan.Step) []step {
	narrow, wide := call.Type.Size(), call.Type.Partial(call.Op).Size()
	steps = append(steps[:0], make([]step, len(planned))...)
	for i := range planned {
		p, s := &planned[i], &steps[i]
		placeOf := func(at plan.Place) place {
			size := narrow
			if at.Wide {
				size = wide
			}
			if p.Count == 0 { // its offset may lie past the buffer
				return place{element: size}
			}
			return place{int(at.Space), at.Offset, at.Offset + p.Count*size, size}
		}
		s.kind, s.after, s.count, s.bytes = p.Kind, p.After, p.Count, p.Count*narrow
		s.streams = !p.Reread && p.Dst.Space == plan.Dst && !(call.InPlace && call.Op != 0)
		s.urgent = i+1 < len(planned) && planned[i+1].Kind == plan.Send && planned[i+1].After <= i
		switch p.Kind {
		case plan.Send:
			if s.src, s.channel = placeOf(p.Src), r.channel(p.Peer); call.Op != 0 {
				s.use = p2p.Operand
			}
		case plan.Recv:
			s.dst, s.channel = placeOf(p.Dst), r.channel(p.Peer)
		case plan.Copy:
			s.dst, s.src = placeOf(p.Dst), placeOf(p.Src)
			s.short = s.dst.to-s.dst.from <= maxPromptCopy
		case plan.Fold:
			s.dst, s.short = placeOf(p.Dst), s.bytes <= p2p.MaxInline
			if s.spec = (reduce.Spec{Type: call.Type, Op: call.Op, Wide: p.Dst.Wide}); p.Final {
				s.spec.Divide = divisor(call.Op, r.size)
			}
			s.operands, s.sources = make([]operand, len(p.Operands)), make([]reduce.Source, len(p.Operands))
			for j, o := range p.Operands {
				if s.operands[j].place, s.sources[j].Wide = placeOf(o.Place), o.Wide; o.Peer != plan.Local {
					s.operands[j].channel = r.channel(o.Peer)
				}
			}
		}
	}
	return steps
}
