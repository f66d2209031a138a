package gpu

import (
	"errors"
	"fmt"
	"sync"

	"github.com/tutti/tutti/internal/gpu/driver"
)

// imports are a Device's mappings of the allocations of other processes.
type imports struct {
	sync.Mutex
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

// hold keeps the mappings of p's memory until the matching drop.
func (d *Device) hold(p process) {
	d.imports.Lock()
	defer d.imports.Unlock()
	if d.imports.owners[p] == nil {
		d.imports.owners[p] = &owner{mappings: map[uint64]mapping{}}
	}
	d.imports.owners[p].holds++
}

func (d *Device) drop(p process) (err error) {
	d.imports.Lock()
	defer d.imports.Unlock()
	o := d.imports.owners[p]
	if o.holds--; o.holds > 0 {
		return nil
	}
	delete(d.imports.owners, p)
	for _, m := range o.mappings {
		err = errors.Join(err, d.driver.Unmap(m.addr))
	}
	if o.pages != nil {
		err = errors.Join(err, o.pages.Close())
	}
	return err
}

// reaches says why kernels on d cannot use the memory of the GPU that c describes, whose process must be held.
func (d *Device) reaches(c *card) error {
	switch {
	case c.process == d.card.process:
		return d.driver.Reach(c.ordinal)
	case c.gates.in.ID == 0:
		return errNotExportable
	}
	_, err := d.resolve(c.process, &c.gates)
	return err
}

// giveBack does, where no call comes to do it, what lets the GPU have freed memory again: it tells peers what this
// process has freed, and unmaps what they have. Errors follow only a fault, which the next call reports.
func (d *Device) giveBack() {
	d.exports.Lock()
	d.exports.sweep(d.driver)
	d.exports.Unlock()
	d.imports.Lock()
	for _, o := range d.imports.owners {
		if o.pages != nil {
			_ = o.unmapFreed(d.driver)
		}
	}
	d.imports.Unlock()
	catchUp()
}

// resolve returns the address at which d sees the memory of a held process.
func (d *Device) resolve(p process, r *ref) (_ driver.Ptr, err error) {
	if p == d.card.process || r.addr == 0 {
		return r.addr, nil
	}
	d.imports.Lock()
	defer d.imports.Unlock()
	o := d.imports.owners[p]
	if o.pages == nil {
		if o.pages, err = openPages(p.ledger); err != nil {
			return 0, err
		}
	}
	if err := o.unmapFreed(d.driver); err != nil {
		return 0, err
	}
	m, ok := o.mappings[r.in.ID]
	if !ok {
		handle := r.handle
		if m.addr, err = d.driver.Map(&handle); err != nil {
			return 0, fmt.Errorf("mapping a peer's GPU memory: %w", err)
		}
		m.line = r.line
		o.mappings[r.in.ID] = m
	}
	return m.addr + (r.addr - r.in.Base), nil
}

// unmapFreed gives up the mappings of what the owner has freed. No queued work uses such memory.
func (o *owner) unmapFreed(drv driver.Driver) (err error) {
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
