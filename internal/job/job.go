// Package job knows who is in a job: it reads the settings, brings the ranks together, opens
// authenticated connections between them, and finds out when one is gone.
//
// Ranks meet at rank 0's rendezvous, which closes when all have the table of addresses. From then on
// no rank is special. Each keeps control connections to the ranks at distances 1, 2, 4 and so on, and
// to those that it has asked for. They carry heartbeats, small messages, and the news of lost ranks.
//
// A [Job] never gains a rank. To admit newcomers, the members and they meet afresh, as the job's next epoch. So a rank
// knows only the members of today, however many have come and gone.
package job

import (
	"context"
	"crypto/sha256"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/tutti/tutti/internal/job/handshake"
)

// A Member is what all ranks know about one.
type Member struct {
	ID       int // its own for the life of the job; in the first epoch, its rank
	Host     string
	Pid      int
	Node     int // the lowest rank whose Unix sockets this one reaches; without shm, its own rank
	Metadata []byte

	RemoteGPU bool // its GPUs are a server's
}

// A Handler takes what arrives. Its methods are called from the job's goroutines, with no lock of the
// job held, and must not call Close. Calls of Message and Gone never overlap, and come in order.
type Handler interface {
	// Accept takes over a data connection that rank dialled. It may block.
	Accept(rank int, conn net.Conn)

	// Message takes what from gave to Send or Broadcast.
	Message(from int, msg []byte)

	// Gone is called once for each rank that is lost or has left. If that is this rank itself, the
	// others have excluded it, and nothing more arrives.
	Gone(rank int, cause error)
}

// A Job is one rank's part of one epoch of a job.
//
// Invariants:
//   - A rank that is gone stays gone, and is neither heard nor let in.
//   - News of a rank is passed on before the Handler hears of it, so it is ahead of all that it causes.
//   - Nothing that can block happens under mu, and the Handler is never called under it.
//   - No goroutine starts once closed is set.
type Job struct {
	cfg       Config
	launcher  string
	key       *handshake.Key
	session   session
	epoch     epoch
	id        int             // of this member
	ctx       context.Context // ends when Close stops waiting for close messages
	stop      context.CancelFunc
	running   sync.WaitGroup
	listeners []*handshake.Listener

	haveTable chan struct{} // closed once table and tableBytes are set
	table
	tableBytes []byte // for other ranks to fetch during Join

	started chan struct{} // closed once handler is set
	handler Handler

	mu         sync.Mutex
	changed    chan struct{} // closed at the next change of connections or of who is gone
	peers      map[int]*peer
	routes     map[int]netip.Addr    // by machine: the address that worked last
	callsBack  map[int]bool          // by machine: it could not be dialled
	events     []func()              // calls of the Handler that are due
	agreements map[uint64]*agreement // by id
	voters     Voters
	delivering bool
	leaving    bool // Close has begun
	closed     bool
	admission  *admission // nil unless this is the latest epoch of a job with an address
	losses
	broadcasts
	heartbeats
	statusQueries
}

func newJob(cfg Config) *Job {
	j := &Job{
		cfg:       cfg,
		id:        cfg.Rank,
		haveTable: make(chan struct{}),
		started:   make(chan struct{}),
		peers:     map[int]*peer{},
		routes:    map[int]netip.Addr{},
		callsBack: map[int]bool{},
	}
	j.agreements = map[uint64]*agreement{}
	j.asked = map[int]query{}
	j.ctx, j.stop = context.WithCancel(context.Background())
	return j
}

// Rank returns this rank's number.
func (j *Job) Rank() int { return j.cfg.Rank }

// Size returns the number of ranks that joined.
func (j *Job) Size() int { return j.cfg.Size }

// ID tells this job from any other. It is the same in all epochs, and no secret.
func (j *Job) ID() string { return fmt.Sprintf("%x", sha256.Sum256(j.epoch.job[:]))[:16] }

// Member describes a rank.
func (j *Job) Member(rank int) Member { return j.entries[rank].Member }

// Config returns the settings, with what Join found out filled in.
func (j *Job) Config() Config { return j.cfg }

// Start hands h all that has arrived so far, and all that will. Call it once.
func (j *Job) Start(h Handler) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.handler = h
	close(j.started)
	j.startDelivery()
}

// deliver queues a call of the Handler.
func (j *Job) deliver(event func()) {
	j.events = append(j.events, event)
	j.startDelivery()
}

func (j *Job) startDelivery() {
	if j.handler == nil || j.delivering || len(j.events) == 0 {
		return
	}
	j.delivering = true
	j.spawn(func() {
		j.mu.Lock()
		defer j.mu.Unlock()
		for len(j.events) > 0 && !j.leaving {
			events := j.events
			j.events = nil
			j.mu.Unlock()
			for _, event := range events {
				event()
			}
			j.mu.Lock()
		}
		j.delivering = false
	})
}

// spawn runs fn in a goroutine that Close waits for. The caller holds mu.
func (j *Job) spawn(fn func()) {
	if !j.closed {
		j.running.Go(fn)
	}
}

// after runs fn under mu when d has passed, unless this rank is out of the job by then. The caller
// holds mu.
func (j *Job) after(d time.Duration, fn func()) {
	j.spawn(func() {
		select {
		case <-j.ctx.Done():
		case <-time.After(d):
			j.mu.Lock()
			defer j.mu.Unlock()
			if j.active() {
				fn()
			}
		}
	})
}

// active reports whether this rank still takes part.
func (j *Job) active() bool { return !j.leaving && j.excluded == nil }

// await waits until done reports true or ctx ends. The caller holds mu, and done runs under it.
func (j *Job) await(ctx context.Context, done func() bool) bool {
	for !done() {
		if ctx.Err() != nil {
			return false
		}
		if j.changed == nil {
			j.changed = make(chan struct{})
		}
		changed := j.changed
		j.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
		}
		j.mu.Lock()
	}
	return true
}

// signal makes those in await look again.
func (j *Job) signal() {
	if j.changed != nil {
		close(j.changed)
		j.changed = nil
	}
}

// How long Close waits for peers that do not respond.
const (
	deliveryTime = 250 * time.Millisecond // for messages that have not reached the kernel
	closeTime    = 50 * time.Millisecond  // for the peers to hang up
)

// Close tells the other ranks that this one leaves, and frees everything.
func (j *Job) Close() error {
	j.StopAdmitting()
	j.mu.Lock()
	j.awaitPeers(deliveryTime, (*peer).delivered)
	if !j.leaving {
		j.leaving = true
		j.signal()
		for _, p := range j.peers {
			p.stopDialing(errClosed)
			for _, l := range p.links {
				j.sendClose(l)
			}
		}
	}
	j.awaitPeers(closeTime, (*peer).disconnected)
	j.closed = true
	j.mu.Unlock()

	j.stop()
	if j.statusServer != nil {
		j.statusServer.Close()
	}
	for _, listener := range j.listeners {
		listener.Close()
	}
	for _, listener := range j.listeners {
		listener.Wait()
	}
	j.running.Wait()
	return nil
}

// awaitPeers waits for at most limit until done holds for each peer that is not gone.
func (j *Job) awaitPeers(limit time.Duration, done func(*peer) bool) {
	all := func() bool {
		for _, p := range j.peers {
			if !j.isGone(p.rank) && !done(p) {
				return false
			}
		}
		return true
	}
	// A backlog drains without a signal, hence the short turns.
	for end := time.Now().Add(limit); j.excluded == nil && !all() && time.Now().Before(end); {
		turn, cancel := context.WithTimeout(context.Background(), 5*time.Millisecond)
		j.await(turn, all)
		cancel()
	}
}
