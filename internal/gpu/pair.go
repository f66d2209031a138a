package gpu

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
)

// A pair is two ranks that can map each other's GPU memory. Their messages meet on a board in shared memory: the
// first end to be called leaves a note, and the second queues the copy on its own stream.
//
// Invariants:
//   - In each round of an entry, its owner's stream sets ready to the round. The stream that copies sets done.
//   - An entry is free while done has reached its latest round. Its note is open from its posting until the peer
//     takes it, and only changes, or is read, under the lock.
//   - Of the open notes that match, the oldest is taken.
type pair struct {
	peer        int
	process     process
	side        int // 0 on the lower rank
	sameContext bool
	otherGPU    bool
	pages       *pages
	board       *pairBoard

	mu     sync.Mutex
	rounds [pairEntries]uint64
	cursor int
}

const pairEntries = 512

type pairFlags struct {
	entries [2][pairEntries]struct{ ready, done cell }
}

type pairBoard struct {
	pairFlags
	lock   atomic.Bool
	latest int64 // the time of the latest note
	open   [2][pairEntries / 64]atomic.Uint64
	notes  [2][pairEntries]note
}

type note struct {
	payload
	tag   int
	send  bool
	entry int
	round uint64
	time  int64 // on the host's monotonic clock
	ref   ref
	flags flagsRef
}

func (p *pair) ready(side, entry int) flag { return p.pages.flag(&p.board.entries[side][entry].ready) }
func (p *pair) done(side, entry int) flag  { return p.pages.flag(&p.board.entries[side][entry].done) }

// A pairing is the attempt to form a pair.
type pairing struct {
	once  sync.Once
	pair  *pair  // nil if the ranks cannot share memory
	party *party // in its place, on a server
	err   error
}

// connect tries to pair with each new peer on this host. That waits for the peer to try too: in its first
// collective, or once it is rung.
func (s *session) connect(ctx context.Context, peers []int) (err error) {
	var attempts sync.WaitGroup
	var pairings []*pairing
	for _, peer := range peers {
		if peer == s.comm.Rank() || !s.near(peer) || s.pairWith(peer) != nil || s.partyWith(peer) != nil {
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

func (s *session) pairWith(peer int) *pair {
	s.mu.Lock()
	defer s.mu.Unlock()
	if p := s.pairings[peer]; p != nil {
		return p.pair
	}
	return nil
}

func (s *session) formPair(ctx context.Context, peer int, result *pairing) error {
	d := s.device
	if d.server != nil {
		return s.pairOnServer(ctx, peer, result)
	}
	own, err := createPages(sizeOf[pairBoard](), false)
	if err != nil {
		return err
	}
	theirs, err := swap(ctx, s.control, peer, s.offer(own))
	if err != nil {
		return errors.Join(err, own.Close())
	}
	s.noteSharing(&theirs.card)
	d.imports.hold(theirs.card.process)
	p := &pair{peer: peer, process: theirs.card.process, sameContext: theirs.card.sameContext(&d.card), pages: own}
	p.otherGPU = theirs.card.gpu != d.card.gpu
	guards, why := s.reach(&theirs)
	if why == nil && peer < s.comm.Rank() {
		var lower *pages
		if lower, why = openPages(theirs.board); why == nil {
			p.side, p.pages = 1, lower
			defer own.Close() // after the peer has tried it
		}
	}
	if why == nil {
		why = p.pages.pin(d.driver, sizeOf[pairFlags]())
	}
	able, err := swap(ctx, s.control, peer, why == nil)
	if err == nil && why == nil && able && p.otherGPU {
		if able, err = s.prove(ctx, peer, &theirs.card); !able {
			why = errBrokenPeerAccess
		}
	}
	if err != nil || why != nil || !able {
		if err == nil && why != nil {
			s.logRelaying(peer, why)
		}
		if guards.hold != nil {
			err = errors.Join(err, guards.hold.Close())
		}
		return errors.Join(err, p.pages.Close(), d.imports.drop(p.process))
	}
	p.pages.hide()
	p.board, err = overlay[pairBoard](p.pages), s.keepGuards(guards)
	s.mu.Lock()
	defer s.mu.Unlock()
	result.pair, s.pairs = p, append(s.pairs, p)
	return err
}

// reach opens the guards of a rank, whose process must be held, or says why this one cannot use its GPU's memory.
func (s *session) reach(o *offer) (guards, error) {
	if o.card.gpu != s.device.card.gpu && s.comm.Config().NoPeerAccess {
		return guards{}, errors.New("TUTTI_GPU_P2P is off")
	} else if err := s.device.reaches(&o.card); err != nil {
		return guards{}, err
	}
	return s.openGuards(o)
}

func (s *session) logRelaying(peer int, why error) {
	log := s.comm.Config().Log.Info
	if why == errBrokenPeerAccess {
		log = s.comm.Config().Log.Warn
	}
	log(fmt.Sprintf("tutti: ranks %d and %d relay GPU data through the host's memory: %v", s.comm.Rank(), peer, why))
}

// unmatched reports whether this rank has left a note that the peer has not taken.
func (p *pair) unmatched() bool {
	for i := range p.board.open[p.side] {
		if p.board.open[p.side][i].Load() != 0 {
			return true
		}
	}
	return false
}

func (p *pair) release(all bool) {
	for i := range pairEntries {
		p.ready(1-p.side, i).Store(released)
		if all {
			p.done(p.side, i).Store(released)
		}
	}
}
