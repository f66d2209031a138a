package gpu

import (
	"context"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/mem"
)

// A flow is a transfer that is relayed: its payload, and then its pieces, as messages of the host.
//
// Each has a goroutine, and pinned memory for all of its bytes, so that no flow holds up another. The stream pushes a
// trigger when it reaches the call, one for each piece that it has copied out or wants to copy in, and one at the end.
type flow struct {
	transfer
	pinned   []byte
	at       driver.Ptr // of pinned
	net      *comm.Comm
	previous *flow // on the same route of net
	steps    chan struct{}
	ended    chan struct{}
}

// The kinds of a flow's triggers, in word a. Word b is the flow's index.
const (
	flowsStart = iota
	flowPiece
	flowsEnd
)

func (f *flow) pieces() int { return (f.Bytes + pieceBytes(2) - 1) / pieceBytes(2) }

func (f *flow) piece(i int) (offset, bytes int) {
	offset = i * pieceBytes(2)
	return offset, min(pieceBytes(2), f.Bytes-offset)
}

// A sequence is the flows that follow each other.
type sequence struct {
	route
	net *comm.Comm
}

// startFlows queues the start of the transfers, and the copies of all that they send. With whole set, lastSteps
// follows it, and otherwise finishFlows.
func (st *streamState) startFlows(transfers []transfer, whole bool) []flow {
	if len(transfers) == 0 {
		return nil
	}
	s, triggers := st.session, 2
	flows := make([]flow, len(transfers))
	for i, t := range transfers {
		f := &flows[i]
		f.transfer, f.net = t, s.messages
		if t.tag == blockTag {
			f.net = s.data
		}
		if f.pinned, f.at = st.takePinned(t.Bytes); st.graph != nil {
			f.net = s.replayed(f.net)
		}
		if f.send || !whole {
			triggers += f.pieces()
		}
	}
	// An ordinary call takes its place among the messages now, and a captured one at each replay.
	var open []*flow
	captured := st.graph != nil
	if !captured {
		open = s.openFlows(flows)
	}
	handle := func(ctx context.Context, t trigger) error {
		if captured && t.a == flowsStart {
			open = s.openFlows(flows)
		}
		return s.advance(ctx, open, t)
	}
	if !st.assign(task{triggers: triggers, handle: handle}) {
		return nil
	}
	st.push(trigger{a: flowsStart})
	for i, f := range flows {
		for piece := 0; f.send && piece < f.pieces(); piece++ {
			offset, bytes := f.piece(piece)
			st.copy(f.at+driver.Ptr(offset), f.Addr+driver.Ptr(offset), bytes)
			st.push(trigger{flowPiece, uint64(i)})
		}
	}
	return flows
}

// openFlows returns copies of flows that can run once, each behind the latest of its sequence.
func (s *session) openFlows(flows []flow) (open []*flow) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, f := range flows {
		f.steps, f.ended = make(chan struct{}, f.pieces()), make(chan struct{})
		f.previous, s.flows[sequence{f.route, f.net}] = s.flows[sequence{f.route, f.net}], &f
		open = append(open, &f)
	}
	return open
}

// lastSteps returns the wait for the end of the flows, and then the copies of all that they receive.
func (st *streamState) lastSteps(flows []flow) (steps []step) {
	end := flagValue{st.queue.done, st.push(trigger{a: flowsEnd})}
	for _, f := range flows {
		if !f.send {
			steps = append(steps, step{wait: end, dst: f.Addr, src: f.at, bytes: f.Bytes})
		}
	}
	return append(steps, step{wait: end})
}

// finishFlows queues the copies of all that the flows receive, and the wait for their end.
func (st *streamState) finishFlows(flows []flow) {
	for i, f := range flows {
		for piece := 0; !f.send && piece < f.pieces(); piece++ {
			offset, bytes := f.piece(piece)
			st.wait(st.queue.done, st.push(trigger{flowPiece, uint64(i)}))
			st.copy(f.Addr+driver.Ptr(offset), f.at+driver.Ptr(offset), bytes)
		}
	}
	st.wait(st.queue.done, st.push(trigger{a: flowsEnd}))
}

// advance is the proxy's part.
func (s *session) advance(ctx context.Context, flows []*flow, t trigger) (err error) {
	switch f := flows[t.b]; {
	case t.a == flowsStart:
		for _, f := range flows {
			s.running.Go(func() { s.runFlow(ctx, f) })
		}
	case t.a == flowsEnd:
		for i := 0; i < len(flows) && err == nil; i++ {
			err = s.receive(flows[i].ended)
		}
	case f.send:
		f.steps <- struct{}{}
	default:
		err = s.receive(f.steps)
	}
	return err
}

// receive waits for c, unless the communicator fails.
func (s *session) receive(c <-chan struct{}) error {
	select {
	case <-c:
		return nil
	case <-s.comm.Failed():
		return s.cause()
	}
}

func (s *session) runFlow(ctx context.Context, f *flow) {
	if err := s.carry(ctx, f); err != nil {
		s.comm.Fail(err)
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if f.previous = nil; s.flows[sequence{f.route, f.net}] == f {
		delete(s.flows, sequence{f.route, f.net})
	}
	close(f.ended)
}

func (s *session) carry(ctx context.Context, f *flow) error {
	if f.previous != nil {
		if err := s.receive(f.previous.ended); err != nil {
			return err
		}
	}
	net, tag := f.net, max(f.tag, 0)
	header := []payload{f.payload}
	if err := move(ctx, net, mem.Raw(header), route{f.peer, tag, f.send}); err != nil {
		return err
	}
	if err := s.agreeOn(&f.transfer, header[0]); err != nil {
		return err
	}
	for piece := range f.pieces() {
		if f.send {
			if err := s.receive(f.steps); err != nil {
				return err
			}
		}
		offset, bytes := f.piece(piece)
		if err := move(ctx, net, buffer.FromBytes(f.pinned[offset:][:bytes], elem.Uint8), route{f.peer, tag, f.send}); err != nil {
			return err
		}
		if !f.send {
			f.steps <- struct{}{}
		}
	}
	return nil
}

// move sends or receives host memory.
func move(ctx context.Context, net *comm.Comm, v buffer.View, r route) error {
	message := []comm.Message{{Buf: v, Peer: r.peer, Tag: r.tag}}
	if r.send {
		return net.Exchange(ctx, nil, message)
	}
	return net.Exchange(ctx, message, nil)
}
