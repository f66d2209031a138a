package handshake

import (
	"container/list"
	"errors"
	"net"
	"sync"
	"time"
)

// Limits on connections that have not proved themselves.
const (
	Patience   = 10 * time.Second       // how long a handshake may take
	maxPending = 256                    // handshakes at a time, on one listener
	minStay    = 250 * time.Millisecond // how long one is safe from being pushed out by a newer one
)

// A Gate accepts connections on a listener, and keeps strangers from using up the process's
// descriptors or from holding back those who have the token.
type Gate struct {
	listener net.Listener
	admit    Admit
	slots    chan struct{} // holds one value for each handshake under way
	closed   chan struct{}
	once     sync.Once
	running  sync.WaitGroup

	mu      sync.Mutex
	pending list.List // of *visitor, oldest first
}

type visitor struct {
	conn  net.Conn
	since time.Time
}

// Admit runs the handshake on a connection that has a deadline. It returns nil to have the
// connection closed, or a function that takes it over. That function runs with no deadline, and the
// gate neither closes its connection nor waits for it, unless it is waited for with Wait.
type Admit func(conn net.Conn) (serve func())

// NewGate serves listener until Close.
func NewGate(listener net.Listener, admit Admit) *Gate {
	g := &Gate{listener: listener, admit: admit, slots: make(chan struct{}, maxPending), closed: make(chan struct{})}
	g.running.Go(g.accept)
	return g
}

// Close closes the listener, and ends the handshakes that are under way.
func (g *Gate) Close() {
	g.once.Do(func() { close(g.closed) })
	g.listener.Close()
	g.mu.Lock()
	defer g.mu.Unlock()
	for e := g.pending.Front(); e != nil; e = e.Next() {
		e.Value.(*visitor).conn.Close()
	}
}

// Wait waits, after Close, until all functions that the gate called have returned.
func (g *Gate) Wait() { g.running.Wait() }

func (g *Gate) accept() {
	for {
		conn, err := g.listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil { // out of descriptors, most likely
			g.pushOut()
			select {
			case <-g.closed:
				return
			case <-time.After(10 * time.Millisecond):
				continue
			}
		}
		g.takeSlot()
		g.running.Go(func() { g.receive(conn) })
	}
}

func (g *Gate) takeSlot() {
	for {
		select {
		case g.slots <- struct{}{}:
			return
		default:
		}
		g.pushOut()
		select {
		case g.slots <- struct{}{}:
			return
		case <-time.After(minStay / 10):
		}
	}
}

// pushOut ends the oldest handshake if it has had its time.
func (g *Gate) pushOut() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if e := g.pending.Front(); e != nil {
		if v := e.Value.(*visitor); time.Since(v.since) > minStay {
			v.conn.Close()
		}
	}
}

func (g *Gate) receive(conn net.Conn) {
	now := time.Now()
	conn.SetDeadline(now.Add(Patience))
	g.mu.Lock()
	e := g.pending.PushBack(&visitor{conn, now})
	select {
	case <-g.closed:
		conn.Close()
	default:
	}
	g.mu.Unlock()

	serve := g.admit(conn)

	g.mu.Lock()
	g.pending.Remove(e)
	g.mu.Unlock()
	<-g.slots
	if serve == nil {
		conn.Close()
		return
	}
	conn.SetDeadline(time.Time{})
	serve()
}
