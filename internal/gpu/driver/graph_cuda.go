//go:build linux && !tutti_static

package driver

import (
	"cmp"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"unsafe"

	"github.com/ebitengine/purego"
)

// Constants of cuda.h.
const (
	captureActive       = 1
	addDependencies     = 0
	noDestructorSync    = 1
	moveUserObjectCount = 1
	eventRecordExternal = 1
	eventWaitExternal   = 1
)

var (
	cuStreamGetCaptureInfo            = declare("cuStreamGetCaptureInfo_v2")
	cuStreamUpdateCaptureDependencies = declare("cuStreamUpdateCaptureDependencies")
	cuUserObjectCreate                = declare("cuUserObjectCreate")
	cuGraphRetainUserObject           = declare("cuGraphRetainUserObject")
	cuEventRecordWithFlags            = declare("cuEventRecordWithFlags")
	cuEventQuery                      = declare("cuEventQuery")
)

func (g *gpu) Capture(s Stream) (Capture, error) {
	f := newFrame(g.context)
	defer f.release()
	err := f.call(cuStreamGetCaptureInfo, uintptr(s), f.out(0), f.out(1), f.out(2), f.out(3), f.out(4))
	if err != nil || f.words[0] != captureActive {
		return Capture{}, err
	}
	last := unsafe.Slice(*(**Node)(unsafe.Pointer(&f.words[3])), f.words[4])
	return Capture{ID: f.words[1], Graph: Graph(f.words[2]), Last: slices.Clone(last)}, nil
}

func (g *gpu) Follow(s Stream, nodes []Node) error {
	if len(nodes) == 0 {
		return nil
	}
	var pinner runtime.Pinner
	pinner.Pin(&nodes[0])
	defer pinner.Unpin()
	return g.do(cuStreamUpdateCaptureDependencies, uintptr(s), uintptr(unsafe.Pointer(&nodes[0])), uintptr(len(nodes)), addDependencies)
}

// An eventNode is an event that a graph records, which is incomplete from the moment of a launch.
type eventNode struct {
	gpu   *gpu
	event Event
}

func (g *gpu) NewMark() (Mark, error) {
	e, err := g.NewEvent(false)
	if err != nil {
		return nil, err
	}
	return eventNode{g, e}, nil
}

func (n eventNode) Record(s Stream) error {
	return n.gpu.do(cuEventRecordWithFlags, uintptr(n.event), uintptr(s), eventRecordExternal)
}

func (n eventNode) Await(s Stream) error {
	return n.gpu.do(cuStreamWaitEvent, uintptr(s), uintptr(n.event), eventWaitExternal)
}

func (n eventNode) Pending() bool { return n.gpu.do(cuEventQuery, uintptr(n.event)) != nil }
func (n eventNode) Close() error  { return n.gpu.CloseEvent(n.event) }

// A semaphore is a sem_t. A graph's destructor is sem_post, so that the driver's thread never enters Go.
type semaphore [8]uint64

var semaphores struct {
	sync.Mutex
	waiting             map[*semaphore]bool // keeps them alive until they are posted
	init, post, tryWait uintptr
}

var findSemaphores = sync.OnceValue(func() error {
	var errs [3]error
	semaphores.waiting = map[*semaphore]bool{}
	semaphores.init, errs[0] = purego.Dlsym(purego.RTLD_DEFAULT, "sem_init")
	semaphores.post, errs[1] = purego.Dlsym(purego.RTLD_DEFAULT, "sem_post")
	semaphores.tryWait, errs[2] = purego.Dlsym(purego.RTLD_DEFAULT, "sem_trywait")
	return cmp.Or(errs[:]...)
})

func (g *gpu) Watch(graph Graph) (func() bool, error) {
	if err := findSemaphores(); err != nil {
		return nil, fmt.Errorf("the C library has no semaphores: %w", err)
	}
	sem := new(semaphore)
	purego.SyscallN(semaphores.init, uintptr(unsafe.Pointer(sem)), 0, 0)
	semaphores.Lock()
	semaphores.waiting[sem] = true
	semaphores.Unlock()

	f := newFrame(g.context).relax()
	defer f.release()
	if err := f.call(cuUserObjectCreate, f.out(0), uintptr(unsafe.Pointer(sem)), semaphores.post, 1, noDestructorSync); err != nil {
		return nil, err
	}
	return sem.posted, f.call(cuGraphRetainUserObject, uintptr(graph), uintptr(f.words[0]), 1, moveUserObjectCount)
}

func (s *semaphore) posted() bool {
	semaphores.Lock()
	defer semaphores.Unlock()
	if result, _, _ := purego.SyscallN(semaphores.tryWait, uintptr(unsafe.Pointer(s))); int32(result) == 0 {
		delete(semaphores.waiting, s)
	}
	return !semaphores.waiting[s]
}
