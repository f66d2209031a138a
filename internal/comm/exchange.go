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
	err := x.start(ctx, c, recvs, sends)
	if len(x.transfers) > 0 {
		x.describe(c, recvs, sends)
		err = c.group.scope.Do(ctx, &x.request, x)
	} else if err != nil || len(x.held) > 0 || c.instance.recorder != nil {
		x.describe(c, recvs, sends)
		err = x.Finish(err)
	}
	c.instance.exchanges.Put(x)
	return err
}

// StartExchange begins an Exchange of host memory, on this goroutine. Close waits for its sends.
func (c *Comm) StartExchange(recvs, sends []Message) *progress.Request {
	c.engine.Lock()
	defer c.engine.Unlock()
	ctx, x := context.Background(), &exchange{started: true}
	x.describe(c, recvs, sends)
	if err := x.start(ctx, c, recvs, sends); err != nil {
		return progress.Refused(x.Finish(err))
	}
	c.group.scope.Start(ctx, &x.request, x)
	return &x.request
}

// start posts the messages. It leaves no transfers if they are all complete, or if there is an error.
func (x *exchange) start(ctx context.Context, c *Comm, recvs, sends []Message) error {
	if c.instance.recorder != nil {
		x.began = time.Now()
	}
	if err := c.usable(); err != nil {
		return err
	}
	if ctx.Err() != nil {
		return cancellation(ctx, nil)
	}
	if !onHost(recvs) || !onHost(sends) {
		return c.exchangeOnDevice(ctx, recvs, sends)
	}
	for i := range sends {
		m := &sends[i]
		env, src := m.envelope(0), m.Buf.Bytes()
		x.keep(shared.Hold(src))
		if t := c.peer(m.Peer).Send(&env, src, 0, &x.request); t != nil {
			x.transfers = append(x.transfers, t)
		}
	}
	x.outgoing = len(x.transfers)
	for i := range recvs {
		m := &recvs[i]
		k, env, dst, use := c.peer(m.Peer), m.envelope(0), m.Buf.Bytes(), p2p.Use(0)
		if x.keep(shared.Hold(dst)); k.RecvInline(&env, dst, len(x.transfers) == 0) {
			continue
		} else if c.instance.worker.Outgrows(len(dst)) {
			use = p2p.Large
		}
		x.transfers = append(x.transfers, k.Recv(&env, dst, len(dst), use, &x.request))
	}
	return nil
}

func onHost(messages []Message) bool {
	for i := range messages {
		if !messages[i].Buf.OnHost() {
			return false
		}
	}
	return true
}

// exchangeOnDevice gives the lock up meanwhile.
func (c *Comm) exchangeOnDevice(ctx context.Context, recvs, sends []Message) error {
	c.engine.Unlock()
	defer c.engine.Lock()
	all := slices.Concat(recvs, sends)
	device := all[slices.IndexFunc(all, func(m Message) bool { return !m.Buf.OnHost() })].Buf.Device()
	return device.(Device).Exchange(ctx, c, slices.Clip(all[:len(recvs)]), all[len(recvs):])
}

// describe notes what waits, errors and traces say of x.
func (x *exchange) describe(c *Comm, recvs, sends []Message) {
	x.comm, x.receives, x.sends, x.bytes = c, len(recvs), len(sends), 0
	for _, messages := range [2][]Message{sends, recvs} {
		for i := range messages {
			m := &messages[i]
			x.peer, x.tag, x.bytes = m.Peer, m.Tag, x.bytes+m.Buf.Size()
		}
	}
}

// keep takes over the hold on a segment, if there is one.
func (x *exchange) keep(s *shared.Segment) {
	if s != nil {
		x.held = append(x.held, s)
	}
}

func (x *exchange) Advance() (moved, done bool) {
	for x.finished < len(x.transfers) && x.transfers[x.finished].Done() {
		x.transfers[x.finished].Release()
		x.transfers[x.finished] = nil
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

func (x *exchange) Passive() bool {
	return !slices.ContainsFunc(x.transfers[x.finished:], func(t *p2p.Transfer) bool { return !t.Passive() })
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

func (x *exchange) Remind()             { x.comm.remind() }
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
