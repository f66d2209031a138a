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
	mine, problem := t.working()
	theirs, err := step(conn, controlMessage{Endpoints: mine}, problem)
	if err != nil {
		return nil, err
	}
	sides, me := [2][]endpoint{mine, theirs.Endpoints}, 0
	if !dialer {
		sides, me = [2][]endpoint{theirs.Endpoints, mine}, 1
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
		mine, theirs.Endpoints)}
}

// working returns the endpoints whose ports are still up, or why there are none.
func (t *Transport) working() (up []endpoint, problem error) {
	problem = t.open()
	for _, e := range t.endpoints {
		if fault := e.port.card.Fault(e.port.number); fault != nil {
			problem = fault
		} else {
			up = append(up, e)
		}
	}
	if up != nil {
		return up, nil
	}
	return nil, problem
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
	mine := controlMessage{Ring: l.ring.qp.Address, Readers: l.reading.readers.addresses(), Responders: l.control.responders.addresses()}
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
	if theirs.Readers == nil || theirs.Responders == nil {
		return errors.New("the peer named too few connections")
	}
	l.ring.peer = theirs.Place
	path := l.control.path
	if err := l.ring.qp.Connect(path, theirs.Ring); err != nil {
		return err
	}
	return cmp.Or(l.reading.readers.connect(path, theirs.Responders), l.control.responders.connect(path, theirs.Readers))
}

// The proof is written once a second, since the card itself may wait much longer before it tries again.
const verifyLimit = 3 * time.Second

// verifyPath waits until the peer's card has acknowledged a write. It fills a packet, since a network with
// a smaller MTU than its ports have passes short ones.
func (l *link) verifyPath() error {
	for start, next := time.Now(), time.Duration(0); l.err == nil; time.Sleep(100 * time.Microsecond) {
		late := time.Since(start) > verifyLimit
		if time.Since(start) >= next && next < verifyLimit {
			l.fail(l.ring.probe(l.control.path.MTU))
			next += time.Second
		}
		if l.poll(); l.err == nil && l.ring.writes == 0 {
			break
		} else if late {
			l.fail(fmt.Errorf("no answer in %v", verifyLimit))
		}
	}
	return l.err
}
