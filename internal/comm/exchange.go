package comm

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/p2p"
	"github.com/tutti/tutti/internal/progress"
	"github.com/tutti/tutti/internal/shared"
)

// A Message is one send or receive.
type Message struct {
	Buf       buffer.View
	Peer, Tag int
}

func (m *Message) envelope(flags flag) p2p.Envelope {
	return p2p.Envelope{Signature: named(callMessage).with(flags).sized(m.Buf.Len(), m.Buf.Type()).wire(), Tag: uint64(m.Tag)}
}

// An exchange is the task of sends and receives that proceed side by side.
type exchange struct {
	request progress.Request
	comm    *Comm
	held    []*shared.Segment

	// The transfers that were not complete at once, the sends first. Those before finished have been released.
	transfers []*p2p.Transfer
	finished  int
	outgoing  int // how many are sends

	receives, sends int
	peer, tag       int // of the last message
	bytes           int
	began           time.Time // if calls are recorded
	started         bool      // nobody need be waiting for it,
	closing         bool      // and Close waits for what is under way
}

// Exchange does all of recvs and sends, which have been checked, on the device that holds their buffers if there is one.
func (c *Comm) Exchange(ctx context.Context, recvs, sends []Message) error {
	c.engine.Lock()
	defer c.engine.Unlock()
	x := c.instance.exchanges.Get()
	over, err := x.start(ctx, c, recvs, sends)
	if over {
		err = x.Finish(err)
	} else {
		err = c.group.scope.Do(ctx, &x.request, x)
	}
	c.instance.exchanges.Put(x)
	return err
}

// StartExchange begins an Exchange of host memory, on this goroutine. Close waits for its sends.
func (c *Comm) StartExchange(recvs, sends []Message) *progress.Request {
	c.engine.Lock()
	defer c.engine.Unlock()
	ctx, x := context.Background(), &exchange{started: true}
	if _, err := x.start(ctx, c, recvs, sends); err != nil {
		return progress.Refused(x.Finish(err))
	}
	c.group.scope.Start(ctx, &x.request, x)
	return &x.request
}

// start posts the messages, and reports whether that was all there is to do.
func (x *exchange) start(ctx context.Context, c *Comm, recvs, sends []Message) (over bool, err error) {
	x.comm, x.receives, x.sends, x.bytes = c, len(recvs), len(sends), 0
	if c.instance.recorder != nil {
		x.began = time.Now()
	}
	device := x.survey(recvs, x.survey(sends, nil))
	if err := c.usable(); err != nil {
		return true, err
	}
	if ctx.Err() != nil {
		return true, cancellation(ctx, nil)
	}
	if device != nil {
		c.engine.Unlock()
		defer c.engine.Lock()
		return true, device.(Device).Exchange(ctx, c, slices.Clone(recvs), slices.Clone(sends))
	}
	for i := range sends {
		m := &sends[i]
		env := m.envelope(0)
		if t := c.peer(m.Peer).Send(&env, x.hold(m.Buf), 0, &x.request); t != nil {
			x.transfers = append(x.transfers, t)
		}
	}
	x.outgoing = len(x.transfers)
	for i := range recvs {
		m := &recvs[i]
		k, env, dst, use := c.peer(m.Peer), m.envelope(0), x.hold(m.Buf), p2p.Use(0)
		if k.RecvInline(&env, dst, len(x.transfers) == 0) {
			continue
		} else if c.instance.worker.Outgrows(len(dst)) {
			use = p2p.Large
		}
		x.transfers = append(x.transfers, k.Recv(&env, dst, len(dst), use, &x.request))
	}
	return len(x.transfers) == 0, nil
}

// survey notes what errors and traces say of some messages. It returns their device, or else the one given.
func (x *exchange) survey(messages []Message, device buffer.Device) buffer.Device {
	for i := range messages {
		m := &messages[i]
		if x.peer, x.tag, x.bytes = m.Peer, m.Tag, x.bytes+m.Buf.Size(); !m.Buf.OnHost() {
			device = m.Buf.Device()
		}
	}
	return device
}

func (x *exchange) hold(v buffer.View) []byte {
	b := v.Bytes()
	if s := shared.Hold(b); s != nil {
		x.held = append(x.held, s)
	}
	return b
}

func (x *exchange) Advance() (moved, done bool) {
	for x.finished < len(x.transfers) && x.transfers[x.finished].Done() {
		x.transfers[x.finished].Release()
		x.finished++
	}
	if done = x.finished == len(x.transfers); !done && x.closing && !x.underWay() {
		x.comm.engine.Defer(func() {
			if !x.request.Finished() && !x.underWay() {
				x.stop(ErrClosed)
			}
		})
	}
	return false, done
}

func (x *exchange) Awaited(ranks []int) []int {
	for _, t := range x.transfers[x.finished:] {
		if t.Waiting() {
			ranks = append(ranks, t.Rank())
		}
	}
	return ranks
}

// Cancel leaves the communicator usable where nothing is lost: for one receive, or for several that no message has
// matched. A receive that cannot be taken back is finished.
func (x *exchange) Cancel(ctx context.Context) {
	cause := cancellation(ctx, x.request.Awaited())
	switch {
	case x.comm.group.err() != nil:
	case x.receives != 1 || x.sends > 0:
		if x.sends > 0 || len(x.transfers)-x.finished < x.receives || !x.withdraw(cause) {
			x.comm.group.abort(cause)
		}
	case x.transfers[0].Withdraw():
		x.request.Finish(cause)
	}
}

// stop is Cancel for a communicator that is closing, where the parts that are complete do not matter.
func (x *exchange) stop(cause error) {
	if !x.withdraw(cause) {
		x.comm.group.abort(cause)
	}
}

// withdraw ends x if all that is left of it is receives that no message has matched. No peer knows of those.
func (x *exchange) withdraw(cause error) bool {
	rest := x.transfers[x.finished:]
	if slices.ContainsFunc(rest, func(t *p2p.Transfer) bool { return t.Matched() && !(t.Done() && cause == ErrClosed) }) {
		return false
	}
	for _, t := range rest {
		t.Withdraw()
	}
	x.request.Finish(cause)
	return true
}

// underWay reports whether a send, or a receive that has its message, is unfinished.
func (x *exchange) underWay() bool {
	return slices.ContainsFunc(x.transfers[x.finished:], func(t *p2p.Transfer) bool { return t.Matched() && !t.Done() })
}

func (x *exchange) Finish(cause error) error {
	c := x.comm
	for i, s := range x.held {
		s.Release()
		x.held[i] = nil
	}
	x.transfers, x.finished, x.held = x.transfers[:0], 0, x.held[:0]
	if c.instance.recorder != nil {
		c.recordExchange(x, cause != nil)
	}
	if cause == nil {
		return nil
	}
	if clear(x.transfers[:cap(x.transfers)]); c.group.err() != nil {
		c.group.reported = true
	}
	switch name := x.name(); name {
	case "Send":
		return callError(fmt.Sprintf("Send to rank %d, tag %d", x.peer, x.tag), 0, cause)
	case "Recv":
		return callError(fmt.Sprintf("Recv from rank %d, tag %d", x.peer, x.tag), 0, cause)
	default:
		return callError(name, 0, cause)
	}
}

func (x *exchange) name() string {
	if x.receives+x.sends != 1 {
		return "Exchange"
	}
	return [2]string{"Send", "Recv"}[x.receives]
}

func (x *exchange) communicator() *Comm { return x.comm }

// String describes the first part that is not complete.
func (x *exchange) String() string {
	name, env := "Send", x.transfers[x.finished].Envelope()
	if x.finished >= x.outgoing {
		name = "Recv"
	}
	return fmt.Sprintf("%s(%v, tag %d)", name, signatureFrom(env.Signature), env.Tag)
}

// Probe returns a rank from which a message with this tag has come that no receive has asked for, or -1.
func (c *Comm) Probe(tag int) (int, error) {
	c.engine.Lock()
	defer c.engine.Unlock()
	if c.usable() == nil {
		for rank, jobRank := range c.group.members {
			c.instance.worker.Drain(jobRank)
			if k := c.peers[jobRank]; k != nil && k.Has(uint64(tag)) {
				return rank, nil
			}
		}
		c.group.needAll() // the message may be one that an exited rank was to send
	}
	if err := c.usable(); err != nil {
		return -1, callError("Probe", 0, err)
	}
	return -1, nil
}
