package gpu

import (
	"crypto/rand"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/tutti/tutti/internal/gpu/driver"
)

// A ref names memory to a peer. It holds no Go pointer, so it can lie in shared memory.
//
// Mapping an allocation takes milliseconds, so peers keep their mappings. They look them up by the allocation's id,
// which the driver never uses twice, so an address that is freed and reused cannot hit a stale one.
type ref struct {
	addr   driver.Ptr // in its owner's process; zero for no memory
	in     driver.Allocation
	handle driver.Handle
	line   int // of its owner's ledger
}

// A process is named at random, because containers share process ids.
type process struct {
	id     [16]byte
	ledger pagesName
}

// A ledger is shared memory in which a process lists the allocations that it has exported and not freed. A mapping
// keeps memory alive, so peers look there for those that they should give up.
type ledger struct {
	frees atomic.Uint64          // rises after a line is cleared
	ids   [1 << 16]atomic.Uint64 // only the pages that are used cost memory
}

// A keeper writes this process's ledger.
type keeper struct {
	process process
	ledger  *ledger // nil where there is no shared memory

	mu     sync.Mutex
	used   int
	vacant []int
}

var thisProcess = sync.OnceValue(func() *keeper {
	k := new(keeper)
	rand.Read(k.process.id[:])
	if p, err := createPages(sizeOf[ledger](), false); err == nil {
		k.process.ledger, k.ledger = p.name, overlay[ledger](p)
	}
	return k
})

func (k *keeper) enter(id uint64) (line int, ok bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	switch n := len(k.vacant); {
	case n > 0:
		line, k.vacant = k.vacant[n-1], k.vacant[:n-1]
	case k.ledger != nil && k.used < len(k.ledger.ids):
		line, k.used = k.used, k.used+1
	default:
		return 0, false
	}
	k.ledger.ids[line].Store(id)
	return line, true
}

func (k *keeper) strike(line int) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.ledger.ids[line].Store(0)
	k.ledger.frees.Add(1)
	k.vacant = append(k.vacant, line)
}

// exports are the allocations of a GPU that peers may have mapped.
type exports struct {
	driver driver.Driver
	mu     sync.Mutex
	byID   map[uint64]ref
	uses   int         // since the last sweep
	stale  atomic.Bool // something has been freed
}

// newExports returns those of a GPU that has exported nothing.
func newExports(drv driver.Driver) *exports { return &exports{driver: drv, byID: map[uint64]ref{}} }

// self returns the name of this process.
func self() process { return thisProcess().process }

// sweepEvery bounds how many exports pass between sweeps, each of which takes a call of the driver per allocation.
const sweepEvery = 1024

// errNotExportable is what export returns for such memory as the stream-ordered allocator's.
var errNotExportable = errors.New("the memory cannot be shared with other processes")

// export returns a ref to r that other processes can resolve.
func (e *exports) export(r region) (ref, error) {
	if !r.in.Exportable {
		return ref{}, errNotExportable
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	known, ok := e.byID[r.in.ID]
	if e.uses++; !ok || e.uses >= sweepEvery || e.stale.Load() {
		e.sweep()
	}
	if !ok {
		handle, err := e.driver.Export(r.in.Base)
		if err != nil {
			return ref{}, err
		}
		line, ok := thisProcess().enter(r.in.ID)
		if !ok {
			return ref{}, errNotExportable
		}
		known = ref{in: r.in, handle: handle, line: line}
		e.byID[r.in.ID] = known
	}
	known.addr = r.addr
	return known, nil
}

// noteFree has the next export look for what has been freed.
func (e *exports) noteFree() { e.stale.Store(true) }

// withdrawFreed tells peers of the allocations that have been freed. Frameworks do not tell when they free one.
func (e *exports) withdrawFreed() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.sweep()
}

func (e *exports) sweep() {
	e.uses = 0
	e.stale.Store(false)
	for id, r := range e.byID {
		if now, err := e.driver.Find(r.in.Base); err == nil && now.ID != id {
			delete(e.byID, id)
			thisProcess().strike(r.line)
		}
	}
}
