//go:build linux

package cudart

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// Words are a call's arguments. An int of C is in the low half of its word.
type Words [17]uintptr

func (w *Words) int(i int) int { return int(int32(w[i])) }

func (w *Words) text(i int) string { return unix.BytePtrToString(at[byte](w[i])) }

// shape returns that of a launch.
func (w *Words) shape() shape {
	return shape{[3]uintptr(w[3:]), [3]uintptr(w[6:]), w[9], w[10] != 0, code(w[11]), [3]uintptr(w[12:])}
}

type call = func(*Thread, *Words) error

// Call makes the call of that name.
func Call(t *Thread, name string, w *Words) error {
	fn := calls[name]
	if fn == nil {
		return fmt.Errorf("libtutti-core.so has no call %s; keep the libraries of one build together", string([]byte(name)))
	}
	state.Lock()
	defer state.Unlock()
	return fn(t, w)
}

// answer makes a call whose first word is the address for fn's result.
func answer[T any](fn func(*Thread, *Words) (T, error)) call {
	return func(t *Thread, w *Words) error {
		if w[0] == 0 {
			return errNoPlace
		}
		v, err := fn(t, w)
		if err == nil {
			*at[T](w[0]) = v
		}
		return err
	}
}

var errNoPlace = invalidValue.errorf("the place for the answer is NULL")

// onStream makes a call whose word i is a stream.
func onStream(i int, fn func(*Thread, *stream, *Words) error) call {
	return func(t *Thread, w *Words) error {
		s, err := t.stream(w[i])
		if err != nil {
			return err
		}
		return fn(t, s, w)
	}
}

// ofStream makes a call that answers a question about the stream in its second word.
func ofStream[T any](fn func(*stream) T) call {
	return answer(func(t *Thread, w *Words) (v T, err error) {
		s, err := t.stream(w[1])
		if err == nil {
			v = fn(s)
		}
		return v, err
	})
}

// onEvent makes a call whose first word is an event.
func onEvent(fn func(*event) error) call {
	return func(_ *Thread, w *Words) error {
		e, err := findEvent(w[0])
		if err != nil {
			return err
		}
		return fn(e)
	}
}

// onKernel makes a call whose word i is a kernel of the thread's device.
func onKernel(i int, fn func(*kernel, *Words) error) call {
	return func(t *Thread, w *Words) error {
		d, err := t.device()
		if err != nil {
			return err
		}
		k, err := d.kernel(at[symbol](w[i]))
		if err != nil {
			return err
		}
		return fn(k, w)
	}
}

var calls = map[string]call{
	"Count":          func(_ *Thread, w *Words) error { return count(at[int32](w[0])) },
	"GetDevice":      answer(func(t *Thread, _ *Words) (int32, error) { return *t.Device, nil }),
	"SetDevice":      func(t *Thread, w *Words) error { return t.setDevice(w.int(0)) },
	"Describe":       func(_ *Thread, w *Words) error { return describe(at[identity](w[0]), at[attributes](w[1]), w.int(2)) },
	"Attribute":      answer(func(_ *Thread, w *Words) (int32, error) { return attribute(w.int(1), w.int(2)) }),
	"DriverVersion":  answer(func(t *Thread, _ *Words) (int32, error) { return t.driverVersion(), nil }),
	"DeviceFlags":    answer(func(t *Thread, _ *Words) (uint32, error) { return t.deviceFlags() }),
	"SetDeviceFlags": func(t *Thread, w *Words) error { return t.setDeviceFlags(uint32(w[0])) },
	"SyncDevice":     func(t *Thread, _ *Words) error { return t.syncDevice() },
	"Reset":          func(t *Thread, _ *Words) error { return t.reset() },

	"Malloc":         answer(func(t *Thread, w *Words) (uintptr, error) { return t.malloc(w[1]) }),
	"MallocOnStream": answer(func(t *Thread, w *Words) (uintptr, error) { return t.mallocOn(w[2], w[1]) }),
	"Free":           func(t *Thread, w *Words) error { return t.free(w[0]) },
	"FreeOnStream":   onStream(1, func(_ *Thread, s *stream, w *Words) error { return s.free(w[0]) }),
	"MemoryInfo":     func(t *Thread, w *Words) error { return t.memoryInfo(at[int](w[0]), at[int](w[1])) },
	"Pointer":        answer(func(t *Thread, w *Words) (pointerInfo, error) { return t.pointer(w[1]) }),
	"HostAlloc":      answer(func(t *Thread, w *Words) (uintptr, error) { return t.hostAlloc(w[1], uint32(w[2])) }),
	"HostFree":       func(t *Thread, w *Words) error { return t.hostFree(w[0]) },
	"HostRegister":   func(t *Thread, w *Words) error { return t.hostRegister(w[0], w[1], uint32(w[2])) },
	"HostUnregister": func(t *Thread, w *Words) error { return t.hostUnregister(w[0]) },
	"HostFlags":      answer(func(_ *Thread, w *Words) (uint32, error) { return hostFlags(w[1]) }),
	"HostAddress":    answer(func(t *Thread, w *Words) (uintptr, error) { return t.hostAddress(w[1]) }),
	"Copy": onStream(7, func(_ *Thread, s *stream, w *Words) error {
		return s.copy(area{w[0], w[1], w[4], w[5]}, area{w[2], w[3], w[4], w[5]}, w.int(6), w[8] != 0)
	}),
	"Fill": onStream(5, func(_ *Thread, s *stream, w *Words) error {
		return s.fill(area{w[0], w[1], w[3], w[4]}, byte(w[2]), w[6] != 0)
	}),

	"NewStream":      answer(func(t *Thread, w *Words) (uintptr, error) { return t.newStream(uint32(w[1]), w.int(2)) }),
	"CloseStream":    func(_ *Thread, w *Words) error { return closeStream(w[0]) },
	"SyncStream":     onStream(0, func(_ *Thread, s *stream, _ *Words) error { return s.sync() }),
	"QueryStream":    onStream(0, func(_ *Thread, s *stream, _ *Words) error { return s.query() }),
	"StreamFlags":    ofStream(func(s *stream) uint32 { return s.flags }),
	"StreamPriority": ofStream(func(s *stream) int32 { return s.priority }),
	"StreamDevice":   ofStream(func(s *stream) int32 { return int32(s.device.ordinal) }),
	"StreamID":       ofStream(func(s *stream) uint64 { return uint64(s.id) }),
	"HostFunction":   onStream(0, func(t *Thread, s *stream, w *Words) error { return t.hostFunction(s, w[1], w[2]) }),
	"Callback":       onStream(0, func(t *Thread, s *stream, w *Words) error { return t.callback(s, w[1], w[2], w[3]) }),

	"NewEvent":   answer(func(t *Thread, w *Words) (uintptr, error) { return t.newEvent(uint32(w[1])) }),
	"CloseEvent": onEvent((*event).close),
	"SyncEvent":  onEvent((*event).sync),
	"QueryEvent": onEvent((*event).query),
	"Elapsed":    answer(func(_ *Thread, w *Words) (float32, error) { return elapsed(w[1], w[2]) }),
	"Record":     onStream(1, func(_ *Thread, s *stream, w *Words) error { return s.record(w[0]) }),
	"Wait":       onStream(0, func(_ *Thread, s *stream, w *Words) error { return s.waitFor(w[1]) }),

	"Launch": onStream(1, func(_ *Thread, s *stream, w *Words) error {
		return s.launchSymbol(at[symbol](w[0]), w[2], w.shape())
	}),
	"KernelAttributes":   onKernel(1, func(k *kernel, w *Words) error { return k.describe(at[kernelAttributes](w[0])) }),
	"SetKernelAttribute": onKernel(0, func(k *kernel, w *Words) error { return k.set(w.int(1), w.int(2)) }),
	"Occupancy":          onKernel(1, func(k *kernel, w *Words) error { return k.occupancy(at[int32](w[0]), w.int(2), w[3]) }),
	"Variable":           func(t *Thread, w *Words) error { return t.variable(at[variable](w[0]), at[symbol](w[1])) },

	"BeginCapture":        onStream(0, func(t *Thread, s *stream, w *Words) error { return t.beginCapture(s, w.int(1)) }),
	"EndCapture":          onStream(1, func(t *Thread, s *stream, w *Words) error { return t.endCapture(s, at[uintptr](w[0])) }),
	"CaptureStatus":       onStream(2, func(_ *Thread, s *stream, w *Words) error { return s.captureStatus(at[int32](w[0]), at[uint64](w[1])) }),
	"ExchangeCaptureMode": func(t *Thread, w *Words) error { return t.exchangeCaptureMode(at[int32](w[0])) },
	"CloseGraph":          func(_ *Thread, w *Words) error { return closeGraph(state.graphs, w[0]) },
	"CountNodes":          answer(func(_ *Thread, w *Words) (int, error) { g, err := findGraph(state.graphs, w[1]); return len(g), err }),
	"Instantiate":         answer(func(_ *Thread, w *Words) (uintptr, error) { return instantiate(w[1], w[2]) }),
	"CloseInstance":       func(_ *Thread, w *Words) error { return closeGraph(state.instances, w[0]) },
	"LaunchGraph":         onStream(2, func(_ *Thread, s *stream, w *Words) error { return s.launchGraph(w[1], at[cursor](w[0])) }),

	// For the stand-ins of the driver and the libraries.
	"IsOpen":    answer(func(_ *Thread, w *Words) (bool, error) { return state.devices[w.int(1)] != nil, nil }),
	"LoadImage": answer(func(t *Thread, w *Words) (uintptr, error) { return t.loadImage(w[1]) }),
	"LoadFile":  answer(func(t *Thread, w *Words) (uintptr, error) { return t.loadFile(w.text(1)) }),
	"Unload":    func(_ *Thread, w *Words) error { return unloadModule(w[0]) },
	"Function":  answer(func(_ *Thread, w *Words) (uintptr, error) { return findFunction(w[1], w.text(2)) }),
	"FunctionAttribute": onFunction(1, func(_ *Thread, k *kernel, w *Words) (err error) {
		*at[int32](w[0]), err = k.attribute(w.int(2))
		return err
	}),
	"SetFunctionAttribute": onFunction(0, func(_ *Thread, k *kernel, w *Words) error { return k.set(w.int(1), w.int(2)) }),
	"FunctionOccupancy":    onFunction(1, func(_ *Thread, k *kernel, w *Words) error { return k.occupancy(at[int32](w[0]), w.int(2), w[3]) }),
	"LaunchFunction": onFunction(0, func(t *Thread, k *kernel, w *Words) error {
		return t.launchFunction(k, w[1], w[2], list[byte](w[15], int(w[16])), w.shape())
	}),
	"Library": func(t *Thread, w *Words) error {
		t.replay(at[journal](w[3]))
		return t.callLibrary(at[outcome](w[0]), findLibraryFunction(w[1]), w[2])
	},

	// For libnccl.
	"Place":       answer(func(t *Thread, w *Words) (place, error) { return t.place(w[1], w.int(2), w[3]) }),
	"Follow":      func(_ *Thread, w *Words) error { return follow(w.int(0), w[1], w[2]) },
	"CaptureCall": onStream(0, func(_ *Thread, s *stream, w *Words) error { return s.captureCall(w[1], list[byte](w[2], int(w[3]))) }),
}
