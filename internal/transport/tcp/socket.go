package tcp

import (
	"io"
	"net"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/transport"
)

// maxCall bounds the bytes of one system call, during which the goroutine cannot be preempted and the
// other direction waits.
const maxCall = 1 << 20

// socket is a stream in the clear.
type socket struct{ fd int }

func newSocket(conn net.Conn) (*socket, error) {
	fd, err := transport.Detach(conn)
	return &socket{fd}, err
}

func (s *socket) Send(head, body []byte) (int, error) {
	n, err := write(s.fd, head, body[:min(len(body), maxCall)])
	if err != nil {
		return 0, final(err)
	}
	return n, nil
}

func (s *socket) receive(p []byte) (int, error) {
	n, err := read(s.fd, p[:min(len(p), maxCall)])
	switch {
	case err != nil:
		return 0, final(err)
	case n == 0:
		return 0, io.EOF
	}
	return n, nil
}

// final returns err, unless it only says to try again.
func final(err error) error {
	if err == unix.EAGAIN || err == unix.EINTR {
		return nil
	}
	return err
}

func (s *socket) descriptor() int { return s.fd }
func (s *socket) Close() error    { return unix.Close(s.fd) }
