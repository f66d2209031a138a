package ipc

import (
	"crypto/rand"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/mem"
)

// A Ref names memory to a peer. It holds no Go pointer, so it can lie in shared memory.
//
// Mapping an allocation takes milliseconds, so peers keep their mappings. They look them up by the allocation's id,
// which the driver never uses twice, so an address that is freed and reused cannot hit a stale one.
type Ref struct {
	Addr   driver.Ptr // in its owner's process; zero for no memory
	In     driver.Allocation
	Handle driver.Handle
	line   int // of its owner's export table
}

// A Process is named at random, because containers share process ids.
type Process struct {
	ID          [16]byte
	exportTable mem.PagesName
}

// An exportTable is shared memory in which a process lists the allocations that it has exported and not freed. A mapping
// keeps memory alive, so peers look there for those that they should give up.
type exportTable struct {
	frees atomic.Uint64          // rises after a line is cleared
	ids   [1 << 16]atomic.Uint64 // only the pages that are used cost memory
}

// An exporter writes this process's export table.
type exporter struct {
	process     Process
	exportTable *exportTable // nil where there is no shared memory

	mu     sync.Mutex
	used   int
	vacant []int
}

var thisProcess = sync.OnceValue(func() *exporter {
	k := new(exporter)
	rand.Read(k.process.ID[:])
	if p, err := mem.CreatePages(mem.SizeOf[exportTable](), false); err == nil {
		k.process.exportTable, k.exportTable = p.Name, mem.Overlay[exportTable](p)
	}
	return k
})

func (k *exporter) enter(id uint64) (line int, ok bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	switch n := len(k.vacant); {
	case n > 0:
		line, k.vacant = k.vacant[n-1], k.vacant[:n-1]
	case k.exportTable != nil && k.used < len(k.exportTable.ids):
		line, k.used = k.used, k.used+1
	default:
		return 0, false
	}
	k.exportTable.ids[line].Store(id)
	return line, true
}

func (k *exporter) remove(line int) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.exportTable.ids[line].Store(0)
	k.exportTable.frees.Add(1)
	k.vacant = append(k.vacant, line)
}

// Exports are the allocations of a GPU that peers may have mapped.
type Exports struct {
	driver driver.Driver
	mu     sync.Mutex
	byID   map[uint64]Ref
	uses   int         // since the last sweep
	stale  atomic.Bool // something has been freed
}

// NewExports returns those of a GPU that has exported nothing.
func NewExports(drv driver.Driver) *Exports { return &Exports{driver: drv, byID: map[uint64]Ref{}} }

// Self returns the name of this process.
func Self() Process { return thisProcess().process }

// sweepEvery bounds how many exports pass between sweeps, each of which takes a call of the driver per allocation.
const sweepEvery = 1024

// ErrNotExportable is what export returns for such memory as the stream-ordered allocator's.
var ErrNotExportable = errors.New("the memory cannot be shared with other processes")

// Export returns a ref to r that other processes can resolve.
func (e *Exports) Export(r mem.Region) (Ref, error) {
	if !r.In.Exportable {
		return Ref{}, ErrNotExportable
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	known, ok := e.byID[r.In.ID]
	if e.uses++; !ok || e.uses >= sweepEvery || e.stale.Load() {
		e.sweep()
	}
	if !ok {
		handle, err := e.driver.Export(r.In.Base)
		if err != nil {
			return Ref{}, err
		}
		line, ok := thisProcess().enter(r.In.ID)
		if !ok {
			return Ref{}, ErrNotExportable
		}
		known = Ref{In: r.In, Handle: handle, line: line}
		e.byID[r.In.ID] = known
	}
	known.Addr = r.Addr
	return known, nil
}

// NoteFree has the next export look for what has been freed.
func (e *Exports) NoteFree() { e.stale.Store(true) }

// WithdrawFreed tells peers of the allocations that have been freed. Frameworks do not tell when they free one.
func (e *Exports) WithdrawFreed() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.sweep()
}

func (e *Exports) sweep() {
	e.uses = 0
	e.stale.Store(false)
	for id, r := range e.byID {
		if now, err := e.driver.Find(r.In.Base); err == nil && now.ID != id {
			delete(e.byID, id)
			thisProcess().remove(r.line)
		}
	}
}
