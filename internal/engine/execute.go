package engine

import (
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/reduce"
)

// An execution is the task of running a plan.
type execution struct {
	comm    *Comm
	plan    *cachedPlan
	spaces  [3][]byte // by plan.Space
	sizes   [2]int    // of an element, and of a wide one
	head    header
	use     usage
	next    int       // the first step that has not started
	running []running // in the order of the plan
	sources []reduce.Source
}

// running is a step that has started and is not complete.
type running struct {
	index int
	done  int // elements copied or reduced
	out   *outbound
	in    *inbound // of a Recv, or the first received operand of a Fold
}

func (x *execution) start(c *Comm, p *cachedPlan, from int, dst, src []byte, large bool) {
	r := &p.request
	x.comm, x.plan, x.head, x.next = c, p, c.header(), from
	x.spaces = [3][]byte{plan.Src: src, plan.Dst: dst, plan.Scratch: c.scratch}
	x.sizes = [2]int{r.Type.Size(), r.Type.Partial(r.Op).Size()}
	x.use = usage{busy: p.busy, reducing: r.Op != 0, large: large}
}

func (x *execution) size(wide bool) int {
	if wide {
		return x.sizes[1]
	}
	return x.sizes[0]
}

// at returns elements from up to to of a place.
func (x *execution) at(p plan.Place, from, to int) []byte {
	if from == to {
		return nil
	}
	size := x.size(p.Wide)
	return x.spaces[p.Space][p.Offset+from*size : p.Offset+to*size]
}

func (x *execution) advance() (moved, done bool) {
	steps := x.plan.Steps
	kept := 0
	for i := range x.running {
		r := &x.running[i]
		stepMoved, stepDone := x.poll(r)
		if moved = moved || stepMoved || stepDone; !stepDone {
			x.running[kept] = *r
			kept++
		}
	}
	x.running = x.running[:kept]

	// What starts here is not polled until the links have had their turn, unless it is complete at once.
	for budget := turn; x.next < len(steps) && budget > 0; x.next++ {
		if len(x.running) > 0 && steps[x.next].After > x.running[0].index {
			break
		}
		moved = true
		if r := x.begin(x.next); r.out != nil && r.out.parts == 0 {
			budget -= len(r.out.src)
			x.comm.engine.releaseOutbound(r.out)
		} else {
			x.running = append(x.running, r)
		}
	}
	if done = x.next == len(steps) && len(x.running) == 0; done {
		x.spaces = [3][]byte{}
	}
	return moved, done
}

func (x *execution) begin(index int) running {
	r, s := running{index: index}, &x.plan.Steps[index]
	switch s.Kind {
	case plan.Send:
		r.out = x.comm.send(s.Peer, x.header(s.Peer, true), x.at(s.Src, 0, s.Count), x.use)
	case plan.Recv:
		dst, use := x.at(s.Dst, 0, s.Count), x.use
		use.large = x.streams(s)
		r.in = x.comm.receive(s.Peer, x.header(s.Peer, false), dst, len(dst), use)
	case plan.Fold:
		last := &r.in
		for _, o := range s.Operands {
			if o.Peer != plan.Local {
				*last = x.comm.receive(o.Peer, x.header(o.Peer, false), nil, s.Count*x.size(o.Wide), usage{fold: true})
				last = &(*last).sibling
			}
		}
	}
	return r
}

// header returns the header of a message to or from a peer. Where only these two know the length of
// their block, it goes into the signature.
func (x *execution) header(peer int, sending bool) *header {
	if x.head.sig.flags&flagPairwise != 0 {
		r := &x.plan.request
		count := r.Count
		if r.Operation == plan.AllToAll && !sending {
			count = r.RecvCounts[peer]
		} else if r.Operation == plan.AllToAll || r.Root == x.comm.group.rank {
			count = r.Counts[peer]
		}
		x.head.sig = x.head.sig.common().sized(count, r.Type)
	}
	return &x.head
}

// streams reports whether a step should store past the cache.
func (x *execution) streams(s *plan.Step) bool {
	return x.use.large && !s.Reread && s.Dst.Space == plan.Dst && !(x.plan.request.InPlace && x.use.reducing)
}

func (x *execution) poll(r *running) (moved, done bool) {
	e, s := x.comm.engine, &x.plan.Steps[r.index]
	switch s.Kind {
	case plan.Send:
		if done = r.out.parts == 0; done {
			e.releaseOutbound(r.out)
		}
		return false, done
	case plan.Copy:
		to := min(s.Count, r.done+turn/x.size(s.Dst.Wide))
		reduce.Copy(x.at(s.Dst, r.done, to), x.at(s.Src, r.done, to), x.streams(s))
		r.done = to
		return true, to == s.Count
	case plan.Fold:
		for stop := min(s.Count, r.done+turn/x.sizes[0]); r.done < stop && x.fold(r, s); {
			moved = true
		}
		if r.done < s.Count {
			return moved, false
		}
	}
	for in := r.in; in != nil; in = in.sibling {
		if in.parts > 0 {
			return moved, false
		}
	}
	for in := r.in; in != nil; {
		next := in.sibling
		e.releaseInbound(in)
		in = next
	}
	return moved, true
}

// fold reduces as many elements as all operands have ready, and reports whether there were any.
func (x *execution) fold(r *running, s *plan.Step) bool {
	n := min(s.Count-r.done, turn/x.sizes[0])
	sources, in := x.sources[:0], r.in
	for i := range s.Operands {
		o := &s.Operands[i]
		var data []byte
		if o.Peer == plan.Local {
			data = x.at(o.Place, r.done, s.Count)
		} else {
			size := x.size(o.Wide)
			if data = in.available(size); len(data) < size {
				clear(sources)
				return false
			}
			if len(data) < n*size {
				n = len(data) / size
			}
			in = in.sibling
		}
		sources = append(sources, reduce.Source{Data: data, Wide: o.Wide})
	}
	request := &x.plan.request
	spec := reduce.Spec{Type: request.Type, Op: request.Op, Wide: s.Dst.Wide, Stream: x.streams(s)}
	if s.Final {
		spec.Divide = divisor(request.Op, x.comm.Size())
	}
	reduce.Fold(spec, [][]byte{x.at(s.Dst, r.done, r.done+n)}, sources, n)
	clear(sources)
	x.sources = sources
	r.done += n
	in = r.in
	for i := range s.Operands {
		if o := &s.Operands[i]; o.Peer != plan.Local {
			in.consume(n * x.size(o.Wide))
			in = in.sibling
		}
	}
	return true
}

func divisor(op elem.Op, ranks int) int {
	if op == elem.Avg {
		return ranks
	}
	return 0
}

func (x *execution) awaited(ranks []int) []int {
	for _, r := range x.running {
		if s := &x.plan.Steps[r.index]; r.out != nil {
			ranks = append(ranks, s.Peer)
		}
		for in := r.in; in != nil; in = in.sibling {
			if in.parts > 0 && (!in.use.fold || len(in.available(1)) == 0) {
				ranks = append(ranks, x.comm.group.rankOf(in.peer.rank))
			}
		}
	}
	return ranks
}

func (x *execution) abandon() {
	for _, r := range x.running {
		for in := r.in; in != nil; in = in.sibling {
			in.peer.repay(in)
		}
	}
	clear(x.running)
	x.running, x.spaces = x.running[:0], [3][]byte{}
}

func (x *execution) withdraw() bool { return false }
