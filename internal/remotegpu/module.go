package remotegpu

import (
	"crypto/sha256"
	"errors"
	"maps"
	"slices"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/remotegpu/protocol"
)

// A function never changes once it is in the client's table.
type function struct {
	device *Device
	module protocol.ID
	params []driver.Param
}

func (c *Client) takeID() protocol.ID {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.newID()
}

// Load sends PTX, a cubin or a fat binary unless the server has it, and waits for the GPU to take it.
func (d *Device) Load(image []byte) (driver.Module, error) {
	if len(image) == 0 || len(image) > protocol.MaxImage {
		return 0, protocol.Errorf(protocol.InvalidImage, "a module of %d bytes cannot be loaded; the limit is %d", len(image), protocol.MaxImage)
	}
	c, id := d.c, d.c.takeID()
	c.loading.Lock()
	defer c.loading.Unlock()
	m := &protocol.Load{ID: id, Device: d.physical, Hash: sha256.Sum256(image)}
	_, err := c.ask(m, 0)
	if e, ok := errors.AsType[*Error](err); ok && e.Code == protocol.NotCached {
		for piece := range slices.Chunk(image, protocol.MaxPayload) {
			c.conn.Send(0, &protocol.Image{}, piece)
		}
		_, err = c.ask(m, 0)
	}
	if err != nil {
		return 0, err
	}
	return driver.Module(id), c.locked(func() error { c.modules[id] = d; return nil })
}

// Unload unloads a module once the work that this client has queued so far is done. It does not wait for that.
func (d *Device) Unload(m driver.Module) error {
	c, id := d.c, protocol.ID(m)
	return c.batched(func() error {
		if c.modules[id] == nil {
			return badHandle("module", id)
		}
		delete(c.modules, id)
		maps.DeleteFunc(c.functions, func(_ protocol.ID, f *function) bool { return f.module == id })
		c.memory.Remove(id)
		c.afterAll(&protocol.Destroy{ID: id}, func() {})
		return nil
	})
}

// owner returns the GPU of a module in which name is to be looked up.
func (c *Client) owner(m driver.Module, name string) (d *Device, err error) {
	if len(name) > protocol.MaxName {
		return nil, protocol.Errorf(protocol.InvalidValue, "a name of %d bytes is over the limit of %d", len(name), protocol.MaxName)
	}
	err = c.locked(func() error {
		if d = c.modules[protocol.ID(m)]; d == nil {
			return badHandle("module", uint64(m))
		}
		return nil
	})
	return d, err
}

// Function looks a kernel up, and fetches the layout of its parameters.
func (d *Device) Function(m driver.Module, name string) (driver.Function, error) {
	c, id := d.c, d.c.takeID()
	owner, err := c.owner(m, name)
	if err != nil {
		return 0, err
	}
	v, err := c.ask(&protocol.Function{ID: id, Module: protocol.ID(m), Name: name}, 0)
	if err != nil {
		return 0, err
	}
	f := &function{device: owner, module: protocol.ID(m)}
	for ; len(v) >= 2; v = v[2:] {
		f.params = append(f.params, driver.Param{Offset: int(v[0]), Size: int(v[1])})
	}
	return driver.Function(id), c.locked(func() error { c.functions[id] = f; return nil })
}

// Global returns the place of a module's variable, which copies and fills then take.
func (d *Device) Global(m driver.Module, name string) (addr driver.Ptr, bytes int, err error) {
	owner, err := d.c.owner(m, name)
	if err != nil {
		return 0, 0, err
	}
	v, err := d.c.ask(&protocol.Global{Module: protocol.ID(m), Name: name}, 2)
	if addr, bytes = driver.Ptr(v[0]), int(v[1]); err == nil {
		d.c.note(protocol.Entry{Range: protocol.Range{Addr: addr, Bytes: bytes}, Device: owner.about.Ordinal, Owner: protocol.ID(m)})
	}
	return addr, bytes, err
}

func (c *Client) function(handle driver.Function) (*function, error) {
	if f := c.functions[protocol.ID(handle)]; f != nil {
		return f, nil
	}
	return nil, badHandle("kernel", uint64(handle))
}

// Params returns the layout of a kernel's parameters, which the caller must not change. It asks nobody.
func (d *Device) Params(handle driver.Function) (params []driver.Param, err error) {
	err = d.c.locked(func() error {
		f, err := d.c.function(handle)
		if err == nil {
			params = f.params
		}
		return err
	})
	return params, err
}

// askAbout is ask for a question with numbers that the protocol takes only from 0 to 2³¹-1.
func (c *Client) askAbout(m protocol.Message, numbers ...int) (int, error) {
	if slices.Min(numbers) < 0 || slices.Max(numbers) >= 1<<31 {
		return 0, protocol.Errorf(protocol.InvalidValue, "one of the arguments %v is out of range", numbers)
	}
	v, err := c.ask(m, 1)
	return int(v[0]), err
}

// FuncAttribute returns a CUfunction_attribute.
func (d *Device) FuncAttribute(f driver.Function, which int) (int, error) {
	return d.c.askAbout(&protocol.Attribute{Function: protocol.ID(f), Which: which}, which)
}

// SetFuncAttribute sets one, at once: also for launches that wait in a stream behind a collective or a Call.
func (d *Device) SetFuncAttribute(f driver.Function, which, value int) error {
	_, err := d.c.askAbout(&protocol.Attribute{Function: protocol.ID(f), Which: which, Value: int32(value), Set: true}, which)
	return err
}

// Occupancy returns how many blocks of a kernel fit one multiprocessor.
func (d *Device) Occupancy(f driver.Function, threads, sharedBytes int) (int, error) {
	return d.c.askAbout(&protocol.Occupancy{Function: protocol.ID(f), Threads: threads, SharedBytes: sharedBytes}, threads, sharedBytes)
}

// Launch queues a kernel.
func (d *Device) Launch(s driver.Stream, f driver.Function, grid driver.Grid, params []byte) error {
	return d.launch(s, &protocol.Launch{Function: protocol.ID(f), Grid: grid, Params: params})
}

// LaunchCooperative queues a kernel whose blocks all run at once.
func (d *Device) LaunchCooperative(s driver.Stream, f driver.Function, grid driver.Grid, params []byte) error {
	return d.launch(s, &protocol.Launch{Function: protocol.ID(f), Grid: grid, Params: params, Cooperative: true})
}

// LaunchClusters queues a kernel whose blocks run in clusters of some shape.
func (d *Device) LaunchClusters(s driver.Stream, f driver.Function, grid driver.Grid, cluster [3]int, params []byte) error {
	return d.launch(s, &protocol.Launch{Function: protocol.ID(f), Grid: grid, Cluster: cluster, Params: params})
}

func (d *Device) launch(on driver.Stream, m *protocol.Launch) error {
	defer d.c.conn.Pace()
	return d.paced(on, func(s *stream) error {
		f, err := d.c.function(driver.Function(m.Function))
		if err != nil {
			return err
		} else if f.device != s.device {
			return protocol.Errorf(protocol.InvalidHandle, "the kernel and the stream are on different GPUs")
		} else if err := m.Check(f.params); err != nil {
			return err
		}
		m.Stream = s.id
		s.add(m)
		return nil
	})
}
