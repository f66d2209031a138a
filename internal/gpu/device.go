package gpu

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/ipc"
	"github.com/tutti/tutti/internal/gpu/kernels"
	"github.com/tutti/tutti/internal/gpu/mem"
)

// A Device is one GPU, as this process uses it. It lives as long as the process.
type Device struct {
	// StagingBytes is the most of one buffer that a collective stages at once; a rank relays twice that. It must be
	// the same on all ranks.
	StagingBytes int

	driver   driver.Driver
	server   driver.Served // the same driver, if the GPU is a server's
	graphs   driver.Graphs // the same driver, if it can capture calls
	kernels  *kernels.Set
	setup    driver.Stream // never waits for a flag
	identity identity
	keys     atomic.Uint64 // of abort flags
	probes   atomic.Uint64
	exports  *ipc.Exports
	imports  *ipc.Imports

	scratchBytes atomic.Int64 // that all stream states have, pinned memory included
	sideStreams  atomic.Bool  // a call has come on a stream of another library, and not the default one

	allocated sync.Map // the ids of what Stream.Alloc has returned
	windows   sync.Map // for each open *Channels, the id of the allocation that holds its window
	abandoned sync.Map // the ids of allocations that a peer may write to for good, which are never freed

	mu       sync.Mutex
	wrapped  map[driver.Stream]*Stream
	sessions []*session // replaced, never changed
}

// An identity tells a peer which GPU a rank uses, and lets it try whether it can map that GPU's memory.
type identity struct {
	process    ipc.Process
	gpu        [16]byte
	ordinal    int
	abortFlags ipc.Ref
	worker     [16]byte // that holds the GPU on a server; zero for one of this host
}

// NewDevice returns a Device on any driver.
func NewDevice(drv driver.Driver) (*Device, error) {
	set, err := kernels.Load(drv)
	if err != nil {
		return nil, fmt.Errorf("loading tutti's kernels: %w", err)
	}
	info := drv.Info()
	d := &Device{StagingBytes: stagingBytes, driver: mem.Deferring{Driver: drv}, kernels: set, wrapped: map[driver.Stream]*Stream{}}
	d.exports, d.imports = ipc.NewExports(d.driver), ipc.NewImports(d.driver)
	d.identity = identity{process: ipc.Self(), gpu: info.UUID, ordinal: info.Ordinal}
	if d.server, _ = drv.(driver.Served); d.server != nil {
		d.identity.worker = d.server.Worker()
	} else if err := set.LoadTransfer(); err != nil {
		return nil, fmt.Errorf("loading tutti's kernels: %w", err)
	}
	d.graphs, _ = drv.(driver.Graphs)
	if d.setup, err = drv.NewStream(true); err != nil {
		return nil, err
	}
	size := 8 * abortFlagSlots
	if d.server == nil {
		size += probeSlots * probeSlotBytes
	}
	abortFlags, err := d.allocFrom(make([]byte, size))
	if err != nil {
		return nil, err
	}
	if d.identity.abortFlags, err = d.exports.Export(abortFlags); err != nil {
		d.identity.abortFlags = ipc.Ref{Addr: abortFlags.Addr} // other processes find that they cannot map this GPU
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

// reaches says why kernels on d cannot use the memory of the GPU that c describes, whose process must be held.
func (d *Device) reaches(c *identity) error {
	switch {
	case c.process == d.identity.process:
		return d.driver.Reach(c.ordinal)
	case c.abortFlags.In.ID == 0:
		return ipc.ErrNotExportable
	}
	_, err := d.imports.Resolve(c.process, &c.abortFlags)
	return err
}

// giveBack does, where no call comes to do it, what lets the GPU have freed memory again: it tells peers what this
// process has freed, and unmaps what they have. Errors follow only a fault, which the next call reports.
func (d *Device) giveBack() {
	d.exports.WithdrawFreed()
	d.imports.UnmapFreed()
	mem.CatchUp()
}
