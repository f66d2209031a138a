package gpu

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/tutti/tutti/internal/gpu/coll"
	"github.com/tutti/tutti/internal/gpu/ipc"
	"github.com/tutti/tutti/internal/gpu/mem"
	"github.com/tutti/tutti/internal/gpu/net"
	"github.com/tutti/tutti/internal/gpu/stream"
)

// A pair is two ranks that can map each other's GPU memory. Their messages meet on a control block in shared memory: the
// first end to be called posts its message, and the second queues the copy on its own stream.
//
// Invariants:
//   - In each round of an entry, its owner's stream sets ready to the round. The stream that copies sets done.
//   - An entry is free while done has reached its latest round. Its message is open from its posting until the peer
//     takes it, and only changes, or is read, under the lock.
//   - Of the open messages that match, the oldest is taken.
type pair struct {
	peer         int
	process      ipc.Process
	side         int // 0 on the lower rank
	sameContext  bool
	otherGPU     bool
	pages        *mem.Pages
	controlBlock *pairControlBlock

	mu     sync.Mutex
	rounds [pairEntries]uint64
	cursor int
}

const pairEntries = 512

type pairFlags struct {
	entries [2][pairEntries]struct{ ready, done mem.Cell }
}

type pairControlBlock struct {
	pairFlags
	lock   atomic.Bool
	latest int64 // the time of the latest posting
	open   [2][pairEntries / 64]atomic.Uint64
	posted [2][pairEntries]postedMessage
}

type postedMessage struct {
	signed         coll.Payload
	on             coll.Route
	ref            ipc.Ref
	staged         bool
	length, pieces int
	entry          int
	round          uint64 // of the first piece
	time           int64  // on the host's monotonic clock
	flags          stream.FlagsRef
}

func (m *postedMessage) lastRound() uint64 { return m.round + uint64(m.pieces) - 1 }

func (p *pair) ready(side, entry int) mem.Flag {
	return p.pages.Flag(&p.controlBlock.entries[side][entry].ready)
}
func (p *pair) done(side, entry int) mem.Flag {
	return p.pages.Flag(&p.controlBlock.entries[side][entry].done)
}

// A pairing is the attempt to form a pair.
type pairing struct {
	once        sync.Once
	pair        *pair        // nil if the ranks cannot share memory
	serverGroup *serverGroup // in its place, on a server
	err         error
}

// connect tries to pair with each new peer on this host. That waits for the peer to try too: in its first
// collective, or once it is asked to.
func (s *Session) connect(ctx context.Context, peers []int) (err error) {
	var attempts sync.WaitGroup
	var pairings []*pairing
	for _, peer := range peers {
		if peer == s.Comm.Rank() || !s.Near(peer) || s.pairWith(peer) != nil || s.serverGroupWith(peer) != nil {
			continue
		}
		s.mu.Lock()
		p := cmp.Or(s.pairings[peer], &pairing{})
		s.pairings[peer] = p
		s.mu.Unlock()
		pairings = append(pairings, p)
		attempts.Go(func() { p.once.Do(func() { p.err = s.formPair(ctx, peer, p) }) })
	}
	attempts.Wait()
	for _, p := range pairings {
		err = cmp.Or(err, p.err)
	}
	return err
}

func (s *Session) pairWith(peer int) *pair {
	s.mu.Lock()
	defer s.mu.Unlock()
	if p := s.pairings[peer]; p != nil {
		return p.pair
	}
	return nil
}

func (s *Session) formPair(ctx context.Context, peer int, result *pairing) error {
	d := s.Device
	if d.Server != nil {
		return s.pairOnServer(ctx, peer, result)
	}
	own, err := mem.CreatePages(mem.SizeOf[pairControlBlock](), false)
	if err != nil {
		return err
	}
	theirs, err := net.Swap(ctx, s.Control, peer, s.peerInfo(own))
	if err != nil {
		return errors.Join(err, own.Close())
	}
	s.NoteSharing(&theirs.Identity)
	d.Imports.Hold(theirs.Identity.Process)
	p := &pair{peer: peer, process: theirs.Identity.Process, sameContext: theirs.Identity.SameContext(&d.Identity), pages: own}
	p.otherGPU = theirs.Identity.GPU != d.Identity.GPU
	failureFlags, why := s.reach(&theirs)
	if why == nil && peer < s.Comm.Rank() {
		var lower *mem.Pages
		if lower, why = mem.OpenPages(theirs.controlBlock); why == nil {
			p.side, p.pages = 1, lower
			defer own.Close() // after the peer has tried it
		}
	}
	if why == nil {
		why = p.pages.Pin(d.Driver, mem.SizeOf[pairFlags]())
	}
	able, err := net.Swap(ctx, s.Control, peer, why == nil)
	if err == nil && why == nil && able && p.otherGPU {
		if able, err = s.prove(ctx, peer, &theirs.Identity); !able {
			why = errBrokenPeerAccess
		}
	}
	if err != nil || why != nil || !able {
		if err == nil && why != nil {
			s.logRelaying(peer, why)
		}
		return errors.Join(err, failureFlags.Close(), p.pages.Close(), d.Imports.Drop(p.process))
	}
	p.pages.Hide()
	p.controlBlock, err = mem.Overlay[pairControlBlock](p.pages), s.KeepFailureFlags(failureFlags)
	s.mu.Lock()
	defer s.mu.Unlock()
	result.pair, s.pairs = p, append(s.pairs, p)
	return err
}

// reach opens the failure flags of a rank, whose process must be held, or says why this one cannot use its GPU's memory.
func (s *Session) reach(o *peerInfo) (stream.FailureFlags, error) {
	if o.Identity.GPU != s.Device.Identity.GPU && s.Comm.Config().NoPeerAccess {
		return stream.FailureFlags{}, errors.New("TUTTI_GPU_P2P is off")
	} else if err := s.Device.Reaches(&o.Identity); err != nil {
		return stream.FailureFlags{}, err
	}
	return s.OpenFailureFlags(&o.Address)
}

func (s *Session) logRelaying(peer int, why error) {
	log := s.Comm.Config().Log.Info
	if why == errBrokenPeerAccess {
		log = s.Comm.Config().Log.Warn
	}
	log(fmt.Sprintf("tutti: ranks %d and %d relay GPU data through the host's memory: %v", s.Comm.Rank(), peer, why))
}

// unmatched reports whether this rank has posted a message that the peer has not taken.
func (p *pair) unmatched() bool {
	for i := range p.controlBlock.open[p.side] {
		if p.controlBlock.open[p.side][i].Load() != 0 {
			return true
		}
	}
	return false
}

// stalled reports whether a stream of this rank has reached a message, and the peer has not done its part.
func (p *pair) stalled() bool {
	for i := range pairEntries {
		if stream.Nudged(max(p.ready(p.side, i).Load(), 1)) > p.done(p.side, i).Load() {
			return true
		}
	}
	return false
}

func (p *pair) release(all bool) {
	for i := range pairEntries {
		p.ready(1-p.side, i).Store(mem.Released)
		if all {
			p.done(p.side, i).Store(mem.Released)
		}
	}
}

// requestPairs has the peers that this rank has yet to pair with do their part at once. If each did so only in its
// own message, three ranks that all start with a different neighbour would wait for each other.
func (s *Session) requestPairs(transfers []coll.Transfer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, t := range transfers {
		if t.Peer != s.Comm.Rank() && s.pairings[t.Peer] == nil && s.Near(t.Peer) {
			s.pairings[t.Peer] = &pairing{}
			net.Request(s.Control, t.Peer)
		}
	}
}

// servePairRequests may be held up by the driver's locks, but no stream waits for it: only the peer's call does.
func (s *Session) servePairRequests(quit <-chan struct{}) {
	net.ServeRequests(s.Control, quit, func(peer int) {
		if err := s.connect(context.Background(), []int{peer}); err != nil {
			s.Comm.Fail(err)
		}
	})
}

// Proves reports whether this rank can use the GPU of a near one, and pairs with it to find out.
func (s *Session) Proves(ctx context.Context, rank int, o *stream.Identity) (bool, error) {
	if o.GPU == s.Device.Identity.GPU {
		return true, nil
	}
	err := s.connect(ctx, []int{rank})
	return s.pairWith(rank) != nil, err
}
