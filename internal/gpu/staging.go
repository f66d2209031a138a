package gpu

import (
	"errors"
	"math/bits"
	"slices"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/ipc"
	"github.com/tutti/tutti/internal/gpu/mem"
)

const (
	// stagingBytes is large because each piece costs processes that share a GPU two switches, or 300 µs.
	stagingBytes = 32 << 20

	// allocationGranule is the least that the driver gives an allocation of its own, and does not pack with others.
	allocationGranule = 2 << 20

	// keptBytes is how much scratch and pinned memory a Device's stream states keep while they are idle.
	keptBytes = 192 << 20
)

// reachable returns a ref through which peers use r, unless they cannot. If they all use this very context, that is
// so only of another GPU's memory.
func (st *streamState) reachable(r mem.Region, sameContext bool) (ipc.Ref, bool) {
	if r.Bytes == 0 {
		return ipc.Ref{}, true
	} else if sameContext && !r.In.Foreign {
		return ipc.Ref{Addr: r.Addr}, true
	}
	exported, err := st.session.device.exports.Export(r)
	return exported, err == nil
}

// stagingBuffer returns scratch memory that peers can use.
func (st *streamState) stagingBuffer(bytes int, sameContext bool) ipc.Ref {
	r, ok := st.reachable(st.takeScratch(bytes), sameContext)
	if !ok {
		st.check(ipc.ErrNotExportable)
	}
	return r
}

// clone returns a copy of r in scratch memory.
func (st *streamState) clone(r mem.Region) mem.Region {
	stand := st.takeScratch(r.Bytes)
	st.load(stand.Addr, r, 0, r.Bytes)
	return stand
}

func (st *streamState) takeScratch(bytes int) mem.Region {
	if bytes == 0 || st.err != nil {
		return mem.Region{}
	}
	b, offset, err := st.scratch.take(st, bytes, st.deviceBlock)
	if !st.check(err) {
		return mem.Region{}
	}
	return b.Slice(offset, bytes)
}

// takePinned returns host memory, and its address on the GPU.
func (st *streamState) takePinned(bytes int) ([]byte, driver.Ptr) {
	if bytes == 0 || st.err != nil {
		return nil, 0
	}
	b, offset, err := st.pinned.take(st, bytes, st.pinnedBlock)
	if !st.check(err) {
		return nil, 0
	}
	return b.pages.Mem[offset:][:bytes], b.Addr + driver.Ptr(offset)
}

const countersPerPage = 64

type counterPage [countersPerPage]mem.Cell

// takeCounters returns n flags between the stream and the host, with the first of so many values that none has reached.
// They are the same flags each time.
func (st *streamState) takeCounters(n, values int) (flags []flagValue) {
	for len(st.counted)*countersPerPage < n {
		p, err := mem.PinnedPages(st.driver, mem.SizeOf[counterPage]())
		if !st.check(err) {
			return nil
		}
		p.Hide()
		st.session.mu.Lock()
		st.counted = append(st.counted, p)
		st.session.mu.Unlock()
	}
	for i := range n {
		p := st.counted[i/countersPerPage]
		if flags = append(flags, flagValue{p.Flag(&mem.Overlay[counterPage](p)[i%countersPerPage]), st.count + 1}); st.graph != nil {
			st.write(flags[i].Flag, 0)
		}
	}
	if st.graph == nil {
		st.count += uint64(values)
	}
	return flags
}

// Borrow returns GPU memory with the length and type of v, for the work on s up to the end of a call on c. Release
// must follow that call. In a capture the memory is the graph's.
func (s *Stream) Borrow(c *comm.Comm, v buffer.View) (_ buffer.View, release func(), err error) {
	ss, capture, err := s.prepare(c)
	if err != nil {
		return buffer.View{}, nil, err
	}
	st, err := ss.streamStateOf(s, capture)
	if err != nil {
		return buffer.View{}, nil, err
	}
	st.mu.Lock()
	defer st.mu.Unlock()
	b, offset, err := st.borrowed.take(st, v.Size(), st.deviceBlock)
	if err != nil {
		return buffer.View{}, nil, err
	}
	st.borrowers++
	return s.View(b.Addr+driver.Ptr(offset), v.Len(), v.Type()), func() {
		st.mu.Lock()
		defer st.mu.Unlock()
		if st.borrowers--; st.borrowers == 0 {
			st.borrowed.rewind(cursor{})
		}
	}, nil
}

// A block is an allocation of an arena: of GPU memory, or else of pinned pages.
type block struct {
	mem.Region
	pages *mem.Pages
}

func (st *streamState) deviceBlock(bytes int) (block, error) {
	r, err := st.session.device.alloc(bytes)
	return block{Region: r}, err
}

func (st *streamState) pinnedBlock(bytes int) (block, error) {
	p, err := mem.NetworkPages(st.driver, bytes)
	if err != nil {
		return block{}, err
	}
	return block{mem.Region{Addr: p.Addr, Bytes: bytes}, p}, nil
}

// An arena hands out its blocks from first to last, and afresh after a rewind. The order of its stream makes
// that safe. When it grows, it gives up the blocks that were too small.
type arena struct {
	blocks []block
	cursor
}

// A cursor is how much of an arena is in use.
type cursor struct{ block, offset int }

func (a *arena) rewind(to cursor) { a.cursor = to }

func (a *arena) take(st *streamState, bytes int, alloc func(int) (block, error)) (block, int, error) {
	const alignment = 256
	unused := a.block + min(a.offset, 1)
	for at := a.cursor; at.block < len(a.blocks); at = (cursor{at.block + 1, 0}) {
		if at.offset+bytes <= a.blocks[at.block].Bytes {
			a.cursor = cursor{at.block, at.offset + roundUp(bytes, alignment)}
			return a.blocks[at.block], at.offset, nil
		}
	}
	if st.graph == nil {
		if err := a.drop(st, unused); err != nil {
			return block{}, 0, err
		}
	}
	b, err := alloc(roundUp(bytes, min(max(1<<bits.Len(uint(bytes-1)), allocationGranule), stagingBytes)))
	if err != nil {
		return block{}, 0, err
	}
	st.session.device.scratchBytes.Add(int64(b.Bytes))
	a.blocks, a.cursor = append(a.blocks, b), cursor{len(a.blocks), roundUp(bytes, alignment)}
	return b, 0, nil
}

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

// drop frees the blocks from one on, once the stream's calls so far are over.
func (a *arena) drop(st *streamState, first int) (err error) {
	if first < len(a.blocks) && st.graph == nil && !st.session.faulted.Load() {
		mem.NoteWait(st.finished.Cell, st.issued.Load())
	}
	for _, b := range a.blocks[first:] {
		if st.session.device.scratchBytes.Add(-int64(b.Bytes)); b.pages != nil {
			err = errors.Join(err, b.pages.Close())
		} else {
			err = errors.Join(err, st.driver.Free(b.Addr))
			st.session.device.exports.NoteFree()
		}
	}
	a.blocks = a.blocks[:first]
	return err
}

func (st *streamState) dropScratch() error {
	return errors.Join(st.scratch.drop(st, 0), st.pinned.drop(st, 0), st.borrowed.drop(st, 0))
}

// trimScratch takes their memory from the stream states that have been idle since it last looked, while there is too
// much.
func (s *session) trimScratch() {
	s.mu.Lock()
	streamStates := slices.Clone(s.streamStates)
	s.mu.Unlock()
	for _, st := range streamStates {
		if st.graph != nil || !st.mu.TryLock() {
			continue
		}
		issued := st.issued.Load()
		if issued == st.trimmed && !st.busy() && st.borrowers == 0 && s.device.scratchBytes.Load() > keptBytes {
			_ = st.dropScratch() // it fails only after a fault, which the next call reports
		}
		st.trimmed = issued
		st.mu.Unlock()
	}
}
