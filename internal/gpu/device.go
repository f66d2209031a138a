// Package gpu runs tutti's calls on GPU memory, ordered on the caller's stream.
//
// Streams talk to each other, and to the host, through flags in pinned host memory, which they write and wait for
// without a kernel. The calling goroutine queues all of a call's GPU work. Background goroutines of the collectives
// touch only host memory, since the driver may hold its locks while it waits for a stream that waits for them.
//
//   - Ranks that can map each other's memory form a team, and a collective among them is one fused pass.
//   - A Send and its Recv on such ranks meet in the table of their pair.
//   - All else is relayed: it passes through pinned memory, in pieces, to the host's own calls.
//   - Kernels make their own requests through a [Proxy], on which [Channels] stand.
package gpu

import (
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/kernels"
)

// A Device is one GPU, as this process uses it. It lives as long as the process.
type Device struct {
	driver  driver.Driver
	kernels *kernels.Set
	setup   driver.Stream // never waits for a flag
	card    card
	keys    atomic.Uint64 // of gates
	exports exports
	imports imports

	mu      sync.Mutex
	wrapped map[driver.Stream]*Stream
}

// A card tells a peer which GPU a rank uses, and lets it try whether it can map that GPU's memory.
type card struct {
	process process
	gpu     [16]byte
	ordinal int
	gates   ref
}

// A process is named at random, because containers share process ids.
type process [16]byte

var thisProcess = func() (p process) {
	rand.Read(p[:])
	return p
}()

var opened = struct {
	sync.Mutex
	devices map[int]*Device
}{devices: map[int]*Device{}}

// Open returns the GPU with this ordinal; the same Device each time.
func Open(ordinal int) (*Device, error) {
	opened.Lock()
	defer opened.Unlock()
	if d := opened.devices[ordinal]; d != nil {
		return d, nil
	}
	drv, err := driver.Open(ordinal)
	if err != nil {
		return nil, err
	}
	d, err := NewDevice(drv)
	if err != nil {
		return nil, err
	}
	opened.devices[ordinal] = d
	return d, nil
}

// Adopt has Open return a Device on drv for that driver's ordinal.
func Adopt(drv driver.Driver) error {
	d, err := NewDevice(drv)
	if err != nil {
		return err
	}
	opened.Lock()
	defer opened.Unlock()
	opened.devices[d.card.ordinal] = d
	return nil
}

// NewDevice returns a Device on any driver.
func NewDevice(drv driver.Driver) (*Device, error) {
	set, err := kernels.Load(drv)
	if err != nil {
		return nil, fmt.Errorf("loading tutti's kernels: %w", err)
	}
	info := drv.Info()
	d := &Device{driver: guarded{drv}, kernels: set, wrapped: map[driver.Stream]*Stream{}}
	d.card = card{process: thisProcess, gpu: info.UUID, ordinal: info.Ordinal}
	if d.setup, err = drv.NewStream(true); err != nil {
		return nil, err
	}
	gates, err := d.allocFrom(make([]byte, 8*gateSlots))
	if err != nil {
		return nil, err
	}
	if d.card.gates, err = d.export(gates); err != nil {
		d.card.gates = ref{addr: gates.addr} // other processes find that they cannot map this GPU
	}
	return d, nil
}

// Driver returns the device's driver.
func (d *Device) Driver() driver.Driver { return d.driver }

func (d *Device) String() string {
	info := d.driver.Info()
	return fmt.Sprintf("GPU %d (%s)", info.Ordinal, info.Name)
}

// Probe describes the GPUs of this host, after loading tutti's kernels on each.
func Probe() (string, error) {
	count, err := driver.Count()
	if err != nil {
		return "", err
	} else if count == 0 {
		return "", errors.New("the NVIDIA driver lists no GPU")
	}
	var names []string
	var version int
	for i := range count {
		d, err := Open(i)
		if err != nil {
			return "", err
		}
		names, version = append(names, d.String()), d.driver.Info().Version
	}
	return fmt.Sprintf("%s; CUDA %d.%d", strings.Join(names, ", "), version/1000, version%1000/10), nil
}

// A region is a run of bytes that the GPU can address. The zero region is empty.
type region struct {
	addr  driver.Ptr
	bytes int
	in    driver.Allocation
}

func (r region) slice(offset, bytes int) region {
	return region{r.addr + driver.Ptr(offset), bytes, r.in}
}

func (d *Device) alloc(bytes int) (region, error) {
	p, err := d.driver.Alloc(bytes)
	if err != nil {
		return region{}, fmt.Errorf("allocating %d bytes on %v: %w", bytes, d, err)
	}
	return d.find(p, bytes)
}

// allocFrom returns new memory that holds content for every stream.
func (d *Device) allocFrom(content []byte) (region, error) {
	r, err := d.alloc(len(content))
	if err != nil {
		return r, err
	}
	if err := d.driver.Upload(d.setup, r.addr, content); err != nil {
		return region{}, errors.Join(err, d.driver.Free(r.addr))
	}
	return r, nil
}

// find looks a run of bytes up, and refuses one on which a kernel would fault.
func (d *Device) find(addr driver.Ptr, bytes int) (region, error) {
	if bytes == 0 {
		return region{}, nil
	}
	in, err := d.driver.Find(addr)
	switch {
	case err != nil:
		return region{}, err
	case in.ID == 0:
		return region{}, fmt.Errorf("address %#x is not GPU memory, or has been freed", addr)
	case in.Exportable && bytes > in.Size-int(addr-in.Base): // other kinds of memory may span several ranges
		return region{}, fmt.Errorf("%d bytes at %#x run past the end of their allocation", bytes, addr)
	}
	return region{addr, bytes, in}, nil
}
