package client

import (
	"cmp"
	"container/heap"
	"errors"
	"fmt"

	"github.com/tutti/tutti/internal/fault"
	"github.com/tutti/tutti/internal/kv/protocol"
)

// A channel is one Conn to a server, with the requests that are on it. The engine's lock guards it.
//
// It offers the Conn one request at a time, the most urgent first. A request stays in sent until it has its answer.
type channel struct {
	link   *link
	server int
	conn   *protocol.Conn
	queue  queue
	sent   map[uint64]*request
	cause  error         // of its end
	ended  chan struct{} // closed after that
}

// A queue is a heap of requests.
type queue []*request

func (q queue) Len() int { return len(q) }
func (q queue) Less(i, j int) bool {
	return cmp.Or(cmp.Compare(q[j].priority, q[i].priority), cmp.Compare(q[i].ID, q[j].ID)) < 0
}
func (q queue) Swap(i, j int) { q[i], q[j] = q[j], q[i] }
func (q *queue) Push(r any)   { *q = append(*q, r.(*request)) }
func (q *queue) Pop() any {
	last := len(*q) - 1
	r := (*q)[last]
	(*q)[last], *q = nil, (*q)[:last]
	return r
}

func (l *link) newChannel(server int, conn *protocol.Conn) *channel {
	c := &channel{link: l, server: server, conn: conn, sent: map[uint64]*request{}, ended: make(chan struct{})}
	r := l.remote
	r.engine.Lock()
	defer r.engine.Unlock()
	r.channels[c] = true
	conn.Start(r.engine, c, &r.running)
	return c
}

func (c *channel) String() string { return c.link.remote.name(c.server) }

// close ends c, and waits for that. It takes the lock.
func (c *channel) close(cause error) {
	e := c.link.remote.engine
	e.Lock()
	c.conn.Close(cause)
	e.Unlock()
	<-c.ended
}

func (c *channel) enqueue(r *request) {
	if !c.link.remote.channels[c] {
		r.finish(errRestarted)
		return
	}
	heap.Push(&c.queue, r)
	c.conn.Expect()
	c.send()
}

func (c *channel) send() {
	for len(c.queue) > 0 && c.conn.Idle() && c.conn.Open() {
		r := heap.Pop(&c.queue).(*request)
		c.sent[r.ID] = r
		c.conn.Send(&r.Message, protocol.Lent)
	}
}

// probe is for each tick at which the store waits.
func (c *channel) probe() {
	if len(c.sent) == 0 {
		return
	}
	if err := c.conn.Probe(); err != nil {
		c.cause = err
		c.conn.Close(protocol.Rerouted)
	}
}

// Place is part of protocol.Handler, as are the next four. The answer may overwrite the gradient, but by then the
// push is safe: if it is sent again after all, it will be passed over.
func (c *channel) Place(h *protocol.Head) (data, ids []byte, err error) {
	r, size := c.sent[h.ID], int(h.Sizes[0])
	if r == nil || h.Sizes[1] > 0 {
		return nil, nil, errors.New("answered a request that was not made")
	}
	if c.link.channel == c {
		c.link.acknowledge(r, h)
	}
	if h.Status >= protocol.Refused || !r.Verb.ForData() {
		return make([]byte, size), nil, nil
	} else if size != len(r.answer) {
		return nil, nil, fmt.Errorf("answered with %d bytes, not %d", size, len(r.answer))
	}
	return r.answer, nil, nil
}

func (c *channel) Handle(m *protocol.Message) error {
	r := c.sent[m.ID]
	delete(c.sent, m.ID)
	r.status, r.number = m.Status, m.Number
	switch comm := c.link.remote.comm; {
	case m.Status < protocol.Refused:
		r.answer = m.Data
		r.finish(nil)
	case m.Status == protocol.Refused:
		r.finish(refusal{fmt.Errorf("%v: %s", c, m.Data)})
	case m.Status == protocol.Lost && int(m.Rank) < comm.Size():
		member := c.link.remote.members[m.Rank]
		r.finish(&fault.PeerError{Rank: int(m.Rank), Host: member.Host, Pid: member.Pid, Err: errors.New(string(m.Data))})
	default:
		r.finish(fmt.Errorf("%v: %s", c, m.Data))
	}
	return nil
}

func (c *channel) Full() bool { return false }

func (c *channel) Turn() (busy bool) {
	c.send()
	return len(c.sent) > 0
}

func (c *channel) Closed(cause error) {
	l := c.link
	delete(l.remote.channels, c)
	current := l.channel == c
	if c.cause = cmp.Or(c.cause, cause); current {
		l.channel = nil
		l.remote.restarts.Add(1)
	}
	for _, r := range c.sent {
		c.queue = append(c.queue, r)
	}
	for _, r := range c.queue {
		if current && r.Verb.Repeatable() {
			l.enqueue(r)
		} else {
			r.finish(errRestarted)
		}
	}
	c.sent, c.queue = nil, nil
	close(c.ended)
}
