package p2p

import (
	"slices"

	"github.com/tutti/tutti/internal/list"
	"github.com/tutti/tutti/internal/transport"
)

// output is the sending half of an endpoint.
type output struct {
	head       header     // of the next frame; here and not on a stack, since an interface is given its address
	rendezvous rendezvous // likewise, a body
	queue      list.List[frame]
	mute       bool // the link takes no more, though it may still deliver
}

// A frame waits in the queue until the link has taken all of it.
type frame struct {
	node       list.Node[frame]
	head       header
	rendezvous rendezvous
	body       []byte
	sent       int       // bytes of head and body
	begun      bool      // the link has seen it, so it has to go out whole
	transfer   *Transfer // that goes on when it has left
}

// emit sends a frame with the header in ep.out.head. If the link takes all of it at once, emit returns nil. Otherwise
// the frame is queued for t, which may be nil.
func (ep *endpoint) emit(body []byte, t *Transfer) *frame {
	out := &ep.out
	if !out.queue.Empty() || ep.link == nil || out.mute {
		return ep.enqueue(body, t)
	}
	ep.depart(&out.head)
	sent, err := ep.link.Send(out.head.bytes()[:], body)
	if ep.count(sent, err); sent == headerSize+len(body) {
		return nil
	}
	f := ep.enqueue(body, t)
	f.sent, f.begun = sent, true
	return f
}

// depart settles the credit of a frame that the link is about to see.
func (ep *endpoint) depart(h *header) {
	if h.kind() == frameEager {
		ep.credit -= cost(int(h.size))
	}
	h.tail, ep.owed = h.tail|uint64(ep.owed)<<creditShift, 0
	raceRelease()
}

// enqueue is emit without the attempt.
func (ep *endpoint) enqueue(body []byte, t *Transfer) *frame {
	f := ep.worker.frames.Get()
	f.head, f.body, f.transfer = ep.out.head, body, t
	if kind := f.head.kind(); kind == frameRTS || kind == frameCTS {
		f.rendezvous, f.body = ep.out.rendezvous, f.rendezvous.bytes()
	}
	if t != nil {
		t.frame = f
	}
	ep.out.queue.Push(&f.node, f)
	ep.connect()
	ep.source.Activate()
	return f
}

// signal emits a frame that has nothing but a kind and two numbers, and reports whether it has left.
func (ep *endpoint) signal(kind frameKind, context, tag uint64, size int, t *Transfer) bool {
	ep.out.head.set(kind, context, &Envelope{Tag: tag}, size)
	return ep.emit(nil, t) == nil
}

// count notes the outcome of the link's Send.
func (ep *endpoint) count(n int, err error) {
	if ep.copied += uint64(n); err != nil {
		ep.silence(err)
	}
}

// silence leaves the link open for now, since what the peer sent before it went may still be unread.
func (ep *endpoint) silence(err error) {
	ep.out.mute = true
	ep.report(linkError(err))
}

// flush offers the link what is queued, and reports whether it took anything.
func (ep *endpoint) flush() (moved bool) {
	for budget := Turn; budget > 0 && !ep.out.queue.Empty() && !ep.out.mute; {
		f := ep.out.queue.First()
		if moved && ep.lacksCredit(f) && ep.announced.count == 0 { // the next turn may find some in the link
			break
		} else if !f.begun {
			ep.begin(f)
		}
		n, err := ep.link.Send(f.head.bytes()[min(f.sent, headerSize):], f.body[max(f.sent-headerSize, 0):])
		ep.count(n, err)
		f.sent, budget, moved = f.sent+n, budget-n, moved || n > 0
		if f.sent < headerSize+len(f.body) {
			break
		}
		kind, size, t := f.head.kind(), f.head.size, f.transfer
		ep.dequeue(f)
		switch {
		case kind == frameStripe:
			ep.striping.StripeSends(int(size))
		case t == nil || kind == frameRTS || kind == frameCTS:
		case kind == frameData && t.pos < len(t.buf):
			t.streamNext()
		default:
			t.complete()
		}
	}
	return moved
}

func (ep *endpoint) lacksCredit(f *frame) bool {
	return !f.begun && f.head.kind() == frameEager && cost(len(f.body)) > ep.credit
}

// begin readies the first frame of the queue. An eager message for which there is no credit becomes an RTS.
func (ep *endpoint) begin(f *frame) {
	if t := f.transfer; ep.lacksCredit(f) {
		t.rendezvous(transport.Window{}, &f.head, &f.rendezvous)
		if f.body = f.rendezvous.bytes(); t.channel.peerClosed {
			t.channel.owner.Fail(ErrPeerClosed)
		}
	}
	f.begun = true
	ep.depart(&f.head)
}

func (ep *endpoint) dequeue(f *frame) {
	if f.transfer != nil {
		f.transfer.frame = nil
	}
	ep.out.queue.Remove(&f.node)
	*f = frame{}
	ep.worker.frames.Put(f)
}

// disown parts a queued frame from its transfer. It still goes out if it has begun to, or would let the peer finish.
func (ep *endpoint) disown(f *frame) {
	f.transfer.frame, f.transfer = nil, nil
	switch kind := f.head.kind(); {
	case f.begun:
		f.body = slices.Clone(f.body)
	case kind != frameFIN:
		ep.dequeue(f)
	}
}

// owe notes that an eager message of a size has been used.
func (ep *endpoint) owe(size int) {
	if ep.owed += cost(size); ep.owed*4 >= ep.window {
		ep.returnCredit()
	}
}

func (ep *endpoint) returnCredit() {
	if last := ep.out.queue.Last(); ep.link != nil && (last == nil || last.begun) { // any other frame would carry it as well
		ep.signal(frameCredit, 0, 0, 0, nil)
	}
}
