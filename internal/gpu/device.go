package gpu

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/kernels"
	"github.com/tutti/tutti/internal/gpu/remote"
)

// A Device is one GPU, as this process uses it. It lives as long as the process.
type Device struct {
	// StagingBytes is the most of one buffer that a collective stages at once; a rank relays twice that. It must be
	// the same on all ranks.
	StagingBytes int

	driver  driver.Driver
	server  *remote.Device // the same driver, if the GPU is a server's
	graphs  driver.Graphs  // the same driver, if it can capture calls
	kernels *kernels.Set
	setup   driver.Stream // never waits for a flag
	card    card
	keys    atomic.Uint64 // of gates
	probes  atomic.Uint64
	exports exports
	imports imports

	scratchBytes atomic.Int64 // that all lanes have, pinned memory included
	sideStreams  atomic.Bool  // a call has come on a stream of another library, and not the default one

	allocated sync.Map // the ids of what Stream.Alloc has returned
	windows   sync.Map // for each open *Channels, the id of the allocation that holds its window
	abandoned sync.Map // the ids of allocations that a peer may write to for good, which are never freed

	mu       sync.Mutex
	wrapped  map[driver.Stream]*Stream
	sessions []*session // replaced, never changed
}

// A card tells a peer which GPU a rank uses, and lets it try whether it can map that GPU's memory.
type card struct {
	process process
	gpu     [16]byte
	ordinal int
	gates   ref
	worker  [16]byte // that holds the GPU on a server; zero for one of this host
}

var opened = struct {
	sync.Mutex
	devices map[int]*Device
	adopted int
}{devices: map[int]*Device{}}

// Count returns the number of GPUs: those of a server, if the environment names one, and else this host's.
func Count() (int, error) {
	opened.Lock()
	defer opened.Unlock()
	if opened.adopted > 0 {
		return opened.adopted, nil
	} else if remote.Wanted() {
		return remote.Count()
	}
	return driver.Count()
}

func openDriver(ordinal int) (driver.Driver, error) {
	if remote.Wanted() {
		return remote.Open(ordinal)
	}
	return driver.Open(ordinal)
}

// Open returns the GPU with this ordinal; the same Device each time.
func Open(ordinal int) (*Device, error) {
	opened.Lock()
	defer opened.Unlock()
	if d := opened.devices[ordinal]; d != nil {
		return d, nil
	}
	drv, err := openDriver(ordinal)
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

// Adopt has Count and Open find drv, under its ordinal, in place of NVIDIA's driver.
func Adopt(drv driver.Driver) error {
	d, err := NewDevice(drv)
	if err != nil {
		return err
	}
	opened.Lock()
	defer opened.Unlock()
	opened.devices[d.card.ordinal], opened.adopted = d, max(opened.adopted, d.card.ordinal+1)
	return nil
}

// NewDevice returns a Device on any driver.
func NewDevice(drv driver.Driver) (*Device, error) {
	set, err := kernels.Load(drv)
	if err != nil {
		return nil, fmt.Errorf("loading tutti's kernels: %w", err)
	}
	info := drv.Info()
	d := &Device{StagingBytes: stagingBytes, driver: guarded{drv}, kernels: set, wrapped: map[driver.Stream]*Stream{}}
	d.exports.byID, d.imports.owners = map[uint64]ref{}, map[process]*owner{}
	d.card = card{process: thisProcess().process, gpu: info.UUID, ordinal: info.Ordinal}
	if d.server, _ = drv.(*remote.Device); d.server != nil {
		d.card.worker = d.server.Worker()
	} else if err := set.LoadTransfer(); err != nil {
		return nil, fmt.Errorf("loading tutti's kernels: %w", err)
	}
	d.graphs, _ = drv.(driver.Graphs)
	if d.setup, err = drv.NewStream(true); err != nil {
		return nil, err
	}
	size := 8 * gateSlots
	if d.server == nil {
		size += probeSlots * probeSlotBytes
	}
	gates, err := d.allocFrom(make([]byte, size))
	if err != nil {
		return nil, err
	}
	if d.card.gates, err = d.export(gates); err != nil {
		d.card.gates = ref{addr: gates.addr} // other processes find that they cannot map this GPU
	}
	return d, nil
}

func (d *Device) openSessions() []*session {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.sessions
}

func (d *Device) setOpen(s *session, open bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.sessions = slices.DeleteFunc(slices.Clone(d.sessions), func(o *session) bool { return o == s }); open {
		d.sessions = append(d.sessions, s)
	}
}

// Driver returns the device's driver.
func (d *Device) Driver() driver.Driver { return d.driver }

func (d *Device) String() string {
	info := d.driver.Info()
	if d.server != nil {
		return fmt.Sprintf("GPU %d (%s) at %s", info.Ordinal, info.Name, d.server.Server())
	}
	return fmt.Sprintf("GPU %d (%s)", info.Ordinal, info.Name)
}

// Probe describes the GPUs of this process, after loading tutti's kernels on each.
func Probe() (string, error) {
	count, err := Count()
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
