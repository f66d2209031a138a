package gpu

import (
	"errors"
	"fmt"
	"sync"

	"github.com/tutti/tutti/internal/gpu/driver"
)

// imports are a GPU's mappings of the allocations of other processes.
type imports struct {
	driver driver.Driver
	mu     sync.Mutex
	owners map[process]*owner
}

type owner struct {
	holds    int
	pages    *pages             // of its ledger, once anything is mapped
	frees    uint64             // of its ledger, as last acted on
	mappings map[uint64]mapping // by the allocation's id
}

type mapping struct {
	addr driver.Ptr
	line int
}

// newImports returns those of a GPU that has mapped nothing.
func newImports(drv driver.Driver) *imports {
	return &imports{driver: drv, owners: map[process]*owner{}}
}

// hold keeps the mappings of p's memory until the matching drop.
func (im *imports) hold(p process) {
	im.mu.Lock()
	defer im.mu.Unlock()
	if im.owners[p] == nil {
		im.owners[p] = &owner{mappings: map[uint64]mapping{}}
	}
	im.owners[p].holds++
}

// drop undoes hold.
func (im *imports) drop(p process) (err error) {
	im.mu.Lock()
	defer im.mu.Unlock()
	o := im.owners[p]
	if o.holds--; o.holds > 0 {
		return nil
	}
	delete(im.owners, p)
	for _, m := range o.mappings {
		err = errors.Join(err, im.driver.Unmap(m.addr))
	}
	if o.pages != nil {
		err = errors.Join(err, o.pages.Close())
	}
	return err
}

// unmapFreed gives up the mappings of what their owners have withdrawn.
func (im *imports) unmapFreed() {
	im.mu.Lock()
	defer im.mu.Unlock()
	for _, o := range im.owners {
		if o.pages != nil {
			_ = o.prune(im.driver) // it fails only after a fault, which the next call reports
		}
	}
}

// resolve returns the address at which the GPU sees the memory of a held process.
func (im *imports) resolve(p process, r *ref) (_ driver.Ptr, err error) {
	if p == self() || r.addr == 0 {
		return r.addr, nil
	}
	im.mu.Lock()
	defer im.mu.Unlock()
	o := im.owners[p]
	if o.pages == nil {
		if o.pages, err = openPages(p.ledger); err != nil {
			return 0, err
		}
	}
	if err := o.prune(im.driver); err != nil {
		return 0, err
	}
	m, ok := o.mappings[r.in.ID]
	if !ok {
		handle := r.handle
		if m.addr, err = im.driver.Map(&handle); err != nil {
			return 0, fmt.Errorf("mapping a peer's GPU memory: %w", err)
		}
		m.line = r.line
		o.mappings[r.in.ID] = m
	}
	return m.addr + (r.addr - r.in.Base), nil
}

// prune gives up the mappings of what the owner has freed. No queued work uses such memory.
func (o *owner) prune(drv driver.Driver) (err error) {
	ledger := overlay[ledger](o.pages)
	frees := ledger.frees.Load()
	if frees == o.frees {
		return nil
	}
	o.frees = frees
	for id, m := range o.mappings {
		if ledger.ids[m.line].Load() != id {
			delete(o.mappings, id)
			err = errors.Join(err, drv.Unmap(m.addr))
		}
	}
	return err
}
