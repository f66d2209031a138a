package libhost

import (
	"sync"

	"github.com/tutti/tutti/internal/remotegpu/library"
)

// A Device is a GPU on which the libraries work. It keeps their handles for the life of the worker: making one is
// slow, destroying one waits for the whole GPU, and descriptors may point to it.
type Device struct {
	Loader *Loader
	// Enter runs fn on a thread whose context is the GPU's.
	Enter func(fn func()) error

	mu    sync.Mutex
	spare map[*library.Type][]uintptr
}

// Handles are those that serve one stream, or with no stream one client's questions. One goroutine at a time uses them.
type Handles struct {
	Device *Device
	Stream uintptr
	held   map[*library.Type]uintptr
}

func (d *Device) take(t *library.Type) (handle uintptr) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if n := len(d.spare[t]); n > 0 {
		handle, d.spare[t] = d.spare[t][n-1], d.spare[t][:n-1]
	}
	return handle
}

// Release lets other streams use the handles. The stream's work must be done.
func (h *Handles) Release() {
	d := h.Device
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.spare == nil {
		d.spare = map[*library.Type][]uintptr{}
	}
	for t, handle := range h.held {
		d.spare[t] = append(d.spare[t], handle)
	}
	h.held = nil
}

// handle returns the stream's handle of a type, with the client's settings.
func (r *run) handle(t *library.Type, settings []library.Call) (uintptr, error) {
	h := r.handles
	handle := h.held[t]
	fresh := handle == 0
	if fresh {
		if handle = h.Device.take(t); handle == 0 {
			place := r.memory(8)
			if err := r.status(library.Find(t.Create), []uintptr{address(place)}, nil); err != nil {
				return 0, err
			}
			handle = word(place)
		}
	}
	var err error
	if fresh || len(settings) > 0 { // which also takes back the last client's workspace
		err = r.status(library.Find(t.SetStream), []uintptr{handle, h.Stream}, nil)
	}
	if h.held == nil {
		h.held = map[*library.Type]uintptr{}
	}
	if h.held[t] = handle; err != nil {
		h.Release()
	}
	for i := 0; i < len(settings) && err == nil; i++ {
		_, err = r.call(settings[i], handle)
	}
	return handle, err
}
