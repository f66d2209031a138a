package ipc

import (
	"errors"
	"fmt"
	"sync"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/mem"
)

// Imports are a GPU's mappings of the allocations of other processes.
type Imports struct {
	driver driver.Driver
	mu     sync.Mutex
	owners map[Process]*owner
}

type owner struct {
	holds    int
	pages    *mem.Pages         // of its export table, once anything is mapped
	frees    uint64             // of its export table, as last acted on
	mappings map[uint64]mapping // by the allocation's id
}

type mapping struct {
	addr driver.Ptr
	line int
}

// NewImports returns those of a GPU that has mapped nothing.
func NewImports(drv driver.Driver) *Imports {
	return &Imports{driver: drv, owners: map[Process]*owner{}}
}

// Hold keeps the mappings of p's memory until the matching drop.
func (im *Imports) Hold(p Process) {
	im.mu.Lock()
	defer im.mu.Unlock()
	if im.owners[p] == nil {
		im.owners[p] = &owner{mappings: map[uint64]mapping{}}
	}
	im.owners[p].holds++
}

// Drop undoes hold.
func (im *Imports) Drop(p Process) (err error) {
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

// UnmapFreed gives up the mappings of what their owners have withdrawn.
func (im *Imports) UnmapFreed() {
	im.mu.Lock()
	defer im.mu.Unlock()
	for _, o := range im.owners {
		if o.pages != nil {
			_ = o.prune(im.driver) // it fails only after a fault, which the next call reports
		}
	}
}

// Resolve returns the address at which the GPU sees the memory of a held process.
func (im *Imports) Resolve(p Process, r *Ref) (_ driver.Ptr, err error) {
	if p == Self() || r.Addr == 0 {
		return r.Addr, nil
	}
	im.mu.Lock()
	defer im.mu.Unlock()
	o := im.owners[p]
	if o.pages == nil {
		if o.pages, err = mem.OpenPages(p.exportTable); err != nil {
			return 0, err
		}
	}
	if err := o.prune(im.driver); err != nil {
		return 0, err
	}
	m, ok := o.mappings[r.In.ID]
	if !ok {
		handle := r.Handle
		if m.addr, err = im.driver.Map(&handle); err != nil {
			return 0, fmt.Errorf("mapping a peer's GPU memory: %w", err)
		}
		m.line = r.line
		o.mappings[r.In.ID] = m
	}
	return m.addr + (r.Addr - r.In.Base), nil
}

// prune gives up the mappings of what the owner has freed. No queued work uses such memory.
func (o *owner) prune(drv driver.Driver) (err error) {
	exportTable := mem.Overlay[exportTable](o.pages)
	frees := exportTable.frees.Load()
	if frees == o.frees {
		return nil
	}
	o.frees = frees
	for id, m := range o.mappings {
		if exportTable.ids[m.line].Load() != id {
			delete(o.mappings, id)
			err = errors.Join(err, drv.Unmap(m.addr))
		}
	}
	return err
}
