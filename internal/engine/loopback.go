package engine

import (
	"bytes"

	"github.com/tutti/tutti/internal/transport"
)

// loopback is a rank's link to itself. Both ends are used under the engine's lock, so it never has
// to wake anybody.
type loopback struct{ pending bytes.Buffer }

const loopbackSize = 128 << 10

func (l *loopback) Send(head, body []byte) (int, error) {
	if l.pending.Len() >= loopbackSize {
		return 0, nil
	}
	body = body[:min(len(body), loopbackSize)]
	l.pending.Write(head)
	l.pending.Write(body)
	return len(head) + len(body), nil
}

func (l *loopback) Peek(int, int) ([]byte, error) { return l.pending.Bytes(), nil }
func (l *loopback) Release(n int)                 { l.pending.Next(n) }
func (l *loopback) Disarm(bool)                   {}
func (l *loopback) Close() error                  { return nil }

func (l *loopback) Arm(room bool) (transport.Wakeup, bool) {
	return transport.Wakeup{FD: -1}, room || l.pending.Len() > 0
}
