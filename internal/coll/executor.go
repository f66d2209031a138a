package coll

import (
	"github.com/tutti/tutti/internal/p2p"
	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/reduce"
)

// An executor runs a plan, by the rules in that package's comment.
type executor struct {
	runner  *Runner
	plan    *cachedPlan
	spaces  [3][]byte // by plan.Space
	lists   [3]*List  // in the place of those
	next    int       // the first step that has not started
	running []running // in the order of the plan
	sources []reduce.Source
}

// running is a step that has started and is not complete.
type running struct {
	index    int
	done     int           // elements copied or reduced
	transfer *p2p.Transfer // of a Send or a Recv, or the first of a Fold's received operands
}

// maxPromptCopy is the longest Copy that is done as it starts. A longer one lets the links have their turn first.
const maxPromptCopy = 4 << 10

func (x *executor) start(p *cachedPlan, dst, src []byte) {
	x.plan, x.next, x.spaces[plan.Src], x.spaces[plan.Dst] = p, 0, src, dst
	if len(x.spaces[plan.Scratch]) < p.Scratch {
		x.spaces[plan.Scratch] = make([]byte, p.Scratch)
	}
}

func (x *executor) size(wide bool) int { return x.plan.sizes[bit(wide)] }

// at returns elements from up to to of a place.
func (x *executor) at(p *plan.Place, from, to int) []byte {
	if from == to {
		return nil
	}
	size := x.size(p.Wide)
	if l := x.lists[p.Space]; l != nil {
		return l.from(p.Offset + from*size)[:(to-from)*size]
	}
	return x.spaces[p.Space][p.Offset+from*size : p.Offset+to*size]
}

func (x *executor) advance() (moved, done bool) {
	steps, kept := x.plan.Steps, 0
	for i := range x.running {
		r := &x.running[i]
		stepMoved, stepDone := x.poll(r, &steps[r.index])
		if moved = moved || stepMoved || stepDone; !stepDone {
			x.running[kept] = *r
			kept++
		}
	}
	x.running = x.running[:kept]

	for budget := p2p.Turn; x.next < len(steps) && budget > 0; x.next++ {
		s := &steps[x.next]
		if len(x.running) > 0 && s.After > x.running[0].index {
			break
		}
		moved = true
		if transfer, complete := x.begin(s); complete {
			budget -= s.Count * x.plan.sizes[0]
		} else {
			x.running = append(x.running, running{index: x.next, transfer: transfer})
		}
	}
	return moved, x.next == len(steps) && len(x.running) == 0
}

func (x *executor) begin(s *plan.Step) (t *p2p.Transfer, complete bool) {
	r := x.runner
	switch s.Kind {
	case plan.Send:
		var use p2p.Use
		if x.plan.request.Op != 0 {
			use = p2p.Operand
		}
		t = r.channel(s.Peer).Send(x.envelope(s.Peer, true), x.at(&s.Src, 0, s.Count), use, r.request)
		return t, t == nil
	case plan.Recv:
		ch, env, dst, use := r.channel(s.Peer), x.envelope(s.Peer, false), x.at(&s.Dst, 0, s.Count), p2p.Use(0)
		if ch.RecvInline(env, dst, x.waits()) {
			return nil, true
		} else if x.streams(s) {
			use = p2p.Large
		}
		return ch.Recv(env, dst, len(dst), use, r.request), false
	case plan.Copy:
		if complete = s.Count*x.size(s.Dst.Wide) <= maxPromptCopy; complete {
			copy(x.at(&s.Dst, 0, s.Count), x.at(&s.Src, 0, s.Count))
		}
		return nil, complete
	}
	if x.foldInline(s) {
		return nil, true
	}
	var last *p2p.Transfer
	for i := range s.Operands {
		o := &s.Operands[i]
		if o.Peer == plan.Local {
			continue
		}
		next := r.channel(o.Peer).Recv(x.envelope(o.Peer, false), nil, s.Count*x.size(o.Wide), p2p.Operand, r.request)
		if last == nil {
			t = next
		} else {
			last.Next = next
		}
		last = next
	}
	return t, false
}

// waits reports whether the step that is beginning may spin for its messages: no peer is waiting for the next one.
func (x *executor) waits() bool {
	steps := x.plan.Steps[x.next+1:]
	return len(x.running) == 0 && (len(steps) == 0 || steps[0].Kind != plan.Send || steps[0].After > x.next)
}

// foldInline does a short Fold whose operands have all come, and reports whether it has.
func (x *executor) foldInline(s *plan.Step) bool {
	if s.Count*x.plan.sizes[0] > p2p.MaxInline {
		return false
	}
	r, sources := x.runner, x.sourcesOf(s)
	for i := range sources {
		o, ok := &s.Operands[i], true
		if o.Peer == plan.Local {
			sources[i].Data = x.at(&o.Place, 0, s.Count)
		} else if sources[i].Data, ok = r.channel(o.Peer).Peek(x.envelope(o.Peer, false), s.Count*x.size(o.Wide), x.waits()); !ok {
			return false
		}
	}
	x.reduce(s, sources, 0, s.Count)
	for i := range sources {
		if o := &s.Operands[i]; o.Peer != plan.Local {
			r.channels[o.Peer].Take(len(sources[i].Data))
		}
		sources[i].Data = nil // it may be the garbage collector's
	}
	return true
}

func (x *executor) sourcesOf(s *plan.Step) []reduce.Source {
	if len(x.sources) < len(s.Operands) {
		x.sources = make([]reduce.Source, len(s.Operands))
	}
	sources := x.sources[:len(s.Operands)]
	for i := range sources {
		sources[i].Wide = s.Operands[i].Wide
	}
	return sources
}

// reduce folds n elements of a step, from one on.
func (x *executor) reduce(s *plan.Step, sources []reduce.Source, from, n int) {
	call := &x.plan.request
	spec := reduce.Spec{Type: call.Type, Op: call.Op, Wide: s.Dst.Wide, Stream: x.streams(s)}
	if s.Final {
		spec.Divide = divisor(call.Op, x.runner.size)
	}
	reduce.Fold(spec, [][]byte{x.at(&s.Dst, from, from+n)}, sources, n)
}

// envelope returns that of a message to or from a peer. Where only these two know the length of their block, it goes
// into the signature.
func (x *executor) envelope(peer int, sending bool) *p2p.Envelope {
	r := x.runner
	if call := &x.plan.request; x.plan.pairwise {
		r.Envelope.Signature = r.Sign(call.Between(r.Rank, peer, sending), call.Type)
	}
	return &r.Envelope
}

// streams reports whether a step should store past the cache.
func (x *executor) streams(s *plan.Step) bool {
	return x.runner.large && !s.Reread && s.Dst.Space == plan.Dst && !(x.plan.request.InPlace && x.plan.request.Op != 0)
}

func (x *executor) poll(r *running, s *plan.Step) (moved, done bool) {
	switch s.Kind {
	case plan.Copy:
		to := min(s.Count, r.done+p2p.Turn/x.size(s.Dst.Wide))
		reduce.Copy(x.at(&s.Dst, r.done, to), x.at(&s.Src, r.done, to), x.streams(s))
		r.done = to
		return true, to == s.Count
	case plan.Fold:
		for from := r.done; r.done < s.Count && (r.done-from)*x.plan.sizes[0] < p2p.Turn && x.fold(r, s); {
			moved = true
		}
		if r.done < s.Count {
			return moved, false
		}
	}
	for t := r.transfer; t != nil; t = t.Next {
		if !t.Done() {
			return moved, false
		}
	}
	for t := r.transfer; t != nil; t = t.Next {
		t.Release()
	}
	return moved, true
}

// fold reduces as many elements as all operands have ready, and reports whether there were any.
func (x *executor) fold(r *running, s *plan.Step) bool {
	n := s.Count - r.done
	if n*x.plan.sizes[0] > p2p.Turn {
		n = p2p.Turn / x.plan.sizes[0]
	}
	sources, t := x.sourcesOf(s), r.transfer
	for i := range sources {
		o := &s.Operands[i]
		if o.Peer == plan.Local {
			continue
		}
		size := x.size(o.Wide)
		data := t.Available(size)
		if len(data) < size {
			return false
		} else if len(data) < n*size {
			n = len(data) / size
		}
		sources[i].Data, t = data, t.Next
	}
	for i := range sources {
		if o := &s.Operands[i]; o.Peer == plan.Local {
			sources[i].Data = x.at(&o.Place, r.done, s.Count)
		}
	}
	x.reduce(s, sources, r.done, n)
	r.done, t = r.done+n, r.transfer
	for i := range sources {
		sources[i].Data = nil // it may be the garbage collector's
		if o := &s.Operands[i]; o.Peer != plan.Local {
			t.Consume(n * x.size(o.Wide))
			t = t.Next
		}
	}
	return true
}

func (x *executor) awaited(ranks []int) []int {
	for _, r := range x.running {
		for t := r.transfer; t != nil; t = t.Next {
			if t.Waiting() {
				ranks = append(ranks, t.Rank())
			}
		}
	}
	return ranks
}
