package tcp

import (
	"errors"
	"net"
)

// Once a direction is striped, its bytes go to the link's connections in turn, so many to each. Both ends
// count them, so a stripe needs no header. One must fit in a socket's first buffers, or the connections
// would wait for each other.
//
// The first stripe is on the first connection, and covers what the receiver may have fetched ahead.
const (
	stripe      = 64 << 10
	firstStripe = maxBuffer
)

// A stripedStream is the connections of a link, as one stream.
type stripedStream struct {
	streams []stream
	in, out cursor
}

// A cursor is where one direction's next byte belongs.
type cursor struct {
	at, of int // the stream, and how many take turns; 0 until the direction is striped
	left   int // bytes of the stripe
}

// cut returns the part of p that is in the current stripe, if it begins skip bytes from here.
func (c *cursor) cut(p []byte, skip int) []byte {
	if c.of == 0 {
		return p
	}
	return p[:min(len(p), c.left-skip)]
}

// advance counts n bytes, and reports whether they ended a stripe.
func (c *cursor) advance(n int) bool {
	if c.left -= n; c.of == 0 || c.left > 0 {
		return false
	}
	c.at, c.left = (c.at+1)%c.of, stripe
	return true
}

func (b *stripedStream) Send(head, body []byte) (taken int, err error) {
	for {
		h := b.out.cut(head, 0)
		n, err := b.streams[b.out.at].Send(h, b.out.cut(body, len(h)))
		head, body, taken = head[min(n, len(head)):], body[max(n-len(head), 0):], taken+n
		if !b.out.advance(n) || len(head)+len(body) == 0 || taken >= maxCall {
			return taken, err
		}
	}
}

func (b *stripedStream) receive(p []byte) (got int, err error) {
	for {
		n, err := b.streams[b.in.at].receive(b.in.cut(p[got:], 0))
		if err != nil && got == 0 { // otherwise the next call meets it again
			return 0, err
		}
		if got += n; !b.in.advance(n) || got == len(p) || got >= maxCall {
			return got, nil
		}
	}
}

func (b *stripedStream) Close() (err error) {
	for _, s := range b.streams {
		err = errors.Join(err, s.Close())
	}
	return err
}

func (l *link) Add(conn net.Conn) (fd int, err error) {
	s, err := newStream(conn)
	if err != nil {
		return 0, err
	}
	l.streams = append(l.streams, s)
	return s.descriptor(), nil
}

func (l *link) Connections() int { return len(l.streams) }

func (l *link) StripeSends(over int) { l.out = cursor{of: over, left: firstStripe} }

func (l *link) StripeReceives(over int) {
	l.in = cursor{of: over, left: firstStripe}
	l.in.advance(l.to - l.from)
}
