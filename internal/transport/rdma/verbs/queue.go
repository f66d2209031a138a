package verbs

import (
	"errors"
	"math/rand/v2"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/buffer"
)

// A frame holds the arguments of the calls on the fast path. It lies in an object on the heap, which
// does not move, as do the structures that the arguments point to; so these calls allocate nothing.
type frame struct {
	ops  *cContext
	args [3]uintptr
}

func (f *frame) call(fn, a, b, c uintptr) uintptr {
	f.args = [...]uintptr{a, b, c}
	return invoke(fn, f.args[:])
}

// A CQ is a completion queue that can be slept on. One goroutine at a time uses it.
type CQ struct {
	frame
	cq, channel uintptr
	found       [16]Completion
	event       [2]uintptr
}

// NewCQ makes a completion queue with room for at least so many entries.
func (d *Device) NewCQ(entries int) (_ *CQ, err error) {
	c := &CQ{frame: frame{ops: d.ops}}
	if c.channel, err = createChannel.create(d.context); err != nil {
		return nil, err
	}
	if err = unix.SetNonblock(c.FD(), true); err == nil {
		c.cq, err = createCQ.create(d.context, uintptr(entries), 0, c.channel, 0)
	}
	if err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

// Poll takes some completions. They are valid until the next call.
func (c *CQ) Poll() ([]Completion, error) {
	n := c.call(c.ops.pollCQ, c.cq, uintptr(len(c.found)), uintptr(unsafe.Pointer(&c.found)))
	if int32(n) < 0 {
		return nil, failure("ibv_poll_cq", n)
	}
	return c.found[:int32(n)], nil
}

// FD returns the descriptor that Notify makes readable.
func (c *CQ) FD() int { return int(at[cChannel](c.channel).fd) }

// Notify asks for one event when the next completion comes. Those that are there already cause none.
func (c *CQ) Notify() error { return failure("ibv_req_notify_cq", c.call(c.ops.notifyCQ, c.cq, 0, 0)) }

// TakeEvent consumes an event, and reports whether there was one.
func (c *CQ) TakeEvent() bool {
	if int32(c.call(getCQEvent.addr, c.channel, uintptr(unsafe.Pointer(&c.event[0])), uintptr(unsafe.Pointer(&c.event[1])))) != 0 {
		return false
	}
	c.call(ackCQEvents.addr, c.cq, 1, 0)
	return true
}

// Close frees a queue that no QP uses. It does nothing on nil.
func (c *CQ) Close() error {
	if c == nil {
		return nil
	}
	return errors.Join(destroy(destroyCQ, &c.cq), destroy(destroyChannel, &c.channel))
}

// A QP is one end of a reliable connection. One goroutine at a time uses it.
type QP struct {
	Address
	Inline int // the most bytes that a request can carry in itself

	frame
	qp       uintptr
	send     cSendWR
	sge      cSGE
	bind     cMWBind
	receives []cRecvWR
	refused  uintptr
}

// An Address is what the other end must know of a QP.
type Address struct{ Number, PSN uint32 }

// A Shape says what a QP is for.
type Shape struct {
	Sends, Receives int    // requests that may be outstanding
	Inline          int    // a wish; the device may allow less
	Access          Access // what the peer may do
}

// NewQP makes a QP for a path, whose completions go to cq. Receives can be posted at once.
func (d *Device) NewQP(cq *CQ, p Path, s Shape) (_ *QP, err error) {
	q := &QP{frame: frame{ops: d.ops}}
	for inline := s.Inline; ; inline /= 2 { // no query tells the limit
		attr := cQPInitAttr{
			sendCQ: cq.cq, recvCQ: cq.cq, kind: qpReliable, inline: uint32(inline),
			sends: uint32(max(s.Sends, 1)), receives: uint32(max(s.Receives, 1)), sendSGEs: 1, recvSGEs: 1,
		}
		if q.qp, err = createQP.create(d.domain, uintptr(unsafe.Pointer(&attr))); err == nil {
			q.Inline = min(inline, int(attr.inline))
			break
		} else if inline == 0 {
			return nil, err
		}
	}
	q.Address = Address{at[cQP](q.qp).number, rand.Uint32N(1 << 24)}
	q.receives = make([]cRecvWR, s.Receives)
	for i := 1; i < len(q.receives); i++ {
		q.receives[i].next = &q.receives[i-1]
	}
	attr := cQPAttr{state: stateInit, port: uint8(p.Port), partition: uint16(p.Partition), access: s.Access}
	if err := q.modify(&attr, setState|setPKey|setPort|setAccess); err != nil {
		return nil, errors.Join(err, q.Close())
	}
	return q, nil
}

func (q *QP) modify(attr *cQPAttr, fields uintptr) error {
	return retry(func() error { return modifyQP.do(q.qp, uintptr(unsafe.Pointer(attr)), fields) })
}

// On RoCE, connecting waits for the kernel to find the next hop's address, which times out when many ask at once.
const (
	modifyTries = 6
	modifyPause = 100 * time.Millisecond // times the number of tries so far
)

func retry(modify func() error) (err error) {
	for try := 1; ; try++ {
		if err = modify(); try == modifyTries || !errors.Is(err, unix.ETIMEDOUT) && !errors.Is(err, unix.EAGAIN) {
			return err
		}
		time.Sleep(time.Duration(try) * modifyPause)
	}
}

// A Path leads from a port to the peer's.
type Path struct {
	Port, GIDIndex int // at this end
	Partition      int // the index of its P_Key there
	GID            [16]byte
	LID            uint16
	Global         bool
	TrafficClass   uint8
	ServiceLevel   uint8
	Outage         time.Duration // the longest that the card goes on trying through
	MTU            int
	Reads          int // in flight, either way
}

// The retry settings, in the specification's codes.
const (
	leastTimeout = 18 // 4.096 µs × 2^18, about a second
	mostTimeout  = 31
	mostRetries  = 6  // software RoCE takes 7, the most, to mean "for ever"
	rnrDelay     = 12 // 0.64 ms
	rnrForever   = 7
)

// retrySettings returns the shortest timeout, and then the fewest retries, with which the last try follows an outage.
func retrySettings(outage time.Duration) (timeout, retries uint8) {
	const unit = 4096 * time.Nanosecond
	for timeout = leastTimeout; timeout < mostTimeout && mostRetries*unit<<timeout <= outage; {
		timeout++
	}
	if timeout == leastTimeout {
		return timeout, mostRetries
	}
	return timeout, uint8(min(outage/(unit<<timeout)+1, mostRetries))
}

// Connect makes q ready to send and receive.
func (q *QP) Connect(p Path, peer Address) error {
	attr := cQPAttr{
		state: stateReceive, mtu: int32(mtuCode(p.MTU)), peer: peer.Number, recvPSN: peer.PSN, sendPSN: q.PSN,
		pathPort: uint8(p.Port), lid: p.LID, readsIn: uint8(p.Reads), readsOut: uint8(p.Reads),
		rnrTimer: rnrDelay, rnrRetries: rnrForever, level: p.ServiceLevel,
	}
	attr.timeout, attr.retries = retrySettings(p.Outage)
	if p.Global {
		attr.global, attr.gid, attr.gidIndex, attr.hopLimit, attr.trafficClass = 1, p.GID, uint8(p.GIDIndex), 255, p.TrafficClass
	}
	if err := q.modify(&attr, setState|setPath|setMTU|setPeer|setRecvPSN|setReadsIn|setRNRTimer); err != nil {
		return err
	}
	attr.state = stateSend
	return q.modify(&attr, setState|setTimeout|setRetries|setRNRRetries|setSendPSN|setReadsOut)
}

// A Request moves bytes between Local and the peer's memory.
type Request struct {
	ID        uint64 // not 0, which receives have
	Opcode    Opcode
	Local     []byte // not on a stack
	LocalKey  uint32
	Remote    uint64
	RemoteKey uint32
	Immediate uint32 // arrives as it is between hosts of one byte order
	Signaled  bool   // report success too
}

// Post starts a request. A write that fits goes inline.
func (q *QP) Post(r *Request) error {
	q.sge = cSGE{buffer.Address(r.Local), uint32(len(r.Local)), r.LocalKey}
	q.send = cSendWR{
		id: r.ID, list: &q.sge, entries: int32(min(len(r.Local), 1)), opcode: r.Opcode,
		immediate: r.Immediate, remote: r.Remote, rkey: r.RemoteKey,
	}
	if r.Signaled {
		q.send.flags |= sendSignaled
	}
	if r.Opcode != Read && len(r.Local) > 0 && len(r.Local) <= q.Inline {
		q.send.flags |= sendInline
	}
	return failure("ibv_post_send", q.call(q.ops.postSend, q.qp, uintptr(unsafe.Pointer(&q.send)), uintptr(unsafe.Pointer(&q.refused))))
}

// PostReceives gets ready for n more of the peer's writes, which need no buffer.
func (q *QP) PostReceives(n int) error {
	return failure("ibv_post_recv", q.call(q.ops.postRecv, q.qp, uintptr(unsafe.Pointer(&q.receives[n-1])), uintptr(unsafe.Pointer(&q.refused))))
}

// Close stops the QP: once it has returned, the device does no more for it. It does nothing on nil.
func (q *QP) Close() error {
	if q == nil {
		return nil
	}
	return destroy(destroyQP, &q.qp)
}
