package stream

import (
	"errors"
	"math/bits"
	"slices"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/ipc"
	"github.com/tutti/tutti/internal/gpu/mem"
)

const (
	// stagingBytes is large because each piece costs processes that share a GPU two switches, or 300 µs.
	stagingBytes = 32 << 20

	// AllocationGranule is the least that the driver gives an allocation of its own, and does not pack with others.
	AllocationGranule = 2 << 20

	// keptBytes is how much scratch and pinned memory a Device's stream states keep while they are idle.
	keptBytes = 192 << 20
)

// Reachable returns a ref through which peers use r, unless they cannot. If they all use this very context, that is
// so only of another GPU's memory.
func (st *State) Reachable(r mem.Region, sameContext bool) (ipc.Ref, bool) {
	if r.Bytes == 0 {
		return ipc.Ref{}, true
	} else if sameContext && !r.In.Foreign {
		return ipc.Ref{Addr: r.Addr}, true
	}
	exported, err := st.session.Device.Exports.Export(r)
	return exported, err == nil
}

// StagingBuffer returns scratch memory that peers can use.
func (st *State) StagingBuffer(bytes int, sameContext bool) ipc.Ref {
	r, ok := st.Reachable(st.TakeScratch(bytes), sameContext)
	if !ok {
		st.Check(ipc.ErrNotExportable)
	}
	return r
}

// Clone returns a copy of r in scratch memory.
func (st *State) Clone(r mem.Region) mem.Region {
	stand := st.TakeScratch(r.Bytes)
	st.Load(stand.Addr, r, 0, r.Bytes)
	return stand
}

// TakeScratch returns GPU memory for the rest of the call.
func (st *State) TakeScratch(bytes int) mem.Region {
	if bytes == 0 || st.err != nil {
		return mem.Region{}
	}
	b, offset, err := st.scratch.take(st, bytes, st.deviceBlock)
	if !st.Check(err) {
		return mem.Region{}
	}
	return b.Slice(offset, bytes)
}

// TakePinned returns host memory, and its address on the GPU.
func (st *State) TakePinned(bytes int) ([]byte, driver.Ptr) {
	if bytes == 0 || st.err != nil {
		return nil, 0
	}
	b, offset, err := st.pinned.take(st, bytes, st.pinnedBlock)
	if !st.Check(err) {
		return nil, 0
	}
	return b.pages.Mem[offset:][:bytes], b.Addr + driver.Ptr(offset)
}

const countersPerPage = 64

type counterPage [countersPerPage]mem.Cell

// TakeCounters returns n flags between the stream and the host, with the first of so many values that none has reached.
// They are the same flags each time.
func (st *State) TakeCounters(n, values int) (flags []FlagValue) {
	for len(st.counted)*countersPerPage < n {
		p, err := mem.PinnedPages(st.driver, mem.SizeOf[counterPage]())
		if !st.Check(err) {
			return nil
		}
		p.Hide()
		st.session.mu.Lock()
		st.counted = append(st.counted, p)
		st.session.mu.Unlock()
	}
	for i := range n {
		p := st.counted[i/countersPerPage]
		if flags = append(flags, FlagValue{p.Flag(&mem.Overlay[counterPage](p)[i%countersPerPage]), st.count + 1}); st.graph != nil {
			st.Write(flags[i].Flag, 0)
		}
	}
	if st.graph == nil {
		st.count += uint64(values)
	}
	return flags
}

// A block is an allocation of an arena: of GPU memory, or else of pinned pages.
type block struct {
	mem.Region
	pages *mem.Pages
}

func (st *State) deviceBlock(bytes int) (block, error) {
	r, err := st.session.Device.Alloc(bytes)
	return block{Region: r}, err
}

func (st *State) pinnedBlock(bytes int) (block, error) {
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

func (a *arena) take(st *State, bytes int, alloc func(int) (block, error)) (block, int, error) {
	const alignment = 256
	unused := a.block + min(a.offset, 1)
	for at := a.cursor; at.block < len(a.blocks); at = (cursor{at.block + 1, 0}) {
		if at.offset+bytes <= a.blocks[at.block].Bytes {
			a.cursor = cursor{at.block, at.offset + RoundUp(bytes, alignment)}
			return a.blocks[at.block], at.offset, nil
		}
	}
	if st.graph == nil {
		if err := a.drop(st, unused); err != nil {
			return block{}, 0, err
		}
	}
	b, err := alloc(RoundUp(bytes, min(max(1<<bits.Len(uint(bytes-1)), AllocationGranule), stagingBytes)))
	if err != nil {
		return block{}, 0, err
	}
	st.session.Device.scratchBytes.Add(int64(b.Bytes))
	a.blocks, a.cursor = append(a.blocks, b), cursor{len(a.blocks), RoundUp(bytes, alignment)}
	return b, 0, nil
}

// RoundUp returns the least multiple of unit that is at least n.
func RoundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

// drop frees the blocks from one on, once the stream's calls so far are over.
func (a *arena) drop(st *State, first int) (err error) {
	if first < len(a.blocks) && st.graph == nil && !st.session.faulted.Load() {
		mem.NoteWait(st.finished.Cell, st.issued.Load())
	}
	for _, b := range a.blocks[first:] {
		if st.session.Device.scratchBytes.Add(-int64(b.Bytes)); b.pages != nil {
			err = errors.Join(err, b.pages.Close())
		} else {
			err = errors.Join(err, st.driver.Free(b.Addr))
			st.session.Device.Exports.NoteFree()
		}
	}
	a.blocks = a.blocks[:first]
	return err
}

func (st *State) dropScratch() error {
	return errors.Join(st.scratch.drop(st, 0), st.pinned.drop(st, 0), st.borrowed.drop(st, 0))
}

// trimScratch takes their memory from the stream states that have been idle since it last looked, while there is too
// much.
func (s *Session) trimScratch() {
	s.mu.Lock()
	states := slices.Clone(s.states)
	s.mu.Unlock()
	for _, st := range states {
		if st.graph != nil || !st.mu.TryLock() {
			continue
		}
		issued := st.issued.Load()
		if issued == st.trimmed && !st.busy() && st.borrowers == 0 && s.Device.scratchBytes.Load() > keptBytes {
			_ = st.dropScratch() // it fails only after a fault, which the next call reports
		}
		st.trimmed = issued
		st.mu.Unlock()
	}
}

// Borrow is State.Borrow for the work on a stream up to the end of a call that has yet to begin. Release must follow that
// call. In a capture the memory is the graph's.
func (s *Session) Borrow(on *Stream, capture driver.Capture, bytes int) (_ driver.Ptr, release func(), err error) {
	st, err := s.stateOf(on, capture)
	if err != nil {
		return 0, nil, err
	}
	st.mu.Lock()
	defer st.mu.Unlock()
	addr, err := st.borrow(bytes)
	if err != nil {
		return 0, nil, err
	}
	st.borrowers++
	return addr, func() {
		st.mu.Lock()
		defer st.mu.Unlock()
		st.borrowers--
		st.returnBorrowed()
	}, nil
}

// Borrow returns room for a whole message, for the rest of the call. Pieces will not do where a peer may take one of an
// exchange's messages only after all of another. So what exceeds two staging buffers lies in the host's memory, unless
// that is a network away.
func (st *State) Borrow(bytes int) mem.Region {
	addr, err := st.borrow(bytes)
	if !st.Check(err) {
		return mem.Region{}
	}
	r, err := st.session.Device.Find(addr, bytes)
	st.Check(err)
	return r
}

func (st *State) borrow(bytes int) (driver.Ptr, error) {
	b, offset, err := st.borrowed.take(st, bytes, func(bytes int) (block, error) {
		d, onGPU := st.session.Device, bytes
		for _, b := range st.borrowed.blocks {
			if b.pages == nil {
				onGPU += b.Bytes
			}
		}
		if onGPU > 2*max(d.StagingBytes, AllocationGranule) && d.Server == nil {
			return st.pinnedBlock(bytes)
		}
		return st.deviceBlock(bytes)
	})
	return b.Addr + driver.Ptr(offset), err
}

func (st *State) returnBorrowed() {
	if st.borrowers == 0 {
		st.borrowed.rewind(cursor{})
	}
}

// A Usage is how much scratch and pinned memory a call has taken.
type Usage struct{ scratch, pinned, borrowed cursor }

// Used returns the present one.
func (st *State) Used() Usage { return Usage{st.scratch.cursor, st.pinned.cursor, st.borrowed.cursor} }

// Rewind lets the call's later work have the memory that it has taken since.
func (st *State) Rewind(to Usage) {
	st.scratch.cursor, st.pinned.cursor, st.borrowed.cursor = to.scratch, to.pinned, to.borrowed
}

// LeastPiece returns the unit of staging and of relaying.
func (d *Device) LeastPiece() int { return min(256<<10, d.StagingBytes) }
