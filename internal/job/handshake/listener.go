package handshake

import (
	"container/list"
	"context"
	"errors"
	"net"
	"sync"
	"time"

	"github.com/tutti/tutti/internal/after"
	"github.com/tutti/tutti/internal/job/wire"
)

// Limits on connections that have not proved themselves.
const (
	Timeout    = 10 * time.Second       // how long a handshake may take
	maxPending = 256                    // handshakes at a time, on one listener
	minStay    = 250 * time.Millisecond // how long one is safe from being evicted by a newer one
)

// A Listener wraps a net.Listener, and keeps strangers from using up the process's
// descriptors or from holding back those who have the token.
type Listener struct {
	inner   net.Listener
	key     *Key
	slots   chan struct{} // holds one value for each connection in unproved
	ctx     context.Context
	stop    context.CancelFunc
	running sync.WaitGroup

	mu       sync.Mutex
	unproved list.List // of *Incoming, oldest first
}

// An Incoming is a connection that a Listener has accepted.
type Incoming struct {
	Socket net.Conn

	owner   *Listener
	since   time.Time
	element *list.Element
}

// NewListener serves listener until Close. It calls serve, in a goroutine of its own, with each connection.
// serve must call Shake at once.
func NewListener(listener net.Listener, key *Key, serve func(*Incoming)) *Listener {
	l := &Listener{inner: listener, key: key, slots: make(chan struct{}, maxPending)}
	l.ctx, l.stop = context.WithCancel(context.Background())
	wire.CloseOnFork(listener)
	l.running.Go(func() { l.accept(serve) })
	return l
}

// Close closes the listener, and ends the handshakes that are under way.
func (l *Listener) Close() {
	l.stop()
	l.inner.Close()
}

// Wait waits, after Close, until all calls of serve have returned.
func (l *Listener) Wait() { l.running.Wait() }

func (l *Listener) accept(serve func(*Incoming)) {
	for l.ctx.Err() == nil {
		conn, err := l.inner.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil { // out of descriptors, most likely
			l.evictOldest()
			time.Sleep(10 * time.Millisecond)
			continue
		}
		wire.CloseOnFork(conn)
		l.takeSlot()
		in := &Incoming{Socket: conn, owner: l, since: time.Now()}
		l.mu.Lock()
		in.element = l.unproved.PushBack(in)
		l.mu.Unlock()
		l.running.Go(func() { serve(in) })
	}
}

func (l *Listener) takeSlot() {
	for {
		select {
		case l.slots <- struct{}{}:
			return
		default:
		}
		l.evictOldest()
		select {
		case l.slots <- struct{}{}:
			return
		case <-time.After(minStay / 10):
		}
	}
}

// evictOldest ends the oldest handshake if it has had its time.
func (l *Listener) evictOldest() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if e := l.unproved.Front(); e != nil {
		if in := e.Value.(*Incoming); time.Since(in.since) > minStay {
			in.Socket.Close()
		}
	}
}

// Shake is Key.Server within the Listener's limits, which end when the client has proved itself: one
// that has been admitted is never dropped. On success the caller owns the connection, and otherwise it is
// closed.
func (in *Incoming) Shake(answer func(greeting []byte) []byte) (net.Conn, error) {
	l := in.owner
	release := sync.OnceFunc(func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.unproved.Remove(in.element)
		<-l.slots
	})
	defer release()
	keep := after.Done(l.ctx, func() { in.Socket.Close() })
	in.Socket.SetDeadline(time.Now().Add(Timeout))
	conn, err := l.key.Server(in.Socket, func(greeting []byte) []byte {
		release()
		in.Socket.SetDeadline(time.Time{})
		return answer(greeting)
	})
	if !keep() && err == nil {
		err = net.ErrClosed
	}
	if err != nil {
		in.Socket.Close()
		return nil, err
	}
	return conn, nil
}
