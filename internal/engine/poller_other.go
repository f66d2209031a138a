//go:build !linux

package engine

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
	watched       map[*peer]transport.Wakeup
	fds           []unix.PollFd
	ranks, fired  []int
}

func newPoller() (*poller, error) {
	bell, clapper, err := os.Pipe()
	return &poller{bell: bell, clapper: clapper, watched: map[*peer]transport.Wakeup{}}, err
}

func (p *poller) watch(peer *peer, w transport.Wakeup) error {
	p.watched[peer] = w
	return nil
}

func (p *poller) forget(peer *peer) { delete(p.watched, peer) }

func (p *poller) prepare(limit time.Duration) {
	if p.rung {
		_, _ = p.bell.Read(make([]byte, 1))
	}
	p.limit, p.rung, p.fds, p.ranks = limit, false, p.fds[:0], p.ranks[:0]
	for peer, w := range p.watched {
		fd := unix.PollFd{Fd: int32(w.FD), Events: unix.POLLIN}
		if w.Write {
			fd.Events |= unix.POLLOUT
		}
		p.fds, p.ranks = append(p.fds, fd), append(p.ranks, peer.rank)
		if w.Out != 0 {
			p.fds, p.ranks = append(p.fds, unix.PollFd{Fd: int32(w.Out), Events: unix.POLLOUT}), append(p.ranks, peer.rank)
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

func (p *poller) wait() []int {
	_, _ = unix.Poll(p.fds, int(p.limit.Milliseconds())) // an interrupted sleep is only a short one
	p.fired = p.fired[:0]
	for i, rank := range p.ranks {
		if p.fds[i].Revents != 0 {
			p.fired = append(p.fired, rank)
		}
	}
	return p.fired
}

func (p *poller) close() error { return errors.Join(p.bell.Close(), p.clapper.Close()) }
