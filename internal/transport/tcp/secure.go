package tcp

import (
	"crypto/tls"
	"fmt"
	"net"
	"os"
)

// A Swapper is a connection that passes everything on to another, which can be replaced.
type Swapper interface {
	// Swap replaces the inner connection, and returns the old one.
	Swap(net.Conn) net.Conn
}

const (
	maxRecord = 16 << 10  // the plain bytes of one TLS record
	maxBatch  = 256 << 10 // the plain bytes that are encrypted for one write
)

// secureStream runs TLS over a socket without blocking. crypto/tls survives a read that times out,
// but not a write, so records are collected in memory and written from there.
type secureStream struct {
	*socket
	conn   *tls.Conn
	wire   *wire
	joined []byte // a head and the start of its body, to share one record
	sent   int    // the bytes of wire.records that the socket has taken
	plain  int    // the caller's bytes that wire.records stand for
}

func newSecureStream(conn *tls.Conn) (*secureStream, error) {
	swapper, ok := conn.NetConn().(Swapper)
	if !ok {
		return nil, fmt.Errorf("TLS runs over a %T, which cannot be made non-blocking", conn.NetConn())
	}
	w := &wire{}
	w.Conn = swapper.Swap(w)
	var err error
	if w.socket, err = newSocket(w.Conn); err != nil {
		swapper.Swap(w.Conn)
		return nil, err
	}
	return &secureStream{socket: w.socket, conn: conn, wire: w}, nil
}

// Send counts bytes as taken only when their records have left, as transport.Link demands.
func (s *secureStream) Send(head, body []byte) (int, error) {
	if s.plain == 0 {
		body = body[:min(len(body), maxBatch)]
		first := min(len(body), maxRecord-len(head))
		s.joined = append(append(s.joined[:0], head...), body[:first]...)
		for _, part := range [][]byte{s.joined, body[first:]} {
			if _, err := s.conn.Write(part); err != nil {
				return 0, err
			}
		}
		s.plain = len(head) + len(body)
	}
	n, err := s.socket.Send(nil, s.wire.records[s.sent:])
	if s.sent += n; s.sent < len(s.wire.records) {
		return 0, err
	}
	n = s.plain
	s.wire.records, s.sent, s.plain = s.wire.records[:0], 0, 0
	return n, nil
}

func (s *secureStream) receive(p []byte) (int, error) {
	n, err := s.conn.Read(p)
	if n > 0 || err == os.ErrDeadlineExceeded {
		return n, nil
	}
	return 0, err
}

// wire is what crypto/tls takes for the network.
type wire struct {
	net.Conn // closed; it still knows the addresses
	socket   *socket
	records  []byte
}

func (w *wire) Read(p []byte) (int, error) {
	n, err := w.socket.receive(p)
	if n == 0 && err == nil {
		err = os.ErrDeadlineExceeded
	}
	return n, err
}

func (w *wire) Write(p []byte) (int, error) {
	w.records = append(w.records, p...)
	return len(p), nil
}
