//go:build !linux

package progress

import (
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/transport"
)

// A poller lets the driver sleep in poll(2) until a link stirs. Only wait is called without the
// engine's lock.
type poller struct {
	bell, clapper *os.File // a pipe, for interrupt
	rung          bool
	limit         time.Duration
	watched       map[*Source]transport.Wakeup
	fds           []unix.PollFd
	ids, fired    []int32
}

func newPoller() (*poller, error) {
	bell, clapper, err := os.Pipe()
	return &poller{bell: bell, clapper: clapper, watched: map[*Source]transport.Wakeup{}}, err
}

func (p *poller) watch(s *Source, w transport.Wakeup) error {
	p.watched[s] = w
	return nil
}

func (p *poller) forget(s *Source) { delete(p.watched, s) }

func (p *poller) prepare(limit time.Duration) {
	if p.rung {
		_, _ = p.bell.Read(make([]byte, 1))
	}
	p.limit, p.rung, p.fds, p.ids = limit, false, p.fds[:0], p.ids[:0]
	for s, w := range p.watched {
		fd := unix.PollFd{Fd: int32(w.FD), Events: unix.POLLIN}
		if w.Write {
			fd.Events |= unix.POLLOUT
		}
		p.fds, p.ids = append(p.fds, fd), append(p.ids, s.id)
		if w.Out != 0 {
			p.fds, p.ids = append(p.fds, unix.PollFd{Fd: int32(w.Out), Events: unix.POLLOUT}), append(p.ids, s.id)
		}
	}
	p.fds = append(p.fds, unix.PollFd{Fd: int32(p.bell.Fd()), Events: unix.POLLIN})
}

func (p *poller) interrupt() {
	if !p.rung {
		p.rung = true
		_, _ = p.clapper.Write([]byte{0})
	}
}

func (p *poller) wait() []int32 {
	_, _ = unix.Poll(p.fds, int(p.limit.Milliseconds())) // an interrupted sleep is only a short one
	p.fired = p.fired[:0]
	for i, id := range p.ids {
		if p.fds[i].Revents != 0 {
			p.fired = append(p.fired, id)
		}
	}
	return p.fired
}

func (p *poller) close() error { return errors.Join(p.bell.Close(), p.clapper.Close()) }
