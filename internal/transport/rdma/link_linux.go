package rdma

import (
	"cmp"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/transport"
	"github.com/tutti/tutti/internal/transport/rdma/verbs"
)

// A link implements transport.Link, Prefetcher and Diagnoser. All its completions come to one queue.
type link struct {
	card    *card
	cq      *verbs.CQ
	ring    ring
	direct  direct
	reading reading
	control control
	wakeup  int   // an epoll set of the queue's events, the card's, and control's eventFD
	err     error // final
}

// newLink makes one end, which is not yet connected. On failure it leaves nothing open.
func newLink(t *Transport, here, there endpoint) (_ *link, err error) {
	c := here.port.card
	l := &link{card: c, wakeup: -1}
	l.ring.cells = min(here.Cells, there.Cells)
	maxMessage := min(here.MaxMessage, there.MaxMessage) / cellSize * cellSize
	l.ring.maxPiece = min(l.ring.cells/4*cellSize, maxMessage)
	l.reading.chunk = min(maxRead, maxMessage)
	l.direct = direct{loop: here.path(here, t), exports: map[uint64]export{}, warn: t.Warn}
	l.control.path, l.control.eventFD = here.path(there, t), -1
	if l.ring.cells < minCells || maxMessage <= 0 || l.control.path.Reads < 1 {
		return nil, fmt.Errorf("the queues or messages of %v or %v are too small; name other devices in TUTTI_RDMA_DEVICE", here, there)
	}
	if err := l.allocate(); err != nil {
		return nil, errors.Join(explain(err), l.Close())
	}
	return l, nil
}

func (l *link) allocate() (err error) {
	r := &l.ring
	if l.cq, err = l.card.NewCQ(2*r.depth() + 2*maxReads); err != nil {
		return err
	}
	shape := verbs.Shape{Sends: r.depth(), Receives: r.depth(), Inline: maxInline, Access: verbs.RemoteWrite}
	if r.qp, err = l.card.NewQP(l.cq, l.control.path, shape); err != nil {
		return err
	}
	if l.reading.readers, err = l.newReaders(); err != nil {
		return err
	}
	if l.control.responders, err = l.newResponders(); err != nil {
		return err
	}
	if err := r.qp.PostReceives(r.depth()); err != nil {
		return err
	}
	r.pieces = make([]piece, r.cells)
	return l.openWakeup()
}

func (l *link) openWakeup() (err error) {
	if l.control.eventFD, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK); err != nil {
		return err
	}
	if l.wakeup, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return err
	}
	for _, fd := range []int{l.cq.FD(), l.card.EventFD(), l.control.eventFD} {
		err = errors.Join(err, unix.EpollCtl(l.wakeup, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN}))
	}
	return err
}

// poll handles all completions that are there.
func (l *link) poll() {
	ended := l.control.ended.Load() // first, so that what arrived before the end is still delivered
	for more := l.err == nil; more; {
		done, err := l.cq.Poll()
		l.fail(err)
		for i := range done {
			l.complete(&done[i])
		}
		more = len(done) == cap(done) && len(done) > 0
	}
	if ended != nil {
		l.fail(*ended)
	}
	l.fail(l.card.Fatal())
	l.noteWithdrawn()
	l.returnCredit()
}

func (l *link) complete(c *verbs.Completion) {
	switch kind, high, low := splitID(c.ID); {
	case l.err != nil:
	case kind == kindRead:
		l.onRead(c.Status, high, low)
	case c.Status != verbs.Success:
		l.fail(l.statusError(c.Status))
	case kind == kindWrite:
		l.ring.onWritten(high, low)
	default:
		l.fail(l.ring.onReceived(c))
	}
}

func (l *link) statusError(s verbs.Status) error {
	if err := l.Diagnose(); err != nil {
		return err
	} else if s == verbs.RetriesExceeded {
		return fmt.Errorf("RDMA on %s: the peer's card does not answer (%v)", l.card.Name, s)
	}
	return fmt.Errorf("RDMA on %s: %v", l.card.Name, s)
}

func (l *link) Diagnose() error { return l.card.Fault(l.control.path.Port) }

// fail records the link's first error, if err is one.
func (l *link) fail(err error) { l.err = cmp.Or(l.err, err) }

func (l *link) returnCredit() {
	if l.err == nil {
		l.fail(l.ring.returnCredit())
	}
}

func (l *link) Send(head, body []byte) (n int, err error) {
	if (l.ring.room()-1)*cellSize < len(body) || l.control.ended.Load() != nil {
		l.poll()
	}
	for l.err == nil && len(head)+len(body) > 0 && l.ring.room() > 0 {
		taken, err := l.ring.write(head, body)
		l.fail(err)
		n += len(head) + taken
		head, body = nil, body[taken:]
	}
	return n, l.err
}

func (l *link) Peek(least, _ int) ([]byte, error) {
	p := l.ring.peek()
	if p == nil {
		l.poll()
		if p = l.ring.peek(); p == nil {
			return nil, l.err
		}
	}
	if len(p) < least {
		return nil, transport.ErrCorrupt
	}
	return p, nil
}

func (l *link) Release(n int) {
	l.ring.release(n)
	l.returnCredit()
}

func (l *link) Arm(bool) transport.Wakeup {
	l.fail(l.cq.Notify())
	return transport.Wakeup{FD: l.wakeup}
}

func (l *link) Ready(room bool) bool {
	l.poll()
	return l.err != nil || l.ring.peek() != nil || room && l.ring.room() > 0 || l.getReady()
}

func (l *link) Disarm(fired bool) {
	if !fired {
		return
	}
	completed := false
	for l.cq.TakeEvent() {
		completed = true
	}
	if !completed {
		l.card.TakeEvents()
	}
	var count [8]byte
	_, _ = unix.Read(l.control.eventFD, count[:]) // it may not have been signalled
}

// Close stops the connections before it gives back any memory.
func (l *link) Close() error {
	err := errors.Join(l.control.close(), l.ring.qp.Close(), l.reading.close(), l.closeDirect(), l.cq.Close(), l.ring.close())
	if l.wakeup >= 0 {
		err = errors.Join(err, unix.Close(l.wakeup))
	}
	return err
}
