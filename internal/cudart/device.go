//go:build linux

package cudart

import (
	"cmp"
	"maps"
	"math/bits"
	"slices"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/remotegpu"
	"github.com/tutti/tutti/internal/remotegpu/library"
)

type device struct {
	gpu        *remotegpu.Device
	ordinal    int
	attributes attributes
	memory     int
	flags      uint32

	legacy    *stream
	side      *stream // for copies through the host; it never waits for another
	leftover  *stream // only counts: the work of the streams that have been destroyed
	streams   map[*stream]bool
	blocking  []*stream // those that the legacy one waits for
	perThread map[uintptr]*stream
	link      driver.Event // with which one stream follows another

	blocks    map[driver.Ptr]bool // from cudaMalloc
	functions marks               // the host functions that may not have run yet

	modules   map[uint64]driver.Module
	kernels   map[*symbol]*kernel
	variables map[*symbol]variable

	// By the keys of calls of libraries.
	answers   map[string]library.Reply
	succeeded successes
}

// attributes has the value of each cudaDeviceAttr.
type attributes [160]int32

const (
	attrMaxThreads      = 1
	attrMaxBlock        = 2 // and the next two
	attrMaxGrid         = 5 // likewise
	attrMultiprocessors = 16
	attrClusters        = 120
)

// absent lists the attributes for abilities that a GPU loses by being remote: managed and pageable memory, atomics
// with the host, host pointers for registered memory, launches on several GPUs, persistence in the
// cache, sparse arrays, memory pools, RDMA, and sharing with other processes and interfaces.
var absent = []int{83, 86, 88, 89, 91, 96, 98, 100, 101, 108, 109, 112, 114, 115, 116, 117, 118, 119, 121, 125, 129, 142, 143, 144}

func count(out *int32) error {
	if out == nil {
		return errNoPlace
	}
	n, err := remotegpu.Count()
	if *out = int32(n); err != nil {
		return noDevice.errorf("%w", err)
	}
	return nil
}

// openDevice returns a device, even one that has had a fault.
func openDevice(ordinal int) (d *device, err error) {
	if d := state.devices[ordinal]; d != nil {
		return d, nil
	}
	var n int32
	if err := count(&n); err != nil {
		return nil, err
	} else if ordinal < 0 || ordinal >= int(n) {
		return nil, invalidDevice.errorf("there is no GPU %d; the server lends %d, counted from 0", ordinal, n)
	}
	d = &device{
		ordinal: ordinal, streams: map[*stream]bool{}, perThread: map[uintptr]*stream{}, blocks: map[driver.Ptr]bool{},
		modules: map[uint64]driver.Module{}, kernels: map[*symbol]*kernel{}, variables: map[*symbol]variable{},
		answers: map[string]library.Reply{},
	}
	if d.gpu, err = remotegpu.Open(ordinal); err != nil {
		return nil, err
	}
	copy(d.attributes[:], d.gpu.Attributes())
	for _, a := range absent {
		d.attributes[a] = 0
	}
	d.legacy, d.leftover = &stream{device: d, id: legacyStream}, &stream{device: d, flags: nonBlocking}
	d.streams[d.legacy], d.streams[d.leftover] = true, true
	if _, d.memory, err = d.gpu.Memory(); err != nil {
		return nil, err
	} else if d.side, err = d.newStream(nonBlocking, -1); err != nil {
		return nil, err
	} else if d.link, err = d.gpu.NewEvent(false); err != nil {
		return nil, err
	}
	delete(d.streams, d.side)
	delete(state.streams, d.side.id)
	state.devices[ordinal] = d
	return d, nil
}

// usableDevice returns a device, or the fault that has ended it.
func usableDevice(ordinal int) (*device, error) {
	d, err := openDevice(ordinal)
	if err != nil {
		return nil, err
	}
	return d, d.gpu.Err()
}

func (t *Thread) device() (*device, error) { return usableDevice(int(*t.Device)) }

// idleDevice is device for the calls that may wait for all streams, which captures forbid.
func (t *Thread) idleDevice() (*device, error) {
	if err := t.checkCaptures(); err != nil {
		return nil, err
	}
	return t.device()
}

func (t *Thread) setDevice(ordinal int) error {
	_, err := openDevice(ordinal)
	if err == nil {
		*t.Device = int32(ordinal)
	}
	return err
}

// An identity is how cudaDeviceProp begins.
type identity struct {
	name   [256]byte
	uuid   [16]byte
	_      [12]byte
	memory int
}

func describe(id *identity, all *attributes, ordinal int) error {
	d, err := openDevice(ordinal)
	if err != nil {
		return err
	}
	info := d.gpu.Info()
	*id, *all = identity{uuid: info.UUID, memory: d.memory}, d.attributes
	copy(id.name[:len(id.name)-1], info.Name)
	return nil
}

func attribute(which, ordinal int) (int32, error) {
	d, err := openDevice(ordinal)
	if err != nil {
		return 0, err
	} else if which < 1 || which >= len(d.attributes) {
		return 0, invalidValue.errorf("there is no device attribute %d", which)
	}
	return d.attributes[which], nil
}

// driverVersion is zero where there is no driver to be had.
func (t *Thread) driverVersion() int32 {
	d, err := openDevice(int(*t.Device))
	if err != nil {
		return 0
	}
	return int32(d.gpu.Info().Version)
}

// The flags of a device say how a thread should wait, which is the network's affair here.
const (
	deviceSchedules = 7 // at most one of them
	deviceMapsHost  = 8
	deviceFlagMask  = 0xff
)

func (t *Thread) deviceFlags() (uint32, error) {
	d, err := t.device()
	if err != nil {
		return 0, err
	}
	return d.flags | deviceMapsHost, nil
}

func (t *Thread) setDeviceFlags(flags uint32) error {
	d, err := t.device()
	if err != nil {
		return err
	} else if flags&^deviceFlagMask != 0 || bits.OnesCount32(flags&deviceSchedules) > 1 {
		return invalidValue.errorf("there are no device flags %#x", flags)
	}
	d.flags = flags
	return nil
}

func (t *Thread) syncDevice() error {
	d, err := t.device()
	if err != nil {
		return err
	}
	for s := range d.streams {
		if s.capture != nil {
			return s.capture.spoil(captureUnsupported.errorf("a device cannot be waited for while one of its streams is being captured"))
		}
	}
	return d.sync()
}

// sync waits for the work that this process has queued.
func (d *device) sync() error {
	d.gpu.Publish()
	var all marks
	for s := range d.streams {
		all = append(all, s.now())
	}
	if err := unlocked(d.gpu.SyncAll); err != nil {
		return err
	}
	reached(all...)
	return nil
}

// reset frees what the program has on the device. It cannot undo a fault, which has ended the job's worker.
func (t *Thread) reset() error {
	d, err := t.idleDevice()
	if err != nil {
		return err
	} else if err = d.sync(); err != nil {
		return err
	}
	for handle, s := range state.streams {
		if s.device == d {
			err = cmp.Or(err, closeStream(handle))
		}
	}
	for _, e := range state.events {
		if e.device == d {
			err = cmp.Or(err, e.close())
		}
	}
	for _, p := range slices.Clone(state.pinned) {
		if p.device == d {
			err = cmp.Or(err, p.release())
		}
	}
	for _, addr := range slices.Collect(maps.Keys(d.blocks)) {
		err = cmp.Or(err, d.free(addr))
	}
	for handle, m := range state.modules {
		if m.device == d {
			err = cmp.Or(err, unloadModule(handle))
		}
	}
	for _, m := range d.modules {
		err = cmp.Or(err, d.gpu.Unload(m))
	}
	clear(d.perThread)
	clear(d.modules)
	clear(d.kernels)
	clear(d.variables)
	d.flags = 0
	return err
}
