package gpu

import (
	"context"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/driver"
)

// A flow is a transfer that is relayed: its payload, and then its pieces, as messages of the host.
//
// Each has a goroutine, and pinned memory for all of its bytes, so that no flow holds up another. The stream pushes a
// trigger when it reaches the call, one for each piece that it has copied out or wants to copy in, and one at the end.
type flow struct {
	transfer
	pinned   []byte
	at       driver.Ptr // of pinned
	previous *flow      // on the same route
	steps    chan struct{}
	ended    chan struct{}
}

// The kinds of a flow's triggers, in word a. Word b is the flow's index.
const (
	flowsStart = iota
	flowPiece
	flowsEnd
)

func (f *flow) pieces() int { return (f.bytes + pieceBytes(2) - 1) / pieceBytes(2) }

func (f *flow) piece(i int) (offset, bytes int) {
	offset = i * pieceBytes(2)
	return offset, min(pieceBytes(2), f.bytes-offset)
}

// startFlows queues the start of the transfers, and the copies of all that they send.
func (l *lane) startFlows(transfers []transfer) []*flow {
	if len(transfers) == 0 {
		return nil
	}
	s, triggers := l.session, 2
	flows := make([]*flow, len(transfers))
	for i, t := range transfers {
		f := &flow{transfer: t, ended: make(chan struct{})}
		f.pinned, f.at = l.takePinned(t.bytes)
		f.steps = make(chan struct{}, f.pieces())
		flows[i], triggers = f, triggers+f.pieces()
		s.mu.Lock()
		f.previous, s.flows[t.route] = s.flows[t.route], f
		s.mu.Unlock()
	}
	if !l.assign(task{triggers, func(ctx context.Context, t trigger) error { return s.advance(ctx, flows, t) }}) {
		return nil
	}
	l.push(trigger{a: flowsStart})
	for i, f := range flows {
		for piece := 0; f.send && piece < f.pieces(); piece++ {
			offset, bytes := f.piece(piece)
			l.copy(f.at+driver.Ptr(offset), f.addr+driver.Ptr(offset), bytes)
			l.push(trigger{flowPiece, uint64(i)})
		}
	}
	return flows
}

// finishFlows queues the copies of all that the flows receive, and the wait for their end.
func (l *lane) finishFlows(flows []*flow) {
	for i, f := range flows {
		for piece := 0; !f.send && piece < f.pieces(); piece++ {
			offset, bytes := f.piece(piece)
			l.wait(l.queue.done, l.push(trigger{flowPiece, uint64(i)}))
			l.copy(f.addr+driver.Ptr(offset), f.at+driver.Ptr(offset), bytes)
		}
	}
	if len(flows) > 0 {
		l.wait(l.queue.done, l.push(trigger{a: flowsEnd}))
	}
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
	if f.previous = nil; s.flows[f.route] == f {
		delete(s.flows, f.route)
	}
	close(f.ended)
}

func (s *session) carry(ctx context.Context, f *flow) error {
	if f.previous != nil {
		if err := s.receive(f.previous.ended); err != nil {
			return err
		}
	}
	net, tag := s.messages, f.tag
	if tag == blockTag {
		net, tag = s.data, 0
	}
	header := []payload{f.payload}
	if err := move(ctx, net, raw(header), route{f.peer, tag, f.send}); err != nil {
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
