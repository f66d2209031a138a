package cuda

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/gpu"
	"github.com/tutti/tutti/internal/gpu/channels"
	"github.com/tutti/tutti/internal/gpu/driver"
)

// A Module is compiled GPU code.
type Module struct {
	device *gpu.Device
	handle driver.Module
}

// A Kernel is a function of a Module.
type Kernel struct {
	module *Module
	handle driver.Function
	params []driver.Param // nil if they are not known
}

// Load loads PTX, a cubin or a fat binary. Load and [Module.Kernel] may wait for all streams of the GPU, so call
// them before launching a kernel that waits for another.
func (d *Device) Load(image []byte) (*Module, error) {
	handle, err := d.inner.Driver.Load(image)
	if err != nil {
		return nil, inCall("Load", err)
	}
	return &Module{d.inner, handle}, nil
}

// Kernel returns the kernel with a name, which is mangled unless it was declared extern "C".
func (m *Module) Kernel(name string) (*Kernel, error) {
	handle, err := m.device.Driver.Function(m.handle, name)
	if err != nil {
		return nil, inCall("Kernel", fmt.Errorf("%q: %w", name, err))
	}
	return &Kernel{m, handle, m.device.Params(handle)}, nil
}

// Close unloads m, after the kernels that are queued.
func (m *Module) Close() error {
	handle := m.handle
	if m.handle = 0; handle == 0 {
		return nil
	}
	return inCall("Close", m.device.Driver.Unload(handle))
}

// A Grid is the shape of a launch: so many blocks of so many threads, along x.
type Grid struct {
	Blocks, Threads int
	SharedBytes     int // dynamic shared memory for each block
}

// Launch queues a kernel. Each argument is a GPU buffer, for a pointer; a *Channels or a *Queue, for the class of
// that name in tutti.cuh; or a bool or a number of fixed size, such as an int32. The stream goes on once the kernel
// has ended and all of its triggers have been carried out.
//
// From driver 550 on, arguments whose sizes do not fit the kernel's parameters are refused. The kernel does not wait
// for the work on a buffer's own stream, if that is not s.
func (s *Stream) Launch(k *Kernel, grid Grid, args ...any) error {
	switch {
	case k == nil || k.module.handle == 0:
		return inCall("Launch", errors.New("the kernel is nil, or its module is closed"))
	case k.module.device != s.inner.Device():
		return inCall("Launch", fmt.Errorf("the kernel is on %v, but the stream is on %v", k.module.device, s.inner.Device()))
	case grid.Blocks < 1 || grid.Blocks >= 1<<31 || grid.Threads < 1 || grid.Threads > 1024 || uint(grid.SharedBytes) >= 1<<31:
		return inCall("Launch", fmt.Errorf("the grid %+v is impossible; it needs at least 1 block of 1 to 1024 threads", grid))
	}
	var p params
	for i, arg := range args {
		if err := p.add(arg); err != nil {
			return inCall("Launch", fmt.Errorf("argument %d: %w", i, err))
		}
		p.ends = append(p.ends, len(p.packed))
	}
	if err := p.fit(k.params); err != nil {
		return inCall("Launch", err)
	}
	shape := driver.Grid{Blocks: [3]int{grid.Blocks}, Threads: [3]int{grid.Threads}, SharedBytes: grid.SharedBytes}
	return inCall("Launch", channels.Launch(s.inner, k.handle, shape, p.packed, p.proxies...))
}

// params are a kernel's arguments, laid out as a C struct, and the proxies that they name.
type params struct {
	packed  []byte
	ends    []int // of each argument in packed
	proxies []*channels.Proxy
}

func (p *params) add(arg any) (err error) {
	if arg == any((*Channels)(nil)) || arg == any((*Queue)(nil)) {
		return errors.New("it is nil")
	}
	switch arg := arg.(type) {
	case tutti.Buffer:
		if streamOf(arg) == nil && arg.Len() > 0 {
			return errors.New("the buffer is on the host")
		}
		return p.add(uint64(Addr(arg)))
	case *Channels:
		p.packed = arg.inner.AppendParam(p.aligned(8))
		p.use(arg.inner.Proxy())
	case *Queue:
		p.packed = arg.inner.AppendParam(p.aligned(8))
		p.use(arg.inner)
	case bool, int8, uint8, int16, uint16, int32, uint32, int64, uint64, float32, float64:
		p.packed, err = binary.Append(p.aligned(binary.Size(arg)), binary.LittleEndian, arg)
	default:
		err = fmt.Errorf("a kernel cannot take a value of type %T; give a number a size, as in int32(n)", arg)
	}
	return err
}

// fit checks that each parameter ends where an argument does. A struct may be given field by field.
func (p *params) fit(layout []driver.Param) error {
	for i, param := range layout {
		end := param.Offset + param.Size
		if _, ok := slices.BinarySearch(p.ends, end); !ok {
			return fmt.Errorf("parameter %d of the kernel's %d takes %d bytes, and no argument fits it", i, len(layout), param.Size)
		} else if i == len(layout)-1 && end < len(p.packed) {
			return fmt.Errorf("the kernel has %d parameters, and arguments are left over", len(layout))
		}
	}
	return nil
}

func (p *params) aligned(to int) []byte {
	return append(p.packed, make([]byte, -len(p.packed)&(to-1))...)
}

func (p *params) use(proxy *channels.Proxy) {
	if !slices.Contains(p.proxies, proxy) {
		p.proxies = append(p.proxies, proxy)
	}
}
