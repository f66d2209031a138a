package gpu

import (
	"errors"
	"math/bits"
	"slices"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/gpu/driver"
)

const (
	// stagingBytes is large because each piece costs processes that share a GPU two switches, or 300 µs.
	stagingBytes = 32 << 20

	// allocationGranule is the least that the driver gives an allocation of its own, and does not pack with others.
	allocationGranule = 2 << 20

	// keptBytes is how much scratch and pinned memory a Device's lanes keep while they are idle.
	keptBytes = 192 << 20
)

// reachable returns a ref through which peers use r, unless they cannot. If they all use this very context, that is
// so only of another GPU's memory.
func (l *lane) reachable(r region, sameContext bool) (ref, bool) {
	if r.bytes == 0 {
		return ref{}, true
	} else if sameContext && !r.in.Foreign {
		return ref{addr: r.addr}, true
	}
	exported, err := l.session.device.exports.export(r)
	return exported, err == nil
}

// stagingBuffer returns scratch memory that peers can use.
func (l *lane) stagingBuffer(bytes int, sameContext bool) ref {
	r, ok := l.reachable(l.takeScratch(bytes), sameContext)
	if !ok {
		l.check(errNotExportable)
	}
	return r
}

// clone returns a copy of r in scratch memory.
func (l *lane) clone(r region) region {
	stand := l.takeScratch(r.bytes)
	l.copy(stand.addr, r.addr, r.bytes)
	return stand
}

func (l *lane) takeScratch(bytes int) region {
	if bytes == 0 || l.err != nil {
		return region{}
	}
	b, offset, err := l.scratch.take(l, bytes, l.deviceBlock)
	if !l.check(err) {
		return region{}
	}
	return b.slice(offset, bytes)
}

// takePinned returns host memory, and its address on the GPU.
func (l *lane) takePinned(bytes int) ([]byte, driver.Ptr) {
	if bytes == 0 || l.err != nil {
		return nil, 0
	}
	b, offset, err := l.pinned.take(l, bytes, l.pinnedBlock)
	if !l.check(err) {
		return nil, 0
	}
	return b.pages.mem[offset:][:bytes], b.addr + driver.Ptr(offset)
}

// Borrow returns GPU memory with the length and type of v, for the work on s up to the end of a call on c. Release
// must follow that call. In a capture the memory is the graph's.
func (s *Stream) Borrow(c *comm.Comm, v buffer.View) (_ buffer.View, release func(), err error) {
	ss, capture, err := s.prepare(c)
	if err != nil {
		return buffer.View{}, nil, err
	}
	l, err := ss.laneOf(s, capture)
	if err != nil {
		return buffer.View{}, nil, err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	b, offset, err := l.lent.take(l, v.Size(), l.deviceBlock)
	if err != nil {
		return buffer.View{}, nil, err
	}
	l.borrowers++
	return s.View(b.addr+driver.Ptr(offset), v.Len(), v.Type()), func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		if l.borrowers--; l.borrowers == 0 {
			l.lent.rewind(cursor{})
		}
	}, nil
}

// A block is an allocation of an arena: of GPU memory, or else of pinned pages.
type block struct {
	region
	pages *pages
}

func (l *lane) deviceBlock(bytes int) (block, error) {
	r, err := l.session.device.alloc(bytes)
	return block{region: r}, err
}

func (l *lane) pinnedBlock(bytes int) (block, error) {
	p, err := networkPages(l.driver, bytes)
	if err != nil {
		return block{}, err
	}
	return block{region{addr: p.addr, bytes: bytes}, p}, nil
}

// An arena hands out its blocks from first to last, and afresh after a rewind. The order of its lane's stream makes
// that safe. When it grows, it gives up the blocks that were too small.
type arena struct {
	blocks []block
	cursor
}

// A cursor is how much of an arena is in use.
type cursor struct{ block, offset int }

func (a *arena) rewind(to cursor) { a.cursor = to }

func (a *arena) take(l *lane, bytes int, alloc func(int) (block, error)) (block, int, error) {
	const alignment = 256
	unused := a.block + min(a.offset, 1)
	for at := a.cursor; at.block < len(a.blocks); at = (cursor{at.block + 1, 0}) {
		if at.offset+bytes <= a.blocks[at.block].bytes {
			a.cursor = cursor{at.block, at.offset + roundUp(bytes, alignment)}
			return a.blocks[at.block], at.offset, nil
		}
	}
	if l.graph == nil {
		if err := a.drop(l, unused); err != nil {
			return block{}, 0, err
		}
	}
	b, err := alloc(roundUp(bytes, min(max(1<<bits.Len(uint(bytes-1)), allocationGranule), stagingBytes)))
	if err != nil {
		return block{}, 0, err
	}
	l.session.device.scratchBytes.Add(int64(b.bytes))
	a.blocks, a.cursor = append(a.blocks, b), cursor{len(a.blocks), roundUp(bytes, alignment)}
	return b, 0, nil
}

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

// drop frees the blocks from one on, once the lane's calls so far are over.
func (a *arena) drop(l *lane, first int) (err error) {
	if first < len(a.blocks) && l.graph == nil && !l.session.faulted.Load() {
		noteWait(l.finished.cell, l.issued.Load())
	}
	for _, b := range a.blocks[first:] {
		if l.session.device.scratchBytes.Add(-int64(b.bytes)); b.pages != nil {
			err = errors.Join(err, b.pages.Close())
		} else {
			err = errors.Join(err, l.driver.Free(b.addr))
			l.session.device.exports.noteFree()
		}
	}
	a.blocks = a.blocks[:first]
	return err
}

func (l *lane) dropScratch() error {
	return errors.Join(l.scratch.drop(l, 0), l.pinned.drop(l, 0), l.lent.drop(l, 0))
}

// trimScratch takes their memory from the lanes that have been idle since it last looked, while there is too much.
func (s *session) trimScratch() {
	s.mu.Lock()
	lanes := slices.Clone(s.lanes)
	s.mu.Unlock()
	for _, l := range lanes {
		if l.graph != nil || !l.mu.TryLock() {
			continue
		}
		issued := l.issued.Load()
		if issued == l.trimmed && !l.busy() && l.borrowers == 0 && s.device.scratchBytes.Load() > keptBytes {
			_ = l.dropScratch() // it fails only after a fault, which the next call reports
		}
		l.trimmed = issued
		l.mu.Unlock()
	}
}
