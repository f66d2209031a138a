// Package mirror keeps memory of a client alike with its mirror on the server, which kernels use in its place.
//
// Each end compares its memory with what the two last agreed on, and sends the bytes that differ. So neither undoes the
// other's writes to other bytes. Nobody sees in what order a program or a kernel has written. But a flag tends to lie
// behind its data, or in a smaller block, so changes are stored in that order, and looked for in the opposite one.
package mirror

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/remotegpu/protocol"
)

// A Set is one end's blocks. Any goroutine may use it.
type Set struct {
	conn   *protocol.Conn
	follow sync.Once

	mu     sync.Mutex // held for no wait
	blocks []*block   // the smallest first
}

// A block is the aligned words that hold some memory.
type block struct {
	id          protocol.ID
	words       []uint64
	first, last uint8 // the bytes of those two words that belong to it
	agreed      []uint64
	changed     []uint8 // for each word, the bytes that are yet to be sent
	pieces      []int   // those that have any
}

// pieceWords is how many words are compared at once.
const pieceWords = protocol.MaxRun

// NewSet returns a set that sends its changes on conn.
func NewSet(conn *protocol.Conn) *Set { return &Set{conn: conn} }

// Add adds memory. That of the other end must be as long and be aligned alike, and one of the two must hold only zeros.
func (s *Set) Add(id protocol.ID, mem []byte) {
	before := int(buffer.Address(mem) % 8)
	n := (before + len(mem) + 7) / 8
	b := &block{
		id: id, words: unsafe.Slice((*uint64)(unsafe.Add(unsafe.Pointer(&mem[0]), -before)), n),
		first: 0xff << before, last: 0xff >> (8*n - before - len(mem)), agreed: make([]uint64, n), changed: make([]uint8, n),
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.blocks = append(s.blocks, b)
	slices.SortStableFunc(s.blocks, func(a, b *block) int { return cmp.Compare(len(a.words), len(b.words)) })
	s.follow.Do(func() { go s.poll() })
}

// Remove ends all use of a block's memory.
func (s *Set) Remove(id protocol.ID) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.blocks = slices.DeleteFunc(s.blocks, func(b *block) bool { return b.id == id })
}

// poll sends the changes that no call follows. It takes at most a tenth of a core.
func (s *Set) poll() {
	for {
		start := time.Now()
		sent := s.Publish()
		pause := max(9*time.Since(start), time.Millisecond)
		if sent {
			s.conn.Flush()
		}
		select {
		case <-time.After(pause):
		case <-s.conn.Closed():
			return
		}
	}
}

// Publish adds what this end has written to the connection's batch, and reports whether there was any.
func (s *Set) Publish() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.scan() {
		return false
	}
	for again := 3; again > 0 && s.scan(); again-- { // for the data of a flag that lies ahead of it
	}
	var patch protocol.Patch
	for _, b := range slices.Backward(s.blocks) {
		for _, r := range b.takeRuns() {
			if patch.Runs = append(patch.Runs, r); len(patch.Runs) == protocol.MaxRuns {
				s.conn.Add(0, &patch, nil)
				patch.Runs = nil
			}
		}
	}
	s.conn.Add(0, &patch, nil)
	return true
}

func (s *Set) scan() (found bool) {
	for _, b := range s.blocks {
		for piece := (len(b.words) - 1) / pieceWords; piece >= 0; piece-- {
			if b.scan(piece) {
				found, b.pieces = true, append(b.pieces, piece)
			}
		}
	}
	return found
}

func (b *block) bounds(piece int) (from, to int) {
	return piece * pieceWords, min((piece+1)*pieceWords, len(b.words))
}

func (b *block) scan(piece int) (found bool) {
	from, to := b.bounds(piece)
	if bytes.Equal(buffer.Raw(b.words[from:to]), buffer.Raw(b.agreed[from:to])) {
		return false
	}
	for i := to - 1; i >= from; i-- {
		if word := atomic.LoadUint64(&b.words[i]); word != b.agreed[i] {
			differ := nonzeroBytes(word^b.agreed[i]) & b.own(i)
			b.agreed[i], b.changed[i], found = word, b.changed[i]|differ, found || differ != 0
		}
	}
	return found
}

// own returns the bytes of a word that belong to b.
func (b *block) own(word int) uint8 {
	set := uint8(0xff)
	if word == 0 {
		set &= b.first
	}
	if word == len(b.words)-1 {
		set &= b.last
	}
	return set
}

// takeRuns returns the changes in the order of their addresses, but with the first word next to last, in case it is a flag.
func (b *block) takeRuns() (runs []protocol.Run) {
	slices.Sort(b.pieces)
	for _, piece := range slices.Compact(b.pieces) {
		from, to := b.bounds(piece)
		for ; b.changed[from] == 0; from++ {
		}
		for ; b.changed[to-1] == 0; to-- {
		}
		runs = append(runs, protocol.Run{Mirror: b.id, At: from, Words: buffer.Raw(b.agreed[from:to]), Changed: slices.Clone(b.changed[from:to])})
		clear(b.changed[from:to])
	}
	if b.pieces = nil; len(runs) == 0 {
		return nil
	}
	first := cut(runs[0], 0)
	return append(runs, first, cut(runs[len(runs)-1], len(runs[len(runs)-1].Changed)-1))
}

// cut takes a word out of a run.
func cut(r protocol.Run, i int) protocol.Run {
	word := protocol.Run{Mirror: r.Mirror, At: r.At + i, Words: r.Words[8*i:][:8], Changed: []uint8{r.Changed[i]}}
	r.Changed[i] = 0
	return word
}

// Apply stores what the other end has written, each word at once. It passes over blocks that have been removed.
func (s *Set) Apply(patch *protocol.Patch) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, r := range patch.Runs {
		known := slices.IndexFunc(s.blocks, func(b *block) bool { return b.id == r.Mirror })
		if known < 0 {
			continue
		}
		b := s.blocks[known]
		if len(r.Words) != 8*len(r.Changed) || r.At+len(r.Changed) > len(b.words) {
			return protocol.Errorf(protocol.InvalidValue, "a patch runs past the end of its mirror")
		}
		for i, set := range r.Changed {
			b.store(r.At+i, binary.LittleEndian.Uint64(r.Words[8*i:]), set&b.own(r.At+i))
		}
	}
	return nil
}

func (b *block) store(i int, value uint64, set uint8) {
	var mask uint64
	for k := range 8 {
		mask |= uint64(set>>k&1) * 0xff << (8 * k)
	}
	b.agreed[i] = b.agreed[i]&^mask | value&mask
	for done := set == 0; !done; {
		old := atomic.LoadUint64(&b.words[i])
		done = atomic.CompareAndSwapUint64(&b.words[i], old, old&^mask|value&mask)
	}
}

func nonzeroBytes(word uint64) (set uint8) {
	for k := range 8 {
		set |= min(uint8(word>>(8*k)), 1) << k
	}
	return set
}
