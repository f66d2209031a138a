package progress

import (
	"fmt"
	"os"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/transport"
)

// A poller lets the driver sleep until a link stirs. It is an epoll set that Go's own poller watches, so
// a sleeping driver holds no thread. Each entry fires once, and is armed again only before a sleep, so
// traffic wakes nobody while the driver spins.
//
// Only wait is called without the engine's lock.
type poller struct {
	fd      int
	file    *os.File
	raw     syscall.RawConn
	collect func(fd uintptr) bool
	events  [64]unix.EpollEvent
	fired   []int32
}

func newPoller() (*poller, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("creating an epoll set: %w", err)
	}
	err = unix.SetNonblock(fd, true)
	p := &poller{fd: fd, file: os.NewFile(uintptr(fd), "epoll")}
	if err == nil {
		p.raw, err = p.file.SyscallConn()
	}
	if err != nil {
		p.file.Close()
		return nil, err
	}
	p.collect = func(uintptr) bool {
		n, _ := unix.EpollWait(p.fd, p.events[:], 0)
		for _, event := range p.events[:max(n, 0)] {
			p.fired = append(p.fired, event.Fd)
		}
		return n != 0
	}
	return p, nil
}

// watch has the next wait end when w is ready.
func (p *poller) watch(s *Source, w transport.Wakeup) error {
	if w.FD < 0 || s.polled && s.armed == w {
		return nil
	}
	events := uint32(unix.EPOLLIN)
	if w.Write {
		events |= unix.EPOLLOUT
	}
	err := p.arm(s, w.FD, events)
	if err == nil && w.Out != 0 {
		err = p.arm(s, w.Out, unix.EPOLLOUT)
	}
	s.armed, s.polled = w, err == nil
	return err
}

func (p *poller) arm(s *Source, fd int, events uint32) error {
	event := unix.EpollEvent{Events: events | unix.EPOLLONESHOT, Fd: s.id}
	if slices.Contains(s.fds, fd) {
		return unix.EpollCtl(p.fd, unix.EPOLL_CTL_MOD, fd, &event)
	}
	s.fds = append(s.fds, fd)
	return unix.EpollCtl(p.fd, unix.EPOLL_CTL_ADD, fd, &event)
}

func (p *poller) forget(s *Source) {
	for _, fd := range s.fds {
		_ = unix.EpollCtl(p.fd, unix.EPOLL_CTL_DEL, fd, nil)
	}
	s.fds, s.polled = nil, false
}

// prepare sets how long the next wait may last.
func (p *poller) prepare(limit time.Duration) { _ = p.file.SetReadDeadline(time.Now().Add(limit)) }

// interrupt ends the wait that has been prepared.
func (p *poller) interrupt() { _ = p.file.SetReadDeadline(time.Unix(1, 0)) }

// wait returns the ids of the sources that fired.
func (p *poller) wait() []int32 {
	p.fired = p.fired[:0]
	_ = p.raw.Read(p.collect) // the only error is the deadline
	return p.fired
}

func (p *poller) close() error { return p.file.Close() }
