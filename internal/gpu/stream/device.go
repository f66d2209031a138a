package stream

import (
	"errors"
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
	// StagingBytes is the most of one buffer that a call stages at once; a rank relays twice that. It must be
	// the same on all ranks.
	StagingBytes int
	// Timeouts is for how many times TUTTI_TIMEOUT a wait may last that is either a deadlock or a slow peer.
	Timeouts int

	Driver   driver.Driver
	Server   driver.Served // the same driver, if the GPU is a server's
	graphs   driver.Graphs // the same driver, if it can capture calls
	Kernels  *kernels.Set
	Setup    driver.Stream // never waits for a flag
	spare    driver.Ptr    // a word that nothing reads
	Identity Identity
	keys     atomic.Uint64 // of abort flags
	probes   atomic.Uint64
	Exports  *ipc.Exports
	Imports  *ipc.Imports

	scratchBytes atomic.Int64 // that all stream states have, pinned memory included
	sideStreams  atomic.Bool  // a call has come on a stream of another library, and not the default one

	mu       sync.Mutex
	sessions []*Session // replaced, never changed
}

// An Identity tells a peer which GPU a rank uses, and lets it try whether it can map that GPU's memory.
type Identity struct {
	Process    ipc.Process
	GPU        [16]byte
	Ordinal    int
	AbortFlags ipc.Ref
	Worker     [16]byte // that holds the GPU on a server; zero for one of this host
}

// Open returns a Device on any driver.
func Open(drv driver.Driver) (*Device, error) {
	set, err := kernels.Load(drv)
	if err != nil {
		return nil, fmt.Errorf("loading tutti's kernels: %w", err)
	}
	info := drv.Info()
	d := &Device{StagingBytes: stagingBytes, Timeouts: timeouts, Driver: mem.Deferring{Driver: drv}, Kernels: set}
	d.Exports, d.Imports = ipc.NewExports(d.Driver), ipc.NewImports(d.Driver)
	d.Identity = Identity{Process: ipc.Self(), GPU: info.UUID, Ordinal: info.Ordinal}
	if d.Server, _ = drv.(driver.Served); d.Server != nil {
		d.Identity.Worker = d.Server.Worker()
	} else if err := set.LoadTransfer(); err != nil {
		return nil, fmt.Errorf("loading tutti's kernels: %w", err)
	}
	d.graphs, _ = drv.(driver.Graphs)
	if d.Setup, err = drv.NewStream(true); err != nil {
		return nil, err
	}
	size := 8*abortFlagSlots + 8
	if d.Server == nil {
		size += probeSlots * ProbeSlotBytes
	}
	abortFlags, err := d.AllocFrom(make([]byte, size))
	if err != nil {
		return nil, err
	}
	d.spare = abortFlags.Addr + driver.Ptr(size-8)
	if d.Identity.AbortFlags, err = d.Exports.Export(abortFlags); err != nil {
		d.Identity.AbortFlags = ipc.Ref{Addr: abortFlags.Addr} // other processes find that they cannot map this GPU
	}
	return d, nil
}

func (d *Device) openSessions() []*Session {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.sessions
}

func (d *Device) setOpen(s *Session, open bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.sessions = slices.DeleteFunc(slices.Clone(d.sessions), func(o *Session) bool { return o == s }); open {
		d.sessions = append(d.sessions, s)
	}
}

func (d *Device) String() string {
	info := d.Driver.Info()
	if d.Server != nil {
		return fmt.Sprintf("GPU %d (%s) at %s", info.Ordinal, info.Name, d.Server.Server())
	}
	return fmt.Sprintf("GPU %d (%s)", info.Ordinal, info.Name)
}

// Reaches says why kernels on d cannot use the memory of the GPU that c describes, whose process must be held.
func (d *Device) Reaches(c *Identity) error {
	switch {
	case c.Process == d.Identity.Process:
		return d.Driver.Reach(c.Ordinal)
	case c.AbortFlags.In.ID == 0:
		return ipc.ErrNotExportable
	}
	_, err := d.Imports.Resolve(c.Process, &c.AbortFlags)
	return err
}

// giveBack does, where no call comes to do it, what lets the GPU have freed memory again: it tells peers what this
// process has freed, and unmaps what they have. Errors follow only a fault, which the next call reports.
func (d *Device) giveBack() {
	d.Exports.WithdrawFreed()
	d.Imports.UnmapFreed()
	mem.CatchUp(false)
}

// Alloc returns new memory, which is not zeroed.
func (d *Device) Alloc(bytes int) (mem.Region, error) {
	p, err := d.Driver.Alloc(bytes)
	if err != nil {
		return mem.Region{}, fmt.Errorf("allocating %d bytes on %v: %w", bytes, d, err)
	}
	return d.Find(p, bytes)
}

// AllocFrom returns new memory that holds content for every stream.
func (d *Device) AllocFrom(content []byte) (mem.Region, error) {
	r, err := d.Alloc(len(content))
	if err != nil {
		return r, err
	}
	if err := d.Driver.Upload(d.Setup, r.Addr, content); err != nil {
		return mem.Region{}, errors.Join(err, d.Driver.Free(r.Addr))
	}
	return r, nil
}

// Find looks a run of bytes up.
func (d *Device) Find(addr driver.Ptr, bytes int) (mem.Region, error) {
	return mem.Find(d.Driver, addr, bytes)
}

// SameContext reports whether both are one process and one GPU.
func (c *Identity) SameContext(other *Identity) bool {
	return c.Process == other.Process && c.GPU == other.GPU
}

// Two GPUs prove their peer access in slots that follow their abort flags.
const probeSlots, ProbeSlotBytes = 1 << 10, 768

// NextProbe returns the offset of a slot from the abort flags.
func (d *Device) NextProbe() driver.Ptr {
	return driver.Ptr(8*abortFlagSlots + d.probes.Add(1)%probeSlots*ProbeSlotBytes)
}

// Params returns the layout of a kernel's parameters, or nil if the driver cannot tell, as none before 550 can.
func (d *Device) Params(f driver.Function) []driver.Param {
	drv, ok := d.Driver.(mem.Deferring).Driver.(interface {
		Params(driver.Function) ([]driver.Param, error)
	})
	if !ok {
		return nil
	}
	params, _ := drv.Params(f) // a fault shows in the launch
	return params
}
