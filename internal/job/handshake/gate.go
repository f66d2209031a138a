package handshake

import (
	"container/list"
	"context"
	"errors"
	"net"
	"sync"
	"time"

	"github.com/tutti/tutti/internal/after"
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
	key      *Key
	slots    chan struct{} // holds one value for each visitor in unproved
	ctx      context.Context
	stop     context.CancelFunc
	running  sync.WaitGroup

	mu       sync.Mutex
	unproved list.List // of *Visitor, oldest first
}

// A Visitor is a connection that a Gate has accepted.
type Visitor struct {
	Socket net.Conn

	gate  *Gate
	since time.Time
	place *list.Element
}

// NewGate serves listener until Close. It calls serve, in a goroutine of its own, with each visitor.
// serve must call Shake at once.
func NewGate(listener net.Listener, key *Key, serve func(*Visitor)) *Gate {
	g := &Gate{listener: listener, key: key, slots: make(chan struct{}, maxPending)}
	g.ctx, g.stop = context.WithCancel(context.Background())
	g.running.Go(func() { g.accept(serve) })
	return g
}

// Close closes the listener, and ends the handshakes that are under way.
func (g *Gate) Close() {
	g.stop()
	g.listener.Close()
}

// Wait waits, after Close, until all calls of serve have returned.
func (g *Gate) Wait() { g.running.Wait() }

func (g *Gate) accept(serve func(*Visitor)) {
	for g.ctx.Err() == nil {
		conn, err := g.listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil { // out of descriptors, most likely
			g.pushOut()
			time.Sleep(10 * time.Millisecond)
			continue
		}
		g.takeSlot()
		v := &Visitor{Socket: conn, gate: g, since: time.Now()}
		g.mu.Lock()
		v.place = g.unproved.PushBack(v)
		g.mu.Unlock()
		g.running.Go(func() { serve(v) })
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
	if e := g.unproved.Front(); e != nil {
		if v := e.Value.(*Visitor); time.Since(v.since) > minStay {
			v.Socket.Close()
		}
	}
}

// Shake is Key.Server within the gate's limits, which end when the visitor has proved itself: a client
// that has been admitted is never dropped. On success the caller owns the connection, and otherwise it is
// closed.
func (v *Visitor) Shake(answer func(greeting []byte) []byte) (net.Conn, error) {
	g := v.gate
	release := sync.OnceFunc(func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.unproved.Remove(v.place)
		<-g.slots
	})
	defer release()
	keep := after.Done(g.ctx, func() { v.Socket.Close() })
	v.Socket.SetDeadline(time.Now().Add(Patience))
	conn, err := g.key.Server(v.Socket, func(greeting []byte) []byte {
		release()
		v.Socket.SetDeadline(time.Time{})
		return answer(greeting)
	})
	if !keep() && err == nil {
		err = net.ErrClosed
	}
	if err != nil {
		v.Socket.Close()
		return nil, err
	}
	return conn, nil
}
