package gpu

import (
	"slices"
	"sync"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/mem"
)

// A Window keeps an allocation that peers may write to from being freed.
type Window struct {
	device *Device
	in     driver.Allocation
	closed bool
	freed  bool // by the program
}

type windows struct {
	sync.Mutex
	all []*Window
}

// Protect has Free refuse the allocation of a window.
func (d *Device) Protect(window mem.Region) *Window {
	d.windows.Lock()
	defer d.windows.Unlock()
	w := &Window{device: d, in: window.In}
	d.windows.all = append(d.windows.all, w)
	return w
}

// Close has Free accept the allocation, but keep it until Release.
func (w *Window) Close() {
	w.device.windows.Lock()
	defer w.device.windows.Unlock()
	w.closed = true
}

// Release is for when no peer can write to the window.
func (w *Window) Release() error {
	list := &w.device.windows
	list.Lock()
	list.all = slices.DeleteFunc(list.all, func(o *Window) bool { return o == w })
	list.Unlock()
	if w.freed {
		return w.device.free(w.in)
	}
	return nil
}

func (list *windows) isOpen(id uint64) bool {
	list.Lock()
	defer list.Unlock()
	return slices.ContainsFunc(list.all, func(w *Window) bool { return w.in.ID == id && !w.closed })
}

// free leaves an allocation to the first of its windows, if it has any.
func (d *Device) free(in driver.Allocation) error {
	d.windows.Lock()
	i := slices.IndexFunc(d.windows.all, func(w *Window) bool { return w.in.ID == in.ID })
	if i >= 0 {
		d.windows.all[i].freed = true
	}
	if d.windows.Unlock(); i >= 0 {
		return nil
	}
	defer d.Exports.NoteFree()
	return d.Driver.Free(in.Base)
}
