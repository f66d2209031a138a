//go:build linux

package cudart

import "github.com/tutti/tutti/internal/gpu/driver"

// tooBig is more bytes than any memory has.
const tooBig = 1 << 47

func (t *Thread) malloc(bytes uintptr) (driver.Ptr, error) {
	d, err := t.idleDevice()
	if err != nil {
		return 0, err
	}
	return d.malloc(bytes)
}

func (d *device) malloc(bytes uintptr) (driver.Ptr, error) {
	if bytes == 0 {
		return 0, nil
	} else if bytes >= tooBig {
		return 0, outOfMemory.errorf("no GPU has %d bytes", bytes)
	}
	addr, err := d.gpu.Alloc(int(bytes))
	if err == nil {
		d.blocks[addr] = true
	}
	return addr, err
}

var errMemoryNode = notSupported.errorf("a remote GPU's graphs cannot allocate or free memory")

// mallocOn allocates at once, which is early enough for any stream.
func (t *Thread) mallocOn(handle, bytes uintptr) (driver.Ptr, error) {
	s, err := t.stream(handle)
	if err != nil {
		return 0, err
	} else if s.capture != nil {
		return 0, s.capture.spoil(errMemoryNode)
	}
	return s.device.malloc(bytes)
}

func (t *Thread) free(addr driver.Ptr) error {
	if _, err := t.idleDevice(); err != nil || addr == 0 {
		return err
	}
	return freeAfter(addr, (*device).sync)
}

func (s *stream) free(addr driver.Ptr) error {
	if s.capture != nil {
		return s.capture.spoil(errMemoryNode)
	} else if addr == 0 {
		return nil
	}
	return freeAfter(addr, func(*device) error { return s.settle() })
}

func freeAfter(addr driver.Ptr, wait func(owner *device) error) error {
	d, _ := owner(addr)
	if d == nil || !d.blocks[addr] {
		return invalidValue.errorf("%#x did not come from cudaMalloc, or has been freed", addr)
	} else if err := wait(d); err != nil {
		return err
	}
	return d.free(addr)
}

func (d *device) free(addr driver.Ptr) error {
	delete(d.blocks, addr)
	return d.gpu.Free(addr)
}

func (t *Thread) memoryInfo(free, total *int) error {
	d, err := t.device()
	if err != nil {
		return err
	}
	left, all, err := d.gpu.Memory()
	if free != nil {
		*free = left
	}
	if total != nil {
		*total = all
	}
	return err
}

// owner returns the device whose memory has addr, if any, and where that allocation ends.
// The server keeps its addresses apart from the host's.
func owner(addr uintptr) (_ *device, end driver.Ptr) {
	for _, d := range state.devices {
		if e, ok := d.gpu.Entry(addr); ok && e.Device == d.ordinal {
			return d, e.Addr + uintptr(e.Bytes)
		}
	}
	return nil, 0
}

// A pointerInfo is how cudaPointerAttributes begins.
type pointerInfo struct {
	kind, device     int32
	onDevice, onHost uintptr
}

const (
	unregisteredMemory = iota
	hostMemory
	deviceMemory
)

func (t *Thread) pointer(addr uintptr) (pointerInfo, error) {
	if _, err := t.device(); err != nil {
		return pointerInfo{}, err
	}
	if p := findPinned(addr); p != nil {
		p.described = true
		return pointerInfo{hostMemory, int32(p.device.ordinal), addr, addr}, nil
	} else if d, _ := owner(addr); d != nil {
		return pointerInfo{deviceMemory, int32(d.ordinal), addr, 0}, nil
	}
	return pointerInfo{unregisteredMemory, -2, 0, addr}, nil
}
