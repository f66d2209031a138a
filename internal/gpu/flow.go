package gpu

import (
	"context"
	"slices"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/kernels"
	"github.com/tutti/tutti/internal/gpu/mem"
)

// A flow is a transfer that is relayed: its payload, and then its pieces, as messages of the host.
//
// Each has a goroutine, and a ring of pinned slots, so that no flow holds up another. The stream counts in ready the
// pieces that it has copied into the ring or out of it, and the goroutine in done those that it has sent or received.
type flow struct {
	transfer
	pieces      kernels.Pieces // between the ring and the GPU
	pinned      []byte
	slots, unit int // a piece travels in messages of unit bytes, since its length is each end's own choice
	ready, done flagValue
	net         *comm.Comm
	previous    *flow // on the same route of net
	ended       chan struct{}
}

// A sequence is the flows that follow each other.
type sequence struct {
	route
	net *comm.Comm
}

// startFlows queues the start of the transfers, and as much of what they send as their rings hold, each of at most share
// bytes. It adds the rest to x.
func (st *streamState) startFlows(transfers []transfer, share int, x *steps) {
	if len(transfers) == 0 {
		return
	}
	s, unit, longest := st.session, st.leastPiece(), 0
	length := min(roundUp(pieceBytes(2), unit), share)
	for _, t := range transfers {
		longest = max(longest, t.Bytes)
	}
	flows, counters := make([]flow, len(transfers)), st.takeCounters(2*len(transfers), longest/length+1)
	var short, long []step // sends that are copied before the host is told, and after
	for i := 0; i < len(flows) && st.err == nil; i++ {
		f, count := &flows[i], (transfers[i].Bytes+length-1)/length
		*f = flow{transfer: transfers[i], slots: min(count, share/length), unit: unit, ready: counters[2*i], done: counters[2*i+1], net: s.messages}
		if f.tag < 0 {
			f.net = s.data
		}
		if st.graph != nil {
			f.net = s.replayed(f.net)
		}
		f.pieces = kernels.Pieces{Dst: f.Addr, Bytes: f.Bytes, Length: length, Count: uint32(count)}
		f.pinned, f.pieces.Src = st.takePinned(min(f.Bytes, f.slots*length))
		if f.slots < count {
			f.pieces.SrcSlots, x.entangled = uint16(f.slots), true
		}
		fill, rest := f.steps()
		if fill.Count == 1 {
			short = append(short, fill)
		} else if fill.Count > 1 {
			long = append(long, fill)
		}
		if rest.Count > 0 {
			x.waits = append(x.waits, rest)
		}
	}
	// An ordinary call takes its place among the messages now, and a captured one at each replay.
	var open []*flow
	captured := st.graph != nil
	if !captured && st.err == nil {
		open = s.openFlows(flows)
	}
	handle := func(ctx context.Context, _ trigger) error {
		if captured {
			open = s.openFlows(flows)
		}
		return s.runFlows(ctx, open)
	}
	if st.assign(task{triggers: 1, handle: handle}) {
		st.runInOrder(short)
		x.waits = append(x.waits, waitStep(flagValue{st.queue.done, st.push(trigger{})}))
		st.runInOrder(long)
	}
}

// steps returns the stream's part of f: what fills the ring of a send, and what follows the goroutine.
func (f *flow) steps() (fill, rest step) {
	rest = step{Pieces: f.pieces, wait: f.done, signal: f.ready, foreign: f.In.Foreign}
	if f.send {
		rest.Dst, rest.Src, rest.DstSlots, rest.SrcSlots = rest.Src, rest.Dst, rest.SrcSlots, 0
		fill = step{Pieces: rest.Pieces, signal: f.ready, writes: [3]flagValue{f.ready.plus(f.slots - 1)}}
		fill.Count, rest.Count, rest.signal = uint32(f.slots), rest.Count-uint32(f.slots), f.ready.plus(f.slots)
		rest.Src, rest.Bytes = rest.Src+driver.Ptr(len(f.pinned)), rest.Bytes-len(f.pinned)
	}
	rest.writes[0] = rest.signal.plus(int(rest.Count) - 1)
	return fill, rest
}

// openFlows returns copies of flows that can run once, each behind the latest of its sequence.
func (s *session) openFlows(flows []flow) (open []*flow) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, f := range flows {
		f.ended = make(chan struct{})
		f.previous, s.flows[sequence{f.route, f.net}] = s.flows[sequence{f.route, f.net}], &f
		open = append(open, &f)
	}
	return open
}

func (s *session) runFlows(ctx context.Context, flows []*flow) (err error) {
	for _, f := range flows {
		s.running.Go(func() { s.runFlow(ctx, f) })
	}
	for i := 0; i < len(flows) && err == nil; i++ {
		err = s.receive(flows[i].ended)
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
	header, on := []payload{f.payload}, route{f.peer, max(f.tag, 0), f.send}
	if err := move(ctx, f.net, on, mem.Raw(header)); err != nil {
		return err
	}
	if err := s.agreeOn(&f.transfer, header[0]); err != nil {
		return err
	}
	for k := range int(f.pieces.Count) {
		awaited := k
		if !f.send {
			awaited -= f.slots
		}
		if err := s.await(ctx, func() bool { return awaited < 0 || f.ready.Load() >= f.ready.plus(awaited).value }); err != nil {
			return err
		}
		_, slot, bytes := f.pieces.At(k)
		var messages []buffer.View
		for part := range slices.Chunk(f.pinned[slot-f.pieces.Src:][:bytes], f.unit) {
			messages = append(messages, buffer.FromBytes(part, elem.Uint8))
		}
		if err := move(ctx, f.net, on, messages...); err != nil {
			return err
		}
		f.done.Store(f.done.plus(k).value)
	}
	return nil
}

// move sends or receives host memory.
func move(ctx context.Context, net *comm.Comm, r route, views ...buffer.View) error {
	messages := make([]comm.Message, len(views))
	for i, v := range views {
		messages[i] = comm.Message{Buf: v, Peer: r.peer, Tag: r.tag}
	}
	if r.send {
		return net.Exchange(ctx, nil, messages)
	}
	return net.Exchange(ctx, messages, nil)
}
