package uniqueid

import (
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/tutti/tutti/internal/fault"
	"github.com/tutti/tutti/internal/job/handshake"
	"github.com/tutti/tutti/internal/job/wire"
)

// A GrowRoot is the bootstrap root of a grow id. It closes when all ranks have joined. After a failure it tells that to
// those that come late, until Close.
type GrowRoot struct {
	ID ID

	own     *process // whose Size is the number of members
	timeout time.Duration

	mu         sync.Mutex
	listener   *handshake.Listener
	clients    map[link]*process
	ranks      map[int]*process
	first      *process
	rendezvous []string
	joined     int
	outcome    *message
}

// NewGrowRoot makes a grow id in one of so many members, which keep their ranks.
func NewGrowRoot(rank, members int, timeout time.Duration) (*GrowRoot, error) {
	id, listener, key, err := open(growMark)
	if err != nil {
		return nil, err
	}
	r := &GrowRoot{ID: id, own: thisProcess(rank, members, true), timeout: patience(timeout), clients: map[link]*process{}, ranks: map[int]*process{}}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.listener = handshake.NewListener(listener, key, r.serve)
	return r, nil
}

// Ended reports whether the id has served, or can no longer serve.
func (r *GrowRoot) Ended() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.outcome != nil
}

// Fail ends the growing on all ranks, unless it has ended. The outcome has been sent when it returns.
func (r *GrowRoot) Fail(err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.fail(err)
}

// Close fails the ranks that still wait, and admits no more.
func (r *GrowRoot) Close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.fail(errors.New("it closed the communicator"))
	r.listener.Close()
}

func (r *GrowRoot) fail(err error) { r.end(message{Failure: failureOf(err, r.own)}) }

func (r *GrowRoot) end(outcome message) {
	if r.outcome == nil {
		r.outcome = &outcome
		r.broadcast(outcome)
	}
}

func (r *GrowRoot) broadcast(m message) {
	for l := range r.clients {
		l.send(m)
	}
}

// serve leaves it to the rank to hang up, so that no reset destroys the outcome.
func (r *GrowRoot) serve(in *handshake.Incoming) {
	conn, err := in.Shake(func([]byte) []byte { return nil })
	if err != nil {
		return
	}
	l := link{wire.NewConn(conn)}
	cause := l.serve(r.timeout, func(m *message) { r.handle(l, m) })
	r.mu.Lock()
	defer r.mu.Unlock()
	if p := r.clients[l]; p != nil { // with no hello, it was only a try
		delete(r.clients, l)
		r.fail(p.lost(cause))
	}
}

func (r *GrowRoot) handle(l link, m *message) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case m.Hello != nil && r.outcome != nil && r.outcome.Joined:
		l.send(message{Failure: failureOf(errors.New("the id has been used; an id serves once"), r.own)})
	case m.Hello != nil && r.outcome != nil:
		l.send(*r.outcome)
	case m.Hello != nil:
		r.admit(l, m.Hello)
	case m.Failure != nil:
		r.end(message{Failure: m.Failure})
	case m.Rendezvous != nil:
		r.rendezvous = m.Rendezvous
		r.broadcast(message{Rendezvous: r.rendezvous})
	case m.Joined && r.clients[l] != nil:
		if r.joined++; r.joined == r.first.Size {
			r.listener.Close()
			r.end(message{Joined: true})
		}
	}
}

// admit fails all ranks for a wrong one, since they would otherwise wait for the right one.
func (r *GrowRoot) admit(l link, p *process) {
	if r.clients[l] = p; r.first == nil {
		r.first = p
	}
	switch other := r.ranks[p.Rank]; {
	case !p.Member && p.Rank < r.own.Size:
		r.fail(fault.Mismatch(fault.Process, p.Rank, "a member of the parent", p.Rank, "a newcomer on "+p.String()))
	case other != nil:
		r.fail(fault.Mismatch(fault.Process, p.Rank, other.String(), p.Rank, p.String()))
	case p.Size != r.first.Size:
		r.fail(fault.Mismatch("the new size", r.first.Rank, fmt.Sprint(r.first.Size), p.Rank, fmt.Sprint(p.Size)))
	default:
		r.ranks[p.Rank] = p
		if l.send(message{Hello: r.own}); r.rendezvous != nil {
			l.send(message{Rendezvous: r.rendezvous})
		}
	}
}
