package server

import (
	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/remotegpu/protocol"
)

// A reservation is host memory that can become a mirror of the client's.
type reservation struct {
	client *client
	id     protocol.ID
	mem    []byte
	free   func()
	device *device // once it is pinned
}

// mirrorAlignment is that of the GPU's allocations.
const mirrorAlignment = 256

func (c *client) reserve(m *protocol.Reserve) ([]uint64, error) {
	r := &reservation{client: c, id: m.ID}
	err := c.add(m.ID, func() (object, error) {
		if m.Bytes == 0 {
			return nil, protocol.Errorf(protocol.InvalidValue, "cannot mirror 0 bytes")
		} else if r.mem, r.free = c.worker.addresses.claim(m.Addr, m.Bytes); r.mem != nil {
			return r, nil
		}
		offset := int(m.Addr % mirrorAlignment)
		pages, err := unix.Mmap(-1, 0, offset+m.Bytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_NORESERVE)
		if err != nil {
			return nil, protocol.Errorf(protocol.OutOfMemory, "the GPU server has no addresses for %d bytes of host memory: %v", m.Bytes, err)
		}
		r.mem, r.free = pages[offset:], func() { _ = unix.Munmap(pages) } // it fails only for what is not mapped
		return r, nil
	})
	return []uint64{uint64(buffer.Address(r.mem))}, err
}

func (c *client) startMirror(m *protocol.Mirror) ([]uint64, error) {
	r, err := lookUp[*reservation](c, m.ID)
	if err != nil {
		return nil, err
	} else if r.device != nil {
		return nil, protocol.Errorf(protocol.InvalidValue, "the memory is a mirror already")
	}
	d, err := c.worker.device(m.Device)
	if err != nil {
		return nil, err
	} else if err := c.worker.charge(len(r.mem)); err != nil {
		return nil, err
	}
	addr, err := d.Pin(r.mem)
	if err != nil {
		c.worker.refund(len(r.mem))
		return nil, d.failed(err)
	}
	r.device = d
	c.memory.Add(protocol.Entry{Range: protocol.Range{Addr: addr, Bytes: len(r.mem)}, Device: m.Device, Owner: m.ID})
	c.mirrors.Add(m.ID, r.mem)
	return []uint64{uint64(addr)}, nil
}

func (r *reservation) destroy() {
	if c := r.client; r.device != nil {
		c.mirrors.Remove(r.id)
		c.memory.Remove(r.id)
		_ = r.device.Unpin(r.mem) // it fails only after a fault, which other calls report
		c.worker.refund(len(r.mem))
	}
	r.free()
}
