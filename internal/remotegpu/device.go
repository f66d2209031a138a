package remotegpu

import (
	"errors"
	"maps"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/remotegpu/protocol"
)

// A Device is a GPU of a server. Its addresses are those of the job's worker, and lie apart from this process's own.
// Handles and addresses are those of the client, so any of its Devices takes them.
type Device struct {
	c        *Client
	about    protocol.Device
	physical int     // the server's ordinal for it
	own      *stream // the default stream, once used; under the client's lock
}

var _ driver.Driver = (*Device)(nil)

func (d *Device) Info() driver.Info { return d.about.Info }
func (d *Device) Err() error        { return d.c.Err() }

// Attributes returns the GPU's attributes, indexed by CUdevice_attribute. The caller must not change them.
func (d *Device) Attributes() []int32 { return d.about.Attributes }

// Server returns the server's address.
func (d *Device) Server() string { return d.c.config.Addr }

// Worker names the process that holds the GPU's memory. Clients with the same worker can meet; see [Group].
func (d *Device) Worker() [16]byte { return d.c.worker }

// Memory returns how many bytes the job can still allocate, and how many it may have in all.
func (d *Device) Memory() (free, total int, err error) {
	v, err := d.c.ask(&protocol.Memory{Device: d.physical}, 2)
	return int(v[0]), int(v[1]), err
}

// Alloc returns memory that is zero for every stream. If there is none, it first waits for what Free has put off.
func (d *Device) Alloc(bytes int) (driver.Ptr, error) {
	if bytes < 1 {
		return 0, protocol.Errorf(protocol.InvalidValue, "cannot allocate %d bytes", bytes)
	}
	c, request := d.c, &protocol.Alloc{Device: d.physical, Bytes: min(bytes, 1<<60)}
	c.mu.Lock()
	freeing := maps.Clone(c.freeing)
	c.mu.Unlock()
	v, err := c.ask(request, 1)
	if e, ok := errors.AsType[*Error](err); ok && e.Code == protocol.OutOfMemory && len(freeing) > 0 {
		for freed := range freeing {
			<-freed
		}
		v, err = c.ask(request, 1)
	}
	if err != nil {
		return 0, err
	}
	c.note(protocol.Entry{Range: protocol.Range{Addr: driver.Ptr(v[0]), Bytes: bytes}, Device: d.about.Ordinal})
	return driver.Ptr(v[0]), nil
}

func (c *Client) note(e protocol.Entry) {
	c.mu.Lock()
	defer c.mu.Unlock()
	e.Serial = c.newID()
	c.memory.Add(e)
}

// Free frees memory once the work that this client has queued so far is done. It does not wait for that.
func (d *Device) Free(p driver.Ptr) error {
	c := d.c
	return c.batched(func() error {
		if _, err := c.memory.Free(p); err != nil {
			return err
		}
		freed := make(chan struct{})
		c.freeing[freed] = true
		c.afterAll(&protocol.Free{Addr: p}, func() { delete(c.freeing, freed); close(freed) })
		return nil
	})
}

// Find asks nobody. Memory counts as exportable, which is to say that it ends where its allocation does.
func (d *Device) Find(p driver.Ptr) (driver.Allocation, error) {
	e, ok := d.Entry(p)
	return driver.Allocation{ID: e.Serial, Base: e.Addr, Size: e.Bytes, Exportable: ok}, d.Err()
}

// Entry returns the allocation or the variable that holds p, on any GPU of the server.
func (d *Device) Entry(p driver.Ptr) (protocol.Entry, bool) {
	d.c.mu.Lock()
	defer d.c.mu.Unlock()
	return d.c.memory.Find(p)
}

// Reach lets this GPU use the job's memory on another, whose ordinal may be that of another client.
func (d *Device) Reach(ordinal int) error {
	if ordinal < 0 {
		_, err := d.c.Device(ordinal)
		return err
	} else if ordinal%d.c.gpus == d.physical {
		return nil
	}
	_, err := d.c.ask(&protocol.Reach{Device: d.physical, Peer: ordinal % d.c.gpus}, 0)
	return err
}

var errNoMapping = protocol.Errorf(protocol.NotSupported, "the memory of a remote GPU cannot be mapped into other processes")

func (d *Device) Export(driver.Ptr) (driver.Handle, error) { return driver.Handle{}, errNoMapping }
func (d *Device) Map(*driver.Handle) (driver.Ptr, error)   { return 0, errNoMapping }
func (d *Device) Unmap(driver.Ptr) error                   { return errNoMapping }
