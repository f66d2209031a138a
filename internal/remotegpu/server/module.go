package server

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"slices"
	"sync"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/job/wire"
	"github.com/tutti/tutti/internal/remotegpu/protocol"
)

type module struct {
	client    *client
	id        protocol.ID
	device    *device
	bytes     int // charged to the quota
	functions []protocol.ID

	mu     sync.RWMutex // keeps it loaded during a launch
	handle driver.Module
}

type function struct {
	module *module
	handle driver.Function
	params []driver.Param
}

func (*function) destroy() {}

func (m *module) destroy() {
	c := m.client
	for _, id := range m.functions {
		if f, ok := c.objects[id].(*function); ok && f.module == m {
			delete(c.objects, id)
		}
	}
	c.memory.Remove(m.id)
	m.mu.Lock()
	defer m.mu.Unlock()
	_ = m.device.Unload(m.handle) // it fails only after a fault, which other calls report
	m.handle = 0
	c.worker.refund(m.bytes)
}

func (c *client) extendImage() error {
	have := len(c.image)
	if have+c.unread > protocol.MaxImage {
		return wire.ErrMalformed
	}
	c.image = slices.Grow(c.image, c.unread)[:have+c.unread]
	return c.readPayload(c.image[have:])
}

func (c *client) load(m *protocol.Load) error {
	image := c.image
	if c.image = nil; image != nil {
		c.worker.modules.put(m.Hash, image)
	} else if image = c.worker.modules.get(m.Hash); image == nil {
		return protocol.Errorf(protocol.NotCached, "the server has no module with that hash")
	}
	return c.add(m.ID, func() (object, error) {
		d, err := c.worker.device(m.Device)
		if err != nil {
			return nil, err
		} else if !whole(image) {
			return nil, protocol.Errorf(protocol.InvalidImage, "the module of %d bytes is cut short, or is no PTX, cubin or fat binary", len(image))
		} else if err := c.worker.charge(len(image)); err != nil {
			return nil, err
		}
		handle, err := d.Load(image)
		if err != nil {
			c.worker.refund(len(image))
		}
		return &module{client: c, id: m.ID, device: d, bytes: len(image), handle: handle}, d.failed(err)
	})
}

// whole reports whether an image is as long as its headers say. The driver is not told its length.
func whole(image []byte) bool {
	const fatBinary, fatWrapper = "\x50\xed\x55\xba", "\xb1\x43\x62\x46"
	order, size := binary.LittleEndian, uint64(len(image))
	within := func(offset, length uint64) bool { return offset <= size && length <= size-offset }
	switch {
	case bytes.HasPrefix(image, []byte(fatWrapper)): // it holds only a pointer
		return false
	case bytes.HasPrefix(image, []byte(fatBinary)):
		return size >= 16 && within(uint64(order.Uint16(image[6:])), order.Uint64(image[8:]))
	case !bytes.HasPrefix(image, []byte(elf.ELFMAG)):
		return size > 0
	}
	var h elf.Header64
	if _, err := binary.Decode(image, order, &h); err != nil ||
		!within(h.Phoff, uint64(h.Phnum)*uint64(h.Phentsize)) || !within(h.Shoff, uint64(h.Shnum)*uint64(h.Shentsize)) {
		return false
	}
	for i := range uint64(h.Shnum) {
		var s elf.Section64
		_, err := binary.Decode(image[h.Shoff+i*uint64(h.Shentsize):], order, &s)
		// NVIDIA's own types include some for memory that the file does not hold.
		if stored := elf.SectionType(s.Type) != elf.SHT_NOBITS && elf.SectionType(s.Type) < elf.SHT_LOPROC; err != nil || stored && !within(s.Off, s.Size) {
			return false
		}
	}
	return true
}

func (c *client) findFunction(m *protocol.Function) (layout []uint64, err error) {
	owner, err := lookUp[*module](c, m.Module)
	if err != nil {
		return nil, err
	}
	err = c.add(m.ID, func() (_ object, err error) {
		f := &function{module: owner}
		if f.handle, err = owner.device.Function(owner.handle, m.Name); err == nil {
			f.params, err = owner.device.Params(f.handle)
		}
		if err != nil {
			return nil, owner.device.failed(err)
		} else if len(f.params) > protocol.MaxParams {
			return nil, protocol.Errorf(protocol.NotSupported, "the kernel has %d parameters; they may take %d bytes", len(f.params), protocol.MaxParams)
		}
		for _, p := range f.params {
			layout = append(layout, uint64(p.Offset), uint64(p.Size))
		}
		owner.functions = append(owner.functions, m.ID)
		return f, nil
	})
	return layout, err
}

func (c *client) findGlobal(m *protocol.Global) ([]uint64, error) {
	owner, err := lookUp[*module](c, m.Module)
	if err != nil {
		return nil, err
	}
	addr, bytes, err := owner.device.Global(owner.handle, m.Name)
	if err == nil {
		c.memory.Add(protocol.Entry{Range: protocol.Range{Addr: addr, Bytes: bytes}, Device: owner.device.ordinal, Owner: m.Module})
	}
	return []uint64{uint64(addr), uint64(bytes)}, owner.device.failed(err)
}

func (c *client) attribute(m *protocol.Attribute) ([]uint64, error) {
	f, err := lookUp[*function](c, m.Function)
	if err != nil {
		return nil, err
	}
	d, value := f.module.device, int(m.Value)
	if m.Set {
		err = d.SetFuncAttribute(f.handle, m.Which, value)
	} else {
		value, err = d.FuncAttribute(f.handle, m.Which)
	}
	return []uint64{uint64(value)}, d.failed(err)
}

func (c *client) occupancy(m *protocol.Occupancy) ([]uint64, error) {
	f, err := lookUp[*function](c, m.Function)
	if err != nil {
		return nil, err
	}
	blocks, err := f.module.device.Occupancy(f.handle, m.Threads, m.SharedBytes)
	return []uint64{uint64(blocks)}, f.module.device.failed(err)
}

func (c *client) launch(m *protocol.Launch) error {
	s, err := lookUp[*stream](c, m.Stream)
	if err != nil {
		return err
	}
	f, err := lookUp[*function](c, m.Function)
	if err != nil {
		return err
	} else if f.module.device != s.device {
		return protocol.Errorf(protocol.InvalidHandle, "the kernel and the stream are on different GPUs")
	} else if err := m.Check(f.params); err != nil {
		return err
	}
	clusters, able := s.device.Runtime.(driver.ClusterLauncher)
	if m.Cluster != [3]int{} && (!able || m.Cooperative) {
		return protocol.Errorf(protocol.NotSupported, "the GPU cannot launch this kernel in clusters")
	}
	if n := len(f.params); n > 0 { // the driver refuses a struct's padding
		m.Params = m.Params[:f.params[n-1].Offset+f.params[n-1].Size]
	}
	s.submitWork(len(m.Params), func() error {
		f.module.mu.RLock()
		defer f.module.mu.RUnlock()
		if f.module.handle == 0 {
			return protocol.Errorf(protocol.InvalidHandle, "the kernel's module was unloaded before the launch")
		}
		if c.worker.kernels.Add(1); m.Cooperative {
			return s.device.LaunchCooperative(s.handle, f.handle, m.Grid, m.Params)
		} else if m.Cluster != [3]int{} {
			return clusters.LaunchClusters(s.handle, f.handle, m.Grid, m.Cluster, m.Params)
		}
		return s.device.Launch(s.handle, f.handle, m.Grid, m.Params)
	})
	return nil
}
