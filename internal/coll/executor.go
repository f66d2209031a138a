package coll

import (
	"slices"

	"github.com/tutti/tutti/internal/p2p"
	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/reduce"
)

// An executor runs the steps of a plan, by the rules in that package's comment.
type executor struct {
	runner  *Runner
	steps   []step
	spaces  [][]byte  // by plan.Space, and then the blocks of any lists
	next    int       // the first step that has not started
	running []running // in the order of the plan
}

// running is a step that has started and is not complete.
type running struct {
	index    int
	done     int           // elements copied or reduced
	transfer *p2p.Transfer // of a Send or a Recv, or the first of a Fold's received operands
}

// bind sets the buffers of a call.
func (x *executor) bind(dst, src []byte) {
	own := (*[ownSpaces][]byte)(x.spaces)
	own[plan.Dst], own[plan.Src] = dst, src
}

func (x *executor) at(p *place) []byte { return x.spaces[p.space][p.from:p.to] }

// part returns the elements of a place from one on.
func (x *executor) part(p *place, from int) []byte { return x.at(p)[from*p.element:] }

func (x *executor) advance() (moved, done bool) {
	if len(x.running) > 0 {
		moved = x.pollAll()
	}
	r := x.runner
	for budget := p2p.Turn; x.next < len(x.steps) && budget > 0; x.next++ {
		s := &x.steps[x.next]
		if len(x.running) > 0 && s.after > x.running[0].index {
			break
		}
		var t *p2p.Transfer
		var complete bool
		switch moved = true; s.kind {
		case plan.Send:
			t = s.channel.Send(r.envelope(s.channel, true), x.at(&s.src), s.use, r.request)
			complete = t == nil
		case plan.Recv:
			if complete = s.channel.RecvInline(r.envelope(s.channel, false), x.at(&s.dst), x.waits(s)); !complete {
				t = x.receive(s)
			}
		case plan.Copy:
			if complete = s.short; complete {
				copy(x.at(&s.dst), x.at(&s.src))
			}
		case plan.Fold:
			if complete = s.short && x.foldInline(s); !complete {
				t = x.receiveOperands(s)
			}
		}
		if complete {
			budget -= s.bytes
		} else {
			x.running = append(x.running, running{index: x.next, transfer: t})
		}
	}
	return moved, x.next == len(x.steps) && len(x.running) == 0
}

// waits reports whether a step that is beginning may spin for its messages: no peer is waiting for another step.
func (x *executor) waits(s *step) bool { return !s.urgent && len(x.running) == 0 }

// streams reports whether a step should store past the cache.
func (x *executor) streams(s *step) bool { return s.streams && x.runner.large }

func (x *executor) receive(s *step) *p2p.Transfer {
	r, dst, use := x.runner, x.at(&s.dst), p2p.Use(0)
	if x.streams(s) {
		use = p2p.Large
	}
	return s.channel.Recv(r.envelope(s.channel, false), dst, len(dst), use, r.request)
}

// receiveOperands returns the first of a chain of transfers.
func (x *executor) receiveOperands(s *step) (first *p2p.Transfer) {
	r, next := x.runner, &first
	for i := range s.operands {
		if o := &s.operands[i]; o.channel != nil {
			*next = o.channel.Recv(r.envelope(o.channel, false), nil, o.to-o.from, p2p.Operand, r.request)
			next = &(*next).Next
		}
	}
	return first
}

// foldInline does a short Fold whose operands have all come, and reports whether it has.
func (x *executor) foldInline(s *step) bool {
	operands, sources := s.operands, s.sources[:len(s.operands)]
	for i := range operands {
		o, ok := &operands[i], true
		if o.channel == nil {
			sources[i].Data = x.at(&o.place)
		} else if sources[i].Data, ok = o.channel.Peek(x.runner.envelope(o.channel, false), o.to-o.from, x.waits(s)); !ok {
			s.forget()
			return false
		}
	}
	reduce.Fold(s.spec, [][]byte{x.at(&s.dst)}, sources, s.count)
	for i := range operands {
		if o := &operands[i]; o.channel != nil {
			o.channel.Take(o.to - o.from)
		}
	}
	s.forget()
	return true
}

// forget lets go of the sources, which may be the garbage collector's.
func (s *step) forget() {
	for i := range s.sources {
		s.sources[i].Data = nil
	}
}

// pollAll goes on with the steps that are running, and reports whether any has moved.
func (x *executor) pollAll() (moved bool) {
	kept := 0
	for i := range x.running {
		r := &x.running[i]
		stepMoved, stepDone := x.poll(r, &x.steps[r.index])
		if moved = moved || stepMoved || stepDone; !stepDone {
			x.running[kept] = *r
			kept++
		}
	}
	x.running = x.running[:kept]
	return moved
}

func (x *executor) poll(r *running, s *step) (moved, done bool) {
	switch s.kind {
	case plan.Copy:
		n := min(s.count-r.done, p2p.Turn/s.dst.element)
		reduce.Copy(x.part(&s.dst, r.done), x.part(&s.src, r.done)[:n*s.src.element], x.streams(s))
		r.done += n
		return true, r.done == s.count
	case plan.Fold:
		for limit := r.done + p2p.Turn/s.spec.Type.Size(); r.done < min(s.count, limit) && x.fold(r, s, limit); {
			moved = true
		}
		if s.forget(); r.done < s.count {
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

// fold reduces as many elements before a limit as all operands have ready, and reports whether there were any.
func (x *executor) fold(r *running, s *step, limit int) bool {
	n, t := min(s.count, limit)-r.done, r.transfer
	for i := range s.operands {
		o := &s.operands[i]
		if o.channel == nil {
			s.sources[i].Data = x.part(&o.place, r.done)
			continue
		}
		data := t.Available(o.element)
		if len(data) < o.element {
			return false
		} else if len(data) < n*o.element {
			n = len(data) / o.element
		}
		s.sources[i].Data, t = data, t.Next
	}
	spec := s.spec
	spec.Stream = x.streams(s)
	reduce.Fold(spec, [][]byte{x.part(&s.dst, r.done)}, s.sources, n)
	r.done, t = r.done+n, r.transfer
	for i := range s.operands {
		if o := &s.operands[i]; o.channel != nil {
			t.Consume(n * o.element)
			t = t.Next
		}
	}
	return true
}

// passive reports whether every message has been sent, and every receive is posted and passive.
func (x *executor) passive() bool {
	for _, r := range x.running {
		for t := r.transfer; t != nil; t = t.Next {
			if !t.Passive() {
				return false
			}
		}
	}
	return !slices.ContainsFunc(x.steps[x.next:], func(s step) bool { return s.kind != plan.Copy })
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
