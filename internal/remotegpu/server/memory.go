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

func (g *guest) alloc(m *protocol.Alloc) ([]uint64, error) {
	d, err := g.worker.device(m.Device)
	if err != nil {
		return nil, err
	} else if m.Bytes == 0 {
		return nil, protocol.Errorf(protocol.InvalidValue, "cannot allocate 0 bytes")
	}
	if err := g.worker.charge(footprint(m.Bytes)); err != nil {
		return nil, err
	}
	p, err := d.allocZeroed(m.Bytes)
	if err != nil {
		g.worker.refund(footprint(m.Bytes))
		return nil, d.failed(err)
	}
	g.memory.Add(protocol.Entry{Range: protocol.Range{Addr: p, Bytes: m.Bytes}, Device: m.Device})
	return []uint64{uint64(p)}, nil
}

// checkUnused refuses to let go of memory that a queued call names. The driver waits only for the calls that it has.
func (g *guest) checkUnused(doomed func(protocol.Entry) bool) error {
	for _, s := range keys(&g.mu, g.streams) {
		if s.uses(func(p driver.Ptr) bool { e, ok := g.memory.Find(p); return ok && doomed(e) }) {
			return protocol.Errorf(protocol.InvalidValue, "the memory cannot be freed, since a queued call uses it")
		}
	}
	return nil
}

func (g *guest) free(m *protocol.Free) error {
	if err := g.checkUnused(func(e protocol.Entry) bool { return e.Addr == m.Addr }); err != nil {
		return err
	}
	e, err := g.memory.Free(m.Addr)
	if err != nil {
		return err
	}
	return g.freeEntry(e)
}

func (g *guest) freeEntry(e protocol.Entry) error {
	d, _ := g.worker.device(e.Device) // it has memory, so it is open
	defer g.worker.refund(footprint(e.Bytes))
	return d.failed(d.Free(e.Addr))
}

func (g *guest) measureMemory(m *protocol.Memory) ([]uint64, error) {
	d, err := g.worker.device(m.Device)
	if err != nil {
		return nil, err
	}
	free, total, err := d.Memory()
	if quota := g.worker.quota; quota > 0 {
		free, total = min(free, quota-g.worker.report().Memory), min(total, quota)
	}
	return []uint64{uint64(free), uint64(total)}, d.failed(err)
}

func (g *guest) reach(m *protocol.Reach) error {
	d, err := g.worker.device(m.Device)
	if err != nil {
		return err
	}
	if _, err := g.worker.device(m.Peer); err != nil {
		return err
	}
	return d.failed(d.Reach(m.Peer))
}
