package verbs

import (
	"fmt"
	"sync"
	"sync/atomic"
	"unsafe"
)

// health is what a device's asynchronous events have told.
type health struct {
	mu    sync.Mutex
	down  [256]bool // by port
	fatal atomic.Pointer[error]
}

// EventFD returns a descriptor that is readable while TakeEvents has something to take.
func (d *Device) EventFD() int { return int(d.ops.eventFD) }

// TakeEvents notes what has happened to the device. Errors of one connection are left to its completions.
func (d *Device) TakeEvents() {
	d.mu.Lock()
	defer d.mu.Unlock()
	for event := new(cEvent); getEvent.do(d.context, uintptr(unsafe.Pointer(event))) == nil; {
		switch event.kind {
		case eventPortDown, eventPortUp:
			d.down[uint8(event.port)] = event.kind == eventPortDown
		case eventFatal:
			d.fatal.Store(new(fmt.Errorf("the RDMA card %s has failed; see dmesg", d.Name)))
		case eventCQError:
			d.fatal.Store(new(fmt.Errorf("a completion queue of the RDMA card %s has failed; see dmesg", d.Name)))
		}
		ackEvent.call(uintptr(unsafe.Pointer(event)))
	}
}

// Fatal returns why the device may complete nothing any more, as far as its events have been taken.
func (d *Device) Fatal() error {
	if err := d.fatal.Load(); err != nil {
		return *err
	}
	return nil
}

// Fault returns what is wrong with the device or with one of its ports, if anything.
func (d *Device) Fault(port int) error {
	d.TakeEvents()
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.down[port] && d.Fatal() == nil {
		return fmt.Errorf("the RDMA port %s:%d is down; see ibv_devinfo", d.Name, port)
	}
	return d.Fatal()
}
