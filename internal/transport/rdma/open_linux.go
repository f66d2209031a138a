package rdma

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"github.com/tutti/tutti/internal/transport"
)

// Open agrees with the peer on a pair of ports, connects them, and proves that they reach each other.
// If RDMA cannot be used, the error is an [*UnusableError].
func (t *Transport) Open(conn net.Conn, dialer bool) (transport.Link, error) {
	problem := t.open()
	theirs, err := step(conn, controlMessage{Endpoints: t.endpoints}, problem)
	if err != nil {
		return nil, err
	}
	sides, me := [2][]endpoint{t.endpoints, theirs.Endpoints}, 0
	if !dialer {
		sides, me = [2][]endpoint{theirs.Endpoints, t.endpoints}, 1
	}
	var first error
	for _, p := range pairs(sides[0], sides[1]) {
		l, err := t.attempt(conn, p[me], p[1-me])
		if err == nil {
			_ = conn.SetDeadline(time.Time{}) // fails only if it is closed, which listen finds
			l.listen(conn)
			return l, nil
		}
		if _, ok := errors.AsType[*UnusableError](err); !ok {
			return nil, err
		}
		first = cmp.Or(first, err)
	}
	if first != nil {
		return nil, first
	}
	return nil, &UnusableError{fmt.Sprintf("the two ranks' ports are on different networks or partitions (%v and %v); name others in TUTTI_RDMA_DEVICE",
		t.endpoints, theirs.Endpoints)}
}

// step exchanges a control message with the peer. If either end has a problem, both get an *UnusableError.
func step(conn net.Conn, mine controlMessage, problem error) (controlMessage, error) {
	if problem != nil {
		host, _ := os.Hostname() // the message can do without
		mine = controlMessage{Problem: fmt.Sprintf("on host %s, %v", host, problem)}
	}
	if err := writeControl(conn, mine); err != nil {
		return controlMessage{}, err
	}
	theirs, err := readControl(conn)
	switch {
	case err != nil:
	case problem != nil:
		err = &UnusableError{mine.Problem}
	case theirs.Problem != "":
		err = &UnusableError{theirs.Problem}
	}
	return theirs, err
}

// attempt makes a link between two endpoints, in step with the peer.
func (t *Transport) attempt(conn net.Conn, here, there endpoint) (_ *link, err error) {
	l, problem := newLink(t, here, there)
	if problem != nil {
		_, err := step(conn, controlMessage{}, problem)
		return nil, err
	}
	defer func() {
		if err != nil {
			_ = l.Close()
		}
	}()
	l.ring.ringMemory, problem = newRingMemory(l.card, l.ring.cells)
	mine := controlMessage{Ring: l.ring.qp.Address, Reader: &l.direct.reader.Address, Responder: &l.control.responder.Address}
	if problem == nil {
		mine.Place = l.ring.place()
	}
	theirs, err := step(conn, mine, problem)
	if err != nil {
		return nil, err
	}
	unreachable := func(err error) error {
		if err == nil {
			return nil
		}
		return fmt.Errorf("%v cannot reach %v (%w); check the network with ib_write_bw, or name other ports in TUTTI_RDMA_DEVICE", here, there, err)
	}
	if _, err := step(conn, controlMessage{}, unreachable(l.connect(theirs))); err != nil {
		return nil, err
	}
	_, err = step(conn, controlMessage{}, unreachable(l.verifyPath()))
	return l, err
}

func (l *link) connect(theirs controlMessage) error {
	if theirs.Reader == nil || theirs.Responder == nil {
		return errors.New("the peer named too few connections")
	}
	l.ring.peer = theirs.Place
	path := l.control.path
	if err := l.ring.qp.Connect(path, theirs.Ring); err != nil {
		return err
	}
	return cmp.Or(l.direct.reader.Connect(path, *theirs.Responder), l.control.responder.Connect(path, *theirs.Reader))
}

// verifyLimit lets the card send a write three times.
const verifyLimit = 3 * time.Second

// verifyPath waits until the peer's card has acknowledged a write. It fills a packet, since a network with
// a smaller MTU than its ports have passes short ones.
func (l *link) verifyPath() error {
	l.fail(l.ring.probe(l.control.path.MTU))
	for start := time.Now(); l.err == nil; time.Sleep(100 * time.Microsecond) {
		late := time.Since(start) > verifyLimit
		if l.poll(); l.err == nil && l.ring.writes == 0 {
			break
		} else if late {
			l.fail(fmt.Errorf("no answer in %v", verifyLimit))
		}
	}
	return l.err
}
