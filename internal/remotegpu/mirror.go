package remotegpu

import (
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/remotegpu/protocol"
)

// A Mirror is pinned memory of the server's host, which kernels use in the place of some of this process's.
type Mirror struct {
	// Addr is where it lies. Start may change that.
	Addr driver.Ptr

	device *Device
	id     protocol.ID
}

// Reserve finds addresses for a mirror, and takes no memory yet. If addr is zero, they lie apart from this process's
// own. Otherwise they start there if they can, and are aligned alike if not.
func (d *Device) Reserve(addr uintptr, bytes int) (*Mirror, error) {
	id := d.c.takeID()
	v, err := d.c.ask(&protocol.Reserve{ID: id, Addr: addr, Bytes: bytes}, 1)
	if err != nil {
		return nil, err
	}
	return &Mirror{Addr: driver.Ptr(v[0]), device: d, id: id}, nil
}

// Start keeps m alike with mem from now on. What the GPU writes is there when a wait for it ends, and what this process
// writes goes with the next Publish. Either also arrives by itself.
func (m *Mirror) Start(mem []byte) error {
	d := m.device
	v, err := d.c.ask(&protocol.Mirror{ID: m.id, Device: d.physical}, 1)
	if err == nil {
		m.Addr = driver.Ptr(v[0])
		d.c.note(protocol.Entry{Range: protocol.Range{Addr: m.Addr, Bytes: len(mem)}, Device: d.about.Ordinal, Owner: m.id})
		d.c.mirrors.Add(m.id, mem)
	}
	return err
}

// Close lets go of this process's memory at once, and of the server's when the work so far is done.
func (m *Mirror) Close() error {
	c := m.device.c
	c.mirrors.Remove(m.id)
	return c.batched(func() error {
		c.memory.Remove(m.id)
		c.afterAll(&protocol.Destroy{ID: m.id}, func() {})
		return nil
	})
}

// Publish puts what this process has written to mirrored memory ahead of its later calls.
func (d *Device) Publish() {
	if d.c.mirrors.Publish() {
		d.c.conn.Pace()
	}
}
