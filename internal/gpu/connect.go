package gpu

import (
	"context"
	"encoding/binary"

	"github.com/tutti/tutti/internal/comm"
)

// requestConnection asks a peer for something that it makes only on demand. It opens no link, and waits for nobody.
func requestConnection(c *comm.Comm, peer int) {
	c.Tell(peer, binary.AppendUvarint(nil, uint64(c.Rank())))
}

// serveRequests calls answer with each rank that has asked this one on c, until quit is closed.
func serveRequests(c *comm.Comm, quit <-chan struct{}, answer func(peer int)) {
	for seen := 0; ; {
		notes, more := c.Posted()
		for ; seen < len(notes); seen++ {
			if peer, n := binary.Uvarint(notes[seen]); n == len(notes[seen]) && peer < uint64(c.Size()) {
				answer(int(peer))
			}
		}
		select {
		case <-more:
		case <-quit:
			return
		}
	}
}

// requestPairs has the peers that this rank has yet to pair with do their part at once. If each did so only in its
// own message, three ranks that all start with a different neighbour would wait for each other.
func (s *session) requestPairs(transfers []transfer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, t := range transfers {
		if t.peer != s.comm.Rank() && s.pairings[t.peer] == nil && s.near(t.peer) {
			s.pairings[t.peer] = &pairing{}
			requestConnection(s.control, t.peer)
		}
	}
}

// servePairRequests may be held up by the driver's locks, but no stream waits for it: only the peer's call does.
func (s *session) servePairRequests() {
	serveRequests(s.control, s.quit, func(peer int) {
		if err := s.connect(context.Background(), []int{peer}); err != nil {
			s.comm.Fail(err)
		}
	})
}
