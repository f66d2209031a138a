//go:build linux && !tutti_static

package gputest

import (
	"errors"
	"runtime"
	"sync/atomic"
	"testing"
	"unsafe"

	"github.com/tutti/tutti/internal/gpu/driver"
)

// A Graph is captured work.
type Graph struct {
	Launch  func(s driver.Stream)
	Destroy func() // once its launches are over
}

// Capture returns what fn queues on s, which it captures in CUDA's default mode. It fails if fn spoils the capture.
func Capture(t testing.TB, d driver.Driver, s driver.Stream, fn func()) Graph {
	if f, ok := d.(*Fake); ok {
		return f.capture(t, s, fn)
	}
	const global = 0
	runtime.LockOSThread() // such a capture must end on the thread where it began
	defer runtime.UnlockOSThread()
	graph, instance := new(uintptr), new(uintptr)
	call(t, s, "cuStreamBeginCapture_v2", uintptr(s), global)
	fn()
	call(t, s, "cuStreamEndCapture", uintptr(s), uintptr(unsafe.Pointer(graph)))
	// The default mode also refuses the calls below, on any thread, while another rank of the process is capturing.
	relaxed := func(s driver.Stream, name string, args ...uintptr) {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		mode := new(uint32(2))
		rawCall(t, "cuThreadExchangeStreamCaptureMode", uintptr(unsafe.Pointer(mode)))
		call(t, s, name, args...)
		rawCall(t, "cuThreadExchangeStreamCaptureMode", uintptr(unsafe.Pointer(mode)))
	}
	relaxed(s, "cuGraphInstantiateWithFlags", uintptr(unsafe.Pointer(instance)), *graph, 0)
	relaxed(s, "cuGraphDestroy", *graph)
	return Graph{
		Launch:  func(on driver.Stream) { relaxed(on, "cuGraphLaunch", *instance, uintptr(on)) },
		Destroy: func() { relaxed(s, "cuGraphExecDestroy", *instance) },
	}
}

// A fakeGraph is the work of one stream.
type fakeGraph struct {
	number int             // from 1
	nodes  []func() func() // each returns its work for a launch
	gone   atomic.Bool
}

type fakeMark struct {
	fake   *Fake
	passed atomic.Pointer[atomic.Bool] // by the latest launch
}

func (f *Fake) NewMark() (driver.Mark, error) { return &fakeMark{fake: f}, nil }

func (m *fakeMark) Record(s driver.Stream) error {
	g := m.fake.captureOf(s)
	g.nodes = append(g.nodes, func() func() {
		passed := new(atomic.Bool)
		m.passed.Store(passed)
		return func() { passed.Store(true) }
	})
	return nil
}

func (m *fakeMark) Await(s driver.Stream) error {
	g := m.fake.captureOf(s)
	g.nodes = append(g.nodes, func() func() {
		passed := m.passed.Load()
		return func() {
			for i := 0; passed != nil && !passed.Load() && m.fake.Err() == nil; i++ {
				pause(i)
			}
		}
	})
	return nil
}

func (m *fakeMark) Pending() bool {
	passed := m.passed.Load()
	return passed != nil && !passed.Load()
}

func (m *fakeMark) Close() error { return nil }

func (f *Fake) capture(t testing.TB, s driver.Stream, fn func()) Graph {
	f.mu.Lock()
	g := &fakeGraph{number: len(f.graphs) + 1}
	if f.graphs = append(f.graphs, g); f.captures == nil {
		f.captures = map[driver.Stream]*fakeGraph{}
	}
	f.captures[s] = g
	f.mu.Unlock()
	fn()
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.captures, s)
	launch := func(on driver.Stream) {
		var all []func()
		for _, node := range g.nodes {
			all = append(all, node())
		}
		for _, work := range all {
			if err := f.run(on, work); err != nil {
				t.Fatal(err)
			}
		}
	}
	return Graph{launch, func() { g.gone.Store(true) }}
}

func (f *Fake) captureOf(s driver.Stream) *fakeGraph {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.captures[s]
}

func (f *Fake) Capture(s driver.Stream) (driver.Capture, error) {
	if g := f.captureOf(s); g != nil {
		return driver.Capture{ID: uint64(g.number), Graph: driver.Graph(g.number)}, nil
	}
	return driver.Capture{}, nil
}

func (f *Fake) Follow(driver.Stream, []driver.Node) error {
	return errors.New("the fake's captures have one stream")
}

func (f *Fake) Watch(g driver.Graph) (func() bool, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.graphs[g-1].gone.Load, nil
}
