// Package tcp links two ranks through a TCP connection, with or without TLS.
//
// A link makes non-blocking system calls on the caller's thread. A head and its body leave in one
// write, and a long body is read straight into its destination. A link can be striped over more connections.
package tcp

import (
	"crypto/tls"
	"net"

	"github.com/tutti/tutti/internal/transport"
)

// Transport makes TCP links.
type Transport struct{}

// Name returns "tcp".
func (Transport) Name() string { return "tcp" }

// Open makes a link over a socket, or over a TLS connection whose NetConn is a [Swapper].
func (Transport) Open(conn net.Conn, _ bool) (transport.Link, error) {
	l := new(link)
	if _, err := l.Add(conn); err != nil {
		return nil, err
	}
	return l, nil
}

func newStream(conn net.Conn) (stream, error) {
	if secure, ok := conn.(*tls.Conn); ok {
		return newSecureStream(secure)
	}
	return newSocket(conn)
}

// A stream moves bytes without blocking. Where there is no room or no data, it moves none.
type stream interface {
	Send(head, body []byte) (int, error)
	receive(p []byte) (int, error)
	descriptor() int
	Close() error
}

// The receive buffer starts small, since most links of a large job carry little, and grows to what a
// core's cache holds beside the data that it is reduced with.
const (
	minBuffer = 4 << 10
	maxBuffer = 256 << 10
)

// link adds a receive buffer to a stripedStream.
type link struct {
	stripedStream
	buf      []byte
	from, to int  // the unconsumed part of buf
	starved  bool // the last attempt to receive came up short
}

func (l *link) Peek(least, want int) ([]byte, error) {
	for l.to-l.from < least {
		// Fetching a little more than is wanted saves the system call for the next head or small body.
		want = min(max(want+transport.MaxHead, minBuffer), maxBuffer)
		rest := l.buf[l.from:l.to]
		if len(l.buf) < want {
			l.buf = make([]byte, min(max(want, 2*len(l.buf)), maxBuffer))
		}
		l.from, l.to = 0, copy(l.buf, rest)
		n, err := l.receive(l.buf[l.to:want])
		l.to += n
		if l.starved = n == 0; l.starved {
			return nil, err
		}
	}
	return l.buf[l.from:l.to], nil
}

func (l *link) Release(n int) { l.from += n }

func (l *link) Read(p []byte) (int, error) {
	if l.from < l.to {
		n := copy(p, l.buf[l.from:l.to])
		l.from += n
		return n, nil
	}
	n, err := l.receive(p)
	l.starved = n == 0
	return n, err
}

func (l *link) Arm(room bool) transport.Wakeup {
	w := transport.Wakeup{FD: l.streams[l.in.at].descriptor(), Write: room}
	if room && l.out.at != l.in.at {
		w.Write, w.Out = false, l.streams[l.out.at].descriptor()
	}
	return w
}

func (l *link) Ready(bool) bool {
	_, buffers := l.streams[0].(*secureStream)
	return !l.starved && (l.from < l.to || buffers)
}

func (l *link) Disarm(bool) {}
