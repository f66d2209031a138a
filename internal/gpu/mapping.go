package gpu

import (
	"errors"
	"fmt"
	"slices"
	"sync"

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
	freed  [8]uint64 // the owner's latest allocations to be freed, which a mapping would keep alive
}

// exports are the allocations of this process that peers may have mapped.
type exports struct {
	sync.Mutex
	byID  map[uint64]ref
	freed [8]uint64
}

var errNotExportable = errors.New("the memory cannot be shared with other processes")

// export returns a ref to r that other processes can resolve.
func (d *Device) export(r region) (ref, error) {
	if !r.in.Exportable {
		return ref{}, errNotExportable
	}
	e := &d.exports
	e.Lock()
	defer e.Unlock()
	known, ok := e.byID[r.in.ID]
	if !ok {
		handle, err := d.driver.Export(r.in.Base)
		if err != nil {
			return ref{}, err
		}
		e.sweep(d.driver)
		known = ref{in: r.in, handle: handle}
		e.byID[r.in.ID] = known
	}
	known.addr, known.freed = r.addr, e.freed
	return known, nil
}

// sweep forgets the allocations that have been freed. Frameworks do not tell when they free one.
func (e *exports) sweep(drv driver.Driver) {
	if e.byID == nil {
		e.byID = map[uint64]ref{}
	}
	for id, r := range e.byID {
		if now, err := drv.Find(r.in.Base); err == nil && now.ID != id {
			delete(e.byID, id)
			copy(e.freed[1:], e.freed[:])
			e.freed[0] = id
		}
	}
}

// imports are this process's mappings of the allocations of others.
type imports struct {
	sync.Mutex
	owners map[process]*owner
}

type owner struct {
	holds    int
	freed    [8]uint64 // as last acted on
	mappings map[uint64]mapping
}

type mapping struct {
	addr driver.Ptr
	of   driver.Allocation
}

// hold keeps the mappings of p's memory until the matching drop.
func (d *Device) hold(p process) {
	d.imports.Lock()
	defer d.imports.Unlock()
	if d.imports.owners == nil {
		d.imports.owners = map[process]*owner{}
	}
	if d.imports.owners[p] == nil {
		d.imports.owners[p] = &owner{mappings: map[uint64]mapping{}}
	}
	d.imports.owners[p].holds++
}

func (d *Device) drop(p process) error {
	d.imports.Lock()
	defer d.imports.Unlock()
	o := d.imports.owners[p]
	if o.holds--; o.holds > 0 {
		return nil
	}
	delete(d.imports.owners, p)
	return o.unmap(d.driver, func(driver.Allocation) bool { return true })
}

// reaches reports whether kernels on d can use the memory of the GPU that c describes, whose process must be held.
func (d *Device) reaches(c *card) bool {
	if c.process == thisProcess {
		return d.driver.Reach(c.ordinal) == nil
	}
	if c.gates.in.ID == 0 {
		return false
	}
	_, err := d.resolve(c.process, &c.gates)
	return err == nil
}

// resolve returns the address at which d sees the memory of a held process.
func (d *Device) resolve(p process, r *ref) (driver.Ptr, error) {
	if p == thisProcess || r.addr == 0 {
		return r.addr, nil
	}
	d.imports.Lock()
	defer d.imports.Unlock()
	o := d.imports.owners[p]
	m, ok := o.mappings[r.in.ID]
	if !ok || o.freed != r.freed {
		o.freed = r.freed
		if err := o.unmap(d.driver, r.supersedes); err != nil {
			return 0, err
		}
	}
	if !ok {
		handle := r.handle
		addr, err := d.driver.Map(&handle)
		if err != nil {
			return 0, fmt.Errorf("mapping a peer's GPU memory: %w", err)
		}
		m = mapping{addr, r.in}
		o.mappings[r.in.ID] = m
	}
	return m.addr + (r.addr - r.in.Base), nil
}

// supersedes reports whether r shows that its owner has freed old. No queued work uses such memory.
func (r *ref) supersedes(old driver.Allocation) bool {
	overlaps := old.Base < r.in.Base+driver.Ptr(r.in.Size) && r.in.Base < old.Base+driver.Ptr(old.Size)
	return overlaps && old.ID != r.in.ID || slices.Contains(r.freed[:], old.ID)
}

func (o *owner) unmap(drv driver.Driver, which func(driver.Allocation) bool) (err error) {
	for id, m := range o.mappings {
		if which(m.of) {
			delete(o.mappings, id)
			err = errors.Join(err, drv.Unmap(m.addr))
		}
	}
	return err
}
