package tutti

import (
	"context"
	"slices"

	"github.com/tutti/tutti/internal/comm"
)

// Send sends buf to a rank, which may be this one. It may wait for the matching Recv. Messages to one
// rank with one tag arrive in order. A tag is any number that is not negative.
//
// A rank holds up to 4 MiB of unexpected messages from each peer, so where two ranks send to each other, use
// [Comm.Exchange]. If ctx ends while the message is under way, the communicator fails.
func (c *Comm) Send(ctx context.Context, buf Buffer, to, tag int) error {
	var m [1]comm.Message // a literal would be made elsewhere, and copied
	m[0].Buf, m[0].Peer, m[0].Tag = buf.view, to, tag
	if c == nil || ctx == nil || !c.inner.Valid(&m[0]) {
		return inCall("Send", c.checkMessage(ctx, &m[0], "to"))
	}
	return c.told(c.inner.Exchange(ctx, nil, m[:]))
}

// Recv receives the next message with a tag from a rank. One of another length or type than buf is a
// [*MismatchError]. If ctx ends, nothing is lost and the communicator stays usable: either the message is left
// to the next Recv and buf is undefined, or it was being copied straight into buf and Recv finishes that,
// which a frozen sender can delay by TUTTI_TIMEOUT.
func (c *Comm) Recv(ctx context.Context, buf Buffer, from, tag int) error {
	var m [1]comm.Message
	m[0].Buf, m[0].Peer, m[0].Tag = buf.view, from, tag
	if c == nil || ctx == nil || !c.inner.Valid(&m[0]) {
		return inCall("Recv", c.checkMessage(ctx, &m[0], "from"))
	}
	return c.told(c.inner.Exchange(ctx, m[:], nil))
}

func (c *Comm) checkMessage(ctx context.Context, m *comm.Message, peerName string) error {
	if err := c.checkCall(ctx); err != nil {
		return err
	}
	return c.inner.CheckMessage(m, peerName)
}

// A Message is one send or receive of a [Comm.Exchange].
type Message struct {
	Buf  Buffer
	Peer int // the rank at the other end
	Tag  int
}

// Exchange does all of recvs and sends at once, so it cannot deadlock, whatever their order and size. Their
// other ends may be Send, Recv or Exchange. Cancelling an Exchange of several messages fails the communicator.
func (c *Comm) Exchange(ctx context.Context, recvs, sends []Message) error {
	if err := c.checkCall(ctx); err != nil {
		return inCall("Exchange", err)
	}
	l := messageLists.get()
	defer messageLists.put(l)
	*l = slices.Grow(*l, len(recvs)+len(sends))
	for _, side := range [2][]Message{recvs, sends} {
		for i := range side {
			*l = append(*l, comm.Message{Buf: side[i].Buf.view, Peer: side[i].Peer, Tag: side[i].Tag})
		}
	}
	in, out := (*l)[:len(recvs)], (*l)[len(recvs):]
	if err := c.inner.CheckExchange(in, out); err != nil {
		return err
	}
	return c.told(c.inner.Exchange(ctx, in, out))
}
