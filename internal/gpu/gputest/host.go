//go:build linux && !tutti_static

package gputest

import (
	"errors"
	"slices"
	"strings"
	"sync"
	"time"
	"unsafe"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/kernels"
)

// A Host is a driver.Host whose GPUs are all one Fake. Every module has its Kernels and Globals, and tutti's kernels.
type Host struct {
	GPUs    int // at least one
	Kernels map[string]Kernel
	Globals map[string][]byte // their first values

	Fake Fake

	mu        sync.Mutex
	last      uintptr
	events    map[driver.Event]*event
	modules   map[driver.Module]map[string]driver.Ptr
	functions map[driver.Function]*function
}

// A Kernel stands for GPU code. Run finds the variables of its module with global.
type Kernel struct {
	Params []driver.Param
	Run    func(f *Fake, grid driver.Grid, params []byte, global func(name string) driver.Ptr)
}

type function struct {
	Kernel
	module     driver.Module
	attributes sync.Map
}

type event struct {
	timing bool
	latest *reached
}

type reached struct {
	done chan struct{}
	at   time.Time
}

// A result is an error with a CUresult.
type result struct {
	error
	code int
}

func (r result) Result() int { return r.code }

func failure(code int, text string) error { return result{errors.New(text), code} }

// Memory is how much each of a Host's GPUs claims to have.
const Memory = 1 << 36

func (h *Host) Count() (int, error) { return max(h.GPUs, 1), nil }

func (h *Host) Describe(ordinal int) (driver.Info, []int32, error) {
	info := h.Fake.Info()
	info.Ordinal, info.UUID[15], info.Version = ordinal, byte(ordinal), 13000
	// The limits of blocks and grids, shared and constant memory, the warp, multiprocessors and the compute capability.
	attributes := [driver.Attributes]int32{1: 1024, 1024, 1024, 64, 1<<31 - 1, 65535, 65535, 48 << 10, 64 << 10, 32, 16: 2, 75: 9}
	return info, attributes[:], nil
}

func (h *Host) Open(ordinal int) (driver.Runtime, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.events == nil {
		h.events, h.modules, h.functions = map[driver.Event]*event{}, map[driver.Module]map[string]driver.Ptr{}, map[driver.Function]*function{}
	}
	return hosted{&h.Fake, h, ordinal}, nil
}

// Handles returns how many events and modules there are.
func (h *Host) Handles() int {
	h.mu.Lock()
	defer h.mu.Unlock()
	return len(h.events) + len(h.modules)
}

func put[K ~uintptr, V any](h *Host, table map[K]V, v V) K {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.last++
	table[K(h.last)] = v
	return K(h.last)
}

// get panics on a bad handle, as NVIDIA's driver may crash.
func get[K ~uintptr, V any](h *Host, table map[K]V, key K, remove bool) V {
	h.mu.Lock()
	defer h.mu.Unlock()
	v, ok := table[key]
	if !ok {
		panic("gputest: a handle that was never made, or has been destroyed")
	} else if remove {
		delete(table, key)
	}
	return v
}

// hosted is one GPU of a Host.
type hosted struct {
	*Fake
	host    *Host
	ordinal int
}

func (g hosted) Info() driver.Info {
	info, _, _ := g.host.Describe(g.ordinal)
	return info
}

func (g hosted) Err() error {
	switch err := g.Fake.Err(); {
	case err == nil:
		return nil
	case strings.Contains(err.Error(), "illegal memory access"):
		return result{err, 700}
	default:
		return result{err, 719}
	}
}

func (g hosted) Memory() (free, total int, err error) {
	held, _ := g.Holdings()
	return Memory - held, Memory, nil
}

// Alloc leaves something at both ends of the memory, as an earlier owner might have.
func (g hosted) Alloc(bytes int) (driver.Ptr, error) {
	p, err := g.Fake.Alloc(bytes)
	if err != nil {
		return 0, result{err, 2}
	}
	mem := g.Bytes(p, bytes)
	mem[0], mem[bytes-1] = 0xA5, 0xA5
	return p, nil
}

func (g hosted) Fill2D(s driver.Stream, dst driver.Block, value byte) error {
	return g.run(s, func() {
		for row := range dst.Rows {
			to := g.Bytes(dst.Addr+driver.Ptr(row*dst.Pitch), dst.Width)
			for i := range to {
				to[i] = value
			}
		}
	})
}

func (g hosted) Copy2D(s driver.Stream, dst driver.Block, src driver.Ptr, srcPitch int) error {
	return g.run(s, func() {
		for row := range dst.Rows {
			copy(g.Bytes(dst.Addr+driver.Ptr(row*dst.Pitch), dst.Width), g.Bytes(src+driver.Ptr(row*srcPitch), dst.Width))
		}
	})
}

func (g hosted) NewEvent(timing bool) (driver.Event, error) {
	return put(g.host, g.host.events, &event{timing: timing}), nil
}

func (g hosted) CloseEvent(e driver.Event) error {
	get(g.host, g.host.events, e, true)
	return nil
}

func (g hosted) Record(handle driver.Event, s driver.Stream) error {
	e, r := get(g.host, g.host.events, handle, false), &reached{done: make(chan struct{})}
	g.host.mu.Lock()
	e.latest = r
	g.host.mu.Unlock()
	g.queue(s).add(func() { r.at = time.Now(); close(r.done) })
	return g.Err()
}

func (g hosted) latest(handle driver.Event) *reached {
	e := get(g.host, g.host.events, handle, false)
	g.host.mu.Lock()
	defer g.host.mu.Unlock()
	return e.latest
}

func (g hosted) WaitEvent(s driver.Stream, e driver.Event) error {
	if r := g.latest(e); r != nil {
		g.queue(s).add(func() { <-r.done })
	}
	return g.Err()
}

func (g hosted) SyncEvent(e driver.Event) error {
	if r := g.latest(e); r != nil {
		<-r.done
	}
	return g.Err()
}

func (g hosted) Elapsed(from, to driver.Event) (float32, error) {
	a, b := g.latest(from), g.latest(to)
	for _, r := range []*reached{a, b} {
		select {
		case <-r.done:
		default:
			return 0, failure(600, "device not ready")
		}
	}
	return float32(b.at.Sub(a.at).Seconds() * 1000), nil
}

func (g hosted) Load([]byte) (driver.Module, error) {
	globals := map[string]driver.Ptr{}
	for name, value := range g.host.Globals {
		p, err := g.Fake.Alloc(len(value))
		if err != nil {
			return 0, err
		}
		copy(g.Bytes(p, len(value)), value)
		globals[name] = p
	}
	return put(g.host, g.host.modules, globals), nil
}

func (g hosted) Unload(m driver.Module) (err error) {
	for _, p := range get(g.host, g.host.modules, m, true) {
		err = errors.Join(err, g.Free(p))
	}
	return err
}

var errNoSymbol = failure(500, "named symbol not found")

func (g hosted) Global(m driver.Module, name string) (driver.Ptr, int, error) {
	if p, ok := get(g.host, g.host.modules, m, false)[name]; ok {
		return p, len(g.host.Globals[name]), nil
	}
	return 0, 0, errNoSymbol
}

func (g hosted) Function(m driver.Module, name string) (driver.Function, error) {
	k, ok := g.host.Kernels[name]
	if builtIn := kernelNamed(name); !ok && builtIn == nil {
		return 0, errNoSymbol
	} else if !ok {
		k.Run = func(f *Fake, grid driver.Grid, params []byte, _ func(string) driver.Ptr) {
			builtIn(f, name, grid, params)
		}
		if slices.Contains(kernels.Names[:], name) {
			k.Params = []driver.Param{{Size: int(unsafe.Sizeof(kernels.Work{}))}}
		}
	}
	return put(g.host, g.host.functions, &function{Kernel: k, module: m}), nil
}

func (g hosted) function(f driver.Function) *function { return get(g.host, g.host.functions, f, false) }

func (g hosted) Params(f driver.Function) ([]driver.Param, error) { return g.function(f).Params, nil }

const maxThreads = 1024

func (g hosted) FuncAttribute(f driver.Function, which int) (int, error) {
	if value, ok := g.function(f).attributes.Load(which); ok {
		return value.(int), nil
	} else if which == 0 {
		return maxThreads, nil
	}
	return 0, nil
}

func (g hosted) SetFuncAttribute(f driver.Function, which, value int) error {
	g.function(f).attributes.Store(which, value)
	return nil
}

func (g hosted) Occupancy(_ driver.Function, threads, _ int) (int, error) {
	return 2 * maxThreads / max(threads, 1), nil
}

func (g hosted) Launch(s driver.Stream, handle driver.Function, grid driver.Grid, params []byte) error {
	if t := grid.Threads; float64(max(t[0], 1))*float64(max(t[1], 1))*float64(max(t[2], 1)) > maxThreads {
		return failure(1, "invalid argument")
	}
	f := g.function(handle)
	globals := get(g.host, g.host.modules, f.module, false)
	params = append(make([]byte, 0, len(params)+8), params...)
	return g.run(s, func() { f.Run(g.Fake, grid, params, func(name string) driver.Ptr { return globals[name] }) })
}

func (g hosted) LaunchCooperative(s driver.Stream, f driver.Function, grid driver.Grid, params []byte) error {
	return g.Launch(s, f, grid, params)
}

func (g hosted) LaunchClusters(s driver.Stream, f driver.Function, grid driver.Grid, cluster [3]int, params []byte) error {
	for i, n := range cluster {
		if n < 1 || grid.Blocks[i]%n != 0 {
			return failure(912, "cluster misconfiguration")
		}
	}
	return g.Launch(s, f, grid, params)
}

// Enter lets a library work on the fake's memory at once, with no regard for its streams.
func (g hosted) Enter(fn func()) error {
	fn()
	return nil
}

// Either is the Host of this machine's GPUs if it has any, and otherwise Fake. It looks only when it is first used.
type Either struct{ Fake driver.Host }

func (e Either) host() driver.Host {
	if Real() {
		return driver.NVIDIA{}
	}
	return e.Fake
}

func (e Either) Count() (int, error)                          { return e.host().Count() }
func (e Either) Describe(i int) (driver.Info, []int32, error) { return e.host().Describe(i) }
func (e Either) Open(i int) (driver.Runtime, error)           { return e.host().Open(i) }
