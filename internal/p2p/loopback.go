package p2p

import "github.com/tutti/tutti/internal/transport"

// loopback is a rank's link to itself. Both ends are used under the engine's lock, so it never has to wake anybody.
type loopback struct {
	bytes []byte
	read  int // of those
}

const loopbackSize = 128 << 10

func (l *loopback) Send(head, body []byte) (int, error) {
	if len(l.bytes) >= loopbackSize {
		return 0, nil
	}
	body = body[:min(len(body), loopbackSize)]
	l.bytes = append(append(l.bytes, head...), body...)
	return len(head) + len(body), nil
}

func (l *loopback) Release(n int) {
	if l.read += n; l.read == len(l.bytes) {
		l.bytes, l.read = l.bytes[:0], 0
	}
}

func (l *loopback) Peek(int, int) ([]byte, error) { return l.bytes[l.read:], nil }
func (l *loopback) Arm(bool) transport.Wakeup     { return transport.Wakeup{FD: -1} }
func (l *loopback) Ready(room bool) bool          { return room || len(l.bytes) > 0 }
func (l *loopback) Disarm(bool)                   {}
func (l *loopback) Close() error                  { return nil }
