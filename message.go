package tutti

import (
	"context"

	"github.com/tutti/tutti/internal/engine"
)

// Send sends buf to a rank, which may be this one. It may wait for the matching Recv. Messages to one
// rank with one tag arrive in order. A tag is any number that is not negative.
func (c *Comm) Send(ctx context.Context, buf Buffer, to, tag int) error {
	m := [1]engine.Message{{Buf: buf.view, Peer: to, Tag: tag}}
	if err := c.checkMessage(ctx, &m[0], "to"); err != nil {
		return inCall("Send", err)
	}
	if fit, err := c.inner().TrySend(ctx, buf.view, to, tag); fit {
		return err
	}
	return c.inner().Exchange(ctx, nil, m[:])
}

// Recv receives the next message with a tag from a rank. One of another length or type than buf is a
// [*MismatchError]. If ctx ends, nothing is lost and the communicator stays usable: either the message is left
// to the next Recv and buf is undefined, or it was being copied straight into buf and Recv finishes that.
func (c *Comm) Recv(ctx context.Context, buf Buffer, from, tag int) error {
	m := [1]engine.Message{{Buf: buf.view, Peer: from, Tag: tag}}
	if err := c.checkMessage(ctx, &m[0], "from"); err != nil {
		return inCall("Recv", err)
	}
	if fit, err := c.inner().TryRecv(ctx, buf.view, from, tag); fit {
		return err
	}
	return c.inner().Exchange(ctx, m[:], nil)
}

// A Message is one send or receive of a [Comm.Exchange].
type Message struct {
	Buf  Buffer
	Peer int // the rank at the other end
	Tag  int
}

func (m *Message) inner() engine.Message {
	return engine.Message{Buf: m.Buf.view, Peer: m.Peer, Tag: m.Tag}
}

// Exchange does all of recvs and sends at once, so it cannot deadlock, whatever their order and size. Their
// other ends may be Send, Recv or Exchange.
func (c *Comm) Exchange(ctx context.Context, recvs, sends []Message) error {
	if len(recvs) == 1 && len(sends) == 1 { // the common case, without the lists
		pair := [2]engine.Message{recvs[0].inner(), sends[0].inner()}
		in, out := pair[0].Buf, pair[1].Buf
		if c.checkMessage(ctx, &pair[0], "") == nil && c.checkMessage(ctx, &pair[1], "") == nil && in.OnHost() == out.OnHost() && !in.Overlaps(out) {
			return c.inner().Exchange(ctx, pair[:1], pair[1:])
		}
	}
	l := getLists()
	defer l.put()
	for _, m := range recvs {
		l.recvs = append(l.recvs, m.inner())
	}
	for _, m := range sends {
		l.sends = append(l.sends, m.inner())
	}
	if err := l.checkExchange(ctx, c); err != nil {
		return inCall("Exchange", err)
	}
	return c.inner().Exchange(ctx, l.recvs, l.sends)
}
