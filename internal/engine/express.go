package engine

import (
	"context"

	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/reduce"
	"github.com/tutti/tutti/internal/shared"
	"github.com/tutti/tutti/internal/transport"
)

// The express path is a short cut for small calls: it does one step after another, straight on the links,
// without a request or any record of a message. Either path reads the other's frames, so each rank chooses by itself.
// At the first thing that is out of the ordinary, be it a full link, another frame than the expected one,
// or a peer that is late, it stops, with that step untouched, and the general path goes on from there.

const (
	// The longest bodies that are sent in one piece. Longer ones are cut, so that the receiver starts
	// before the sender is done; that gains nothing if the receiver is sending too.
	maxWhole     = transport.MaxPassed
	maxWholeBusy = 64 << 10

	maxQuickSteps = 64
	quickYields   = 32 // how often it yields for a peer, where ranks share cores
)

// A quickStep is a plan.Step in bytes, with its peers looked up.
type quickStep struct {
	kind     plan.Kind
	peer     *contact
	dst, src extent
	operands []quickOperand
	spec     reduce.Spec
	count    int
}

type extent struct {
	space    plan.Space
	from, to int
}

type quickOperand struct {
	peer *contact // nil if it is local
	extent
	wide bool
}

// compile returns a plan's steps for the express path and its longest message, or nil if it is not fit.
func (c *Comm) compile(p *cachedPlan) (steps []quickStep, longest int) {
	r := &p.request
	if len(p.Steps) > maxQuickSteps || r.Uneven {
		return nil, 0
	}
	place := func(at plan.Place, count int) extent {
		t := r.Type
		if at.Wide {
			t = t.Partial(r.Op)
		}
		if count == 0 {
			return extent{}
		}
		return extent{at.Space, at.Offset, at.Offset + count*t.Size()}
	}
	reach := func(rank int, message extent) *contact {
		longest = max(longest, message.to-message.from)
		return c.contact(rank)
	}
	for _, s := range p.Steps {
		q := quickStep{kind: s.Kind, dst: place(s.Dst, s.Count), src: place(s.Src, s.Count), count: s.Count}
		q.spec = reduce.Spec{Type: r.Type, Op: r.Op, Wide: s.Dst.Wide}
		switch {
		case s.Kind == plan.Send:
			q.peer = reach(s.Peer, q.src)
		case s.Kind == plan.Recv:
			q.peer = reach(s.Peer, q.dst)
		case s.Final:
			q.spec.Divide = divisor(r.Op, c.Size())
		}
		for _, o := range s.Operands {
			operand := quickOperand{extent: place(o.Place, s.Count), wide: o.Wide}
			if o.Peer != plan.Local {
				operand.peer = reach(o.Peer, operand.extent)
			}
			q.operands = append(q.operands, operand)
		}
		steps = append(steps, q)
	}
	if longest > maxWholeBusy || longest > maxWhole && !p.busy || c.Size() == 1 && r.Count > maxWhole {
		return nil, 0
	}
	return steps, longest
}

// express does as many steps of the current call as it can, and returns how many that was.
func (c *Comm) express(ctx context.Context, s *shape, args *Args) int {
	steps, dst, src := s.plan.quick, args.Dst.Prefix(s.dstSize), args.Src.Prefix(s.srcSize)
	if len(steps) == 0 || !c.group.express || s.plan.trayed ||
		c.bytes >= minFused && (s.plan.fusible || s.plan.longest >= minMapped) && shared.Find(src) != nil {
		return 0
	}
	c.algorithm = s.plan.Algorithm
	at := func(e *extent) []byte {
		switch e.space {
		case plan.Src:
			return src[e.from:e.to]
		case plan.Dst:
			return dst[e.from:e.to]
		}
		return c.scratch[e.from:e.to]
	}
	var h expected
	h.count, h.form, h.key = s.words[wordCount], s.words[wordForm], c.history.calls
	h.comm, h.tail = c.id, tail(frameEager, c.history.latest().digest, false)

	for i := range steps {
		switch q := &steps[i]; q.kind {
		case plan.Send:
			if q.peer.collective = true; !q.peer.give(&h, at(&q.src), false) {
				return i
			}
		case plan.Recv:
			if !q.peer.peer.fetch(ctx, &h, at(&q.dst)) {
				return i
			}
		case plan.Copy:
			copy(at(&q.dst), at(&q.src))
		case plan.Fold:
			sources := c.execution.sources[:0]
			for j := range q.operands {
				o, ok := &q.operands[j], true
				var data []byte
				if o.peer == nil {
					data = at(&o.extent)
				} else if data, ok = o.peer.peer.await(ctx, &h, o.to-o.from, o.to-o.from); !ok {
					return i
				}
				sources = append(sources, reduce.Source{Data: data, Wide: o.wide})
			}
			reduce.Fold(q.spec, [][]byte{at(&q.dst)}, sources, q.count)
			for j := range q.operands {
				if o := &q.operands[j]; o.peer != nil {
					o.peer.peer.take(o.to - o.from)
				}
				sources[j].Data = nil
			}
			c.execution.sources = sources
		}
	}
	return len(steps)
}

// expected is a header, but for its size and credit.
type expected struct{ count, form, comm, key, tail uint64 }

func (h *expected) header(size int) (full header) {
	*full.words() = [...]uint64{h.count, h.form, h.comm, h.key, uint64(size), h.tail}
	return full
}

// give sends an eager message if that can be done at once. It is alone if it is all of its call.
func (k *contact) give(h *expected, body []byte, alone bool) bool {
	p, price := k.peer, cost(len(body))
	if p.credit < price || k.bye || k.left || p.express == nil || p.queue.first != nil {
		return false
	}
	w := &p.posting
	w[wordCount], w[wordForm], w[wordComm], w[wordKey], w[wordSize] = h.count, h.form, h.comm, h.key, uint64(len(body))
	w[wordTail] = h.tail | uint64(p.owed)<<creditShift
	raceRelease()
	if alone && !p.express.Pass(w, body) || !alone && !p.express.Post(w, body) {
		return false
	}
	p.credit, p.owed = p.credit-price, 0
	return true
}

// say sends a frame that has no body, if that can be done at once.
func (p *peer) say(h *expected, size int, attachment []byte) bool {
	w := &p.posting
	w[wordCount], w[wordForm], w[wordComm], w[wordKey], w[wordSize] = h.count, h.form, h.comm, h.key, uint64(size)
	w[wordTail] = h.tail | uint64(p.owed)<<creditShift
	raceRelease()
	if p.queue.first != nil || !p.express.Post(w, attachment) {
		return false
	}
	p.owed = 0
	return true
}

// anyLength has await take whatever has come with the header.
const anyLength = -1

// await waits briefly for the link's next frame, and returns what follows its header if it is the expected
// one, with a size, and length bytes have come with it.
func (p *peer) await(ctx context.Context, h *expected, size, length int) ([]byte, bool) {
	if p.express == nil || p.left > 0 || p.attached || p.posted.first != nil || p.early.first != nil {
		return nil, false
	}
	e := p.engine
	spins, rounds := awaitSpins, awaitRounds
	if e.crowded() {
		spins, rounds = 0, quickYields
	}
	for {
		w, body := p.express.Await(spins)
		switch {
		case w == nil:
			if rounds--; rounds == 0 || len(e.requests) > 0 || e.mu.wanted() || ctx.Err() != nil {
				return nil, false
			}
			if spins == 0 {
				e.yield(quickYields - rounds)
			}
		case (w[wordCount]^h.count)|(w[wordForm]^h.form)|(w[wordComm]^h.comm)|(w[wordKey]^h.key)|
			(w[wordSize]^uint64(size))|(w[wordTail]&tailMask^h.tail) == 0 && (len(body) == length || length == anyLength):
			raceAcquire()
			p.brought = w[wordTail]
			return body, true
		case w[wordTail]&tailMask == tail(frameCredit, 0, false):
			p.credit, p.stagedOut = p.credit+creditOf(w[wordTail]), sizeClasses(w[wordSize])
			p.express.Skip()
		default:
			return nil, false
		}
	}
}

func creditOf(tail uint64) int { return int(uint16(tail >> creditShift)) }

// awaitSignal is await for a frame that has no body, and may have come with again.
func (p *peer) awaitSignal(ctx context.Context, h *expected, size int) (attached []byte, ok bool) {
	attached, ok = p.await(ctx, h, size, anyLength)
	return attached, ok && len(attached) == kindOf(p.brought).attachmentSize()
}

// take consumes the message that await returned.
func (p *peer) take(size int) {
	p.credit += creditOf(p.brought)
	p.express.Skip()
	p.owe(size)
}

// skip consumes the frame without a body that await returned.
func (p *peer) skip() {
	p.credit += creditOf(p.brought)
	p.express.Skip()
}

// fetch receives the expected message into dst, if it is the next to come.
func (p *peer) fetch(ctx context.Context, h *expected, dst []byte) bool {
	body, ok := p.await(ctx, h, len(dst), len(dst))
	if !ok {
		return false
	}
	if len(dst) == 8 {
		*(*[8]byte)(dst) = [8]byte(body)
	} else {
		copy(dst, body)
	}
	p.take(len(dst))
	return true
}
