package server

import (
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/remotegpu/protocol"
)

// footprint returns what an allocation takes of a GPU: NVIDIA's driver packs small ones into pages of 2 MiB.
func footprint(bytes int) int {
	unit := 512
	if bytes > 1<<20 {
		unit = 2 << 20
	}
	return (bytes + unit - 1) / unit * unit
}

func (c *client) alloc(m *protocol.Alloc) ([]uint64, error) {
	d, err := c.worker.device(m.Device)
	if err != nil {
		return nil, err
	} else if m.Bytes == 0 {
		return nil, protocol.Errorf(protocol.InvalidValue, "cannot allocate 0 bytes")
	}
	if err := c.worker.charge(footprint(m.Bytes)); err != nil {
		return nil, err
	}
	p, err := d.allocZeroed(m.Bytes)
	if err != nil {
		c.worker.refund(footprint(m.Bytes))
		return nil, d.failed(err)
	}
	c.memory.Add(protocol.Entry{Range: protocol.Range{Addr: p, Bytes: m.Bytes}, Device: m.Device})
	return []uint64{uint64(p)}, nil
}

// checkUnused refuses to let go of memory that a queued call names. The driver waits only for the calls that it has.
func (c *client) checkUnused(freed func(protocol.Entry) bool) error {
	for _, s := range keys(&c.mu, c.streams) {
		if s.uses(func(p driver.Ptr) bool { e, ok := c.memory.Find(p); return ok && freed(e) }) {
			return protocol.Errorf(protocol.InvalidValue, "the memory cannot be freed, since a queued call uses it")
		}
	}
	return nil
}

func (c *client) free(m *protocol.Free) error {
	if err := c.checkUnused(func(e protocol.Entry) bool { return e.Addr == m.Addr }); err != nil {
		return err
	}
	e, err := c.memory.Free(m.Addr)
	if err != nil {
		return err
	}
	return c.freeEntry(e)
}

func (c *client) freeEntry(e protocol.Entry) error {
	d, _ := c.worker.device(e.Device) // it has memory, so it is open
	defer c.worker.refund(footprint(e.Bytes))
	return d.failed(d.Free(e.Addr))
}

func (c *client) measureMemory(m *protocol.Memory) ([]uint64, error) {
	d, err := c.worker.device(m.Device)
	if err != nil {
		return nil, err
	}
	free, total, err := d.Memory()
	if quota := c.worker.quota; quota > 0 {
		free, total = min(free, quota-c.worker.report().Memory), min(total, quota)
	}
	return []uint64{uint64(free), uint64(total)}, d.failed(err)
}

func (c *client) reach(m *protocol.Reach) error {
	d, err := c.worker.device(m.Device)
	if err != nil {
		return err
	}
	if _, err := c.worker.device(m.Peer); err != nil {
		return err
	}
	return d.failed(d.Reach(m.Peer))
}
