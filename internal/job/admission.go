package job

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/tutti/tutti/internal/after"
	"github.com/tutti/tutti/internal/job/address"
	"github.com/tutti/tutti/internal/job/handshake"
	"github.com/tutti/tutti/internal/job/wire"
)

const (
	// newcomerBeat is the time between a newcomer's heartbeats, at most.
	newcomerBeat = 100 * time.Millisecond

	// staleBeats is after how many missing ones a newcomer is not invited. It may be frozen, and would hold the members up.
	staleBeats = 10
)

// An admission is a member's queue of newcomers. It passes from each epoch to the next.
//
// All members of a host listen on the job's port together, so a newcomer needs to know no process, and no process is
// missed. The kernel deals the connections out.
type admission struct {
	cfg  Config
	key  *handshake.Key // of the job's first epoch
	bind netip.Addr
	port int

	mu       sync.Mutex
	opened   bool
	listener *handshake.Listener // nil if the port cannot be had
	stop     context.CancelFunc
	waiting  []*newcomer // in the order of arrival
}

// A newcomer is a process that waits at this member.
type newcomer struct {
	frames *wire.Conn
	gone   context.Context // ends with its connection
	heard  time.Time
}

// open begins to listen, the first time that it is called.
func (a *admission) open() {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.opened {
		return
	}
	a.opened = true
	listener, err := address.ListenShared(a.bind, a.port)
	if err != nil {
		a.cfg.Log.Warn("tutti: newcomers cannot enter the job through this process", "cause", err)
		return
	}
	ctx, stop := context.WithCancel(context.Background())
	a.listener, a.stop = handshake.NewListener(listener, a.key, func(v *handshake.Incoming) { a.serve(ctx, v) }), stop
}

func (a *admission) close() {
	a.mu.Lock()
	a.opened = true
	listener := a.listener
	if a.mu.Unlock(); listener != nil {
		listener.Close()
		a.stop()
		listener.Wait()
	}
}

// serve keeps a newcomer in the queue for as long as it is connected, unless its settings are not the job's.
func (a *admission) serve(ctx context.Context, v *handshake.Incoming) {
	conn, err := v.Shake(func([]byte) []byte { return hello{version: wireVersion, purpose: forEntry}.encode() })
	if err != nil {
		return
	}
	gone, end := context.WithCancel(context.Background())
	n := &newcomer{frames: wire.NewConn(conn), gone: gone}
	defer end()
	defer n.frames.Close()
	defer after.Done(ctx, n.frames.Close)()

	msg, err := n.frames.Receive(maxFrame)
	if err != nil {
		return
	}
	own := a.cfg.settings()
	g, err := parseRegistration(msg, len(own))
	if err == nil {
		err = compareSettings(0, own[1:], a.cfg.Size, g.settings[1:]) // all but the size
	}
	if err != nil {
		n.frames.Send(encodeFailure(err))
		n.frames.Receive(1) // until it hangs up
		return
	}
	a.update(func() { n.heard, a.waiting = time.Now(), append(a.waiting, n) })
	defer a.remove(n)
	for {
		if _, err := n.frames.Receive(1); err != nil {
			return
		}
		a.update(func() { n.heard = time.Now() })
		n.frames.Send([]byte{msgWaiting})
	}
}

func (a *admission) update(fn func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	fn()
}

func (a *admission) remove(n *newcomer) {
	a.update(func() { a.waiting = slices.DeleteFunc(a.waiting, func(other *newcomer) bool { return other == n }) })
}

// ready returns the newcomers that have been heard lately.
func (a *admission) ready() (ready []*newcomer) {
	a.open()
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, n := range a.waiting {
		if time.Since(n.heard) < staleBeats*newcomerBeat {
			ready = append(ready, n)
		}
	}
	return ready
}

// beat returns the time between a newcomer's heartbeats.
func (c *Config) beat() time.Duration {
	return min(newcomerBeat, cmp.Or(c.Timeout, time.Hour)/staleBeats)
}

// Waiting returns how many newcomers wait at this member. From its first call on, they can find the member.
func (j *Job) Waiting() int { return len(j.NewGrowth().newcomers) }

// StopAdmitting turns newcomers away, now and from now on.
func (j *Job) StopAdmitting() {
	j.mu.Lock()
	a := j.admission
	if j.mu.Unlock(); a != nil {
		a.close()
	}
}
