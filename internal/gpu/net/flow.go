package net

import (
	"context"
	"math"
	"slices"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/coll"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/kernels"
	"github.com/tutti/tutti/internal/gpu/mem"
	"github.com/tutti/tutti/internal/gpu/stream"
)

// A flow is a transfer that is relayed: its payload, and then its pieces, as messages of the host.
//
// Each has a goroutine, and a ring of pinned slots, so that no flow holds up another. The stream counts in ready the
// pieces that it has copied into the ring or out of it, and the goroutine in done those that it has sent or received.
type flow struct {
	coll.Transfer
	pieces      kernels.Pieces // between the ring and the GPU
	pinned      []byte
	slots, unit int // a piece travels in messages of unit bytes, since its length is each end's own choice
	ready, done stream.FlagValue
	net         *comm.Comm
	previous    *flow // on the same route of net
	ended       chan struct{}
}

// A sequence is the flows that follow each other.
type sequence struct {
	coll.Route
	net *comm.Comm
}

// sequence returns that of f. A captured message is alone in its own, since graphs may be replayed side by side.
func (f *flow) sequence() sequence {
	tag := (max(f.Tag, 0) + int(f.Capture<<32)) & math.MaxInt
	return sequence{coll.Route{Peer: f.Peer, Tag: tag, Send: f.Send}, f.net}
}

// Messages queues the start of the transfers, and as much of what they send as their rings hold, each of at most share
// bytes. It adds the rest to x.
func (n *Relay) Messages(st *stream.State, transfers []coll.Transfer, share int, x *stream.Steps) {
	if len(transfers) == 0 {
		return
	}
	unit, longest := n.session.Device.LeastPiece(), 0
	length := min(stream.RoundUp(pieceBytes(2), unit), share)
	for _, t := range transfers {
		longest = max(longest, t.Bytes)
	}
	flows, counters := make([]flow, len(transfers)), st.TakeCounters(2*len(transfers), longest/length+1)
	var short, long []stream.Step // sends that are copied before the host is told, and after
	for i := 0; i < len(flows) && !st.Failed(); i++ {
		f, count := &flows[i], (transfers[i].Bytes+length-1)/length
		*f = flow{Transfer: transfers[i], slots: min(count, share/length), unit: unit, ready: counters[2*i], done: counters[2*i+1], net: n.messages}
		if f.Tag < 0 {
			f.net = n.Data
		}
		if st.IsCaptured() {
			f.net = n.replayed(f.net)
		}
		f.pieces = kernels.Pieces{Dst: f.Addr, Bytes: f.Bytes, Length: length, Count: uint32(count)}
		f.pinned, f.pieces.Src = st.TakePinned(min(f.Bytes, f.slots*length))
		if f.slots < count {
			f.pieces.SrcSlots, x.Entangled = uint16(f.slots), true
		}
		fill, rest := f.steps()
		if fill.Count == 1 {
			short = append(short, fill)
		} else if fill.Count > 1 {
			long = append(long, fill)
		}
		if rest.Count > 0 {
			x.Waits = append(x.Waits, rest)
		}
	}
	// An ordinary call takes its place among the messages now, and a captured one at each replay.
	var open []*flow
	captured := st.IsCaptured()
	if !captured && !st.Failed() {
		open = n.openFlows(flows)
	}
	handle := func(ctx context.Context, _ stream.Trigger) error {
		if captured {
			open = n.openFlows(flows)
		}
		return n.runFlows(ctx, open)
	}
	if st.Assign(stream.Task{Triggers: 1, Handle: handle}) {
		st.RunInOrder(short)
		x.Waits = append(x.Waits, stream.WaitStep(st.Handled(st.Push(stream.Trigger{}))))
		st.RunInOrder(long)
	}
}

// steps returns the stream's part of f: what fills the ring of a send, and what follows the goroutine.
func (f *flow) steps() (fill, rest stream.Step) {
	rest = stream.Step{Pieces: f.pieces, Wait: f.done, Signal: f.ready, Foreign: f.In.Foreign}
	if f.Send {
		rest.Dst, rest.Src, rest.DstSlots, rest.SrcSlots = rest.Src, rest.Dst, rest.SrcSlots, 0
		fill = stream.Step{Pieces: rest.Pieces, Signal: f.ready, Writes: [3]stream.FlagValue{f.ready.Plus(f.slots - 1)}}
		fill.Count, rest.Count, rest.Signal = uint32(f.slots), rest.Count-uint32(f.slots), f.ready.Plus(f.slots)
		rest.Src, rest.Bytes = rest.Src+driver.Ptr(len(f.pinned)), rest.Bytes-len(f.pinned)
	}
	rest.Writes[0] = rest.Signal.Plus(int(rest.Count) - 1)
	return fill, rest
}

// openFlows returns copies of flows that can run once, each behind the latest of its sequence.
func (n *Relay) openFlows(flows []flow) (open []*flow) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, f := range flows {
		f.ended = make(chan struct{})
		f.previous, n.flows[f.sequence()] = n.flows[f.sequence()], &f
		open = append(open, &f)
	}
	return open
}

func (n *Relay) runFlows(ctx context.Context, flows []*flow) (err error) {
	for _, f := range flows {
		n.session.Go(func(<-chan struct{}) { n.runFlow(ctx, f) })
	}
	for i := 0; i < len(flows) && err == nil; i++ {
		err = n.receive(flows[i].ended)
	}
	return err
}

// receive waits for c, unless the communicator fails.
func (n *Relay) receive(c <-chan struct{}) error {
	select {
	case <-c:
		return nil
	case <-n.session.Comm.Failed():
		return n.session.Cause()
	}
}

func (n *Relay) runFlow(ctx context.Context, f *flow) {
	if err := n.carry(ctx, f); err != nil {
		n.session.Comm.Fail(err)
		return
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if f.previous = nil; n.flows[f.sequence()] == f {
		delete(n.flows, f.sequence())
	}
	close(f.ended)
}

func (n *Relay) carry(ctx context.Context, f *flow) error {
	if f.previous != nil {
		if err := n.receive(f.previous.ended); err != nil {
			return err
		}
	}
	header, on := []coll.Payload{f.Payload}, f.sequence().Route
	if err := Move(ctx, f.net, on, mem.Raw(header)); err != nil {
		return err
	}
	if err := n.AgreeOn(&f.Transfer, header[0]); err != nil {
		return err
	}
	for k := range int(f.pieces.Count) {
		awaited := k
		if !f.Send {
			awaited -= f.slots
		}
		if err := n.session.Await(ctx, func() bool { return awaited < 0 || f.ready.Load() >= f.ready.Plus(awaited).Value }); err != nil {
			return err
		}
		_, slot, bytes := f.pieces.At(k)
		var messages []buffer.View
		for part := range slices.Chunk(f.pinned[slot-f.pieces.Src:][:bytes], f.unit) {
			messages = append(messages, buffer.FromBytes(part, elem.Uint8))
		}
		if err := Move(ctx, f.net, on, messages...); err != nil {
			return err
		}
		f.done.Store(f.done.Plus(k).Value)
	}
	return nil
}

// AgreeOn fails the communicator unless the peer's end of t has the same payload.
func (n *Relay) AgreeOn(t *coll.Transfer, theirs coll.Payload) error {
	if mine, peers, differs := t.Differs(theirs); differs {
		return n.session.Mismatch(n.session.Comm.Rank(), mine, t.Peer, peers)
	}
	return nil
}
