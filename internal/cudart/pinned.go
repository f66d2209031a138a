//go:build linux

package cudart

import (
	"cmp"
	"errors"
	"os"
	"slices"
	"sort"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/gpu/driver"
)

const (
	hostPortable     = 1
	hostMapped       = 2
	hostAllocFlags   = 7
	hostIOMemory     = 4
	hostRegisterMask = 15
)

// pinned is host memory that CUDA knows of. Copies to it need not be waited for, and kernels can use its mirror.
type pinned struct {
	device      *device
	addr, bytes uintptr
	flags       uint32
	allocated   bool // and not registered
	mirror      *mirror
	landing     marks // the copies to it that may not have arrived
}

// pinnedAfter returns the index of the first block that ends after addr.
func pinnedAfter(addr uintptr) int {
	return sort.Search(len(state.pinned), func(i int) bool { return state.pinned[i].addr+state.pinned[i].bytes > addr })
}

func findPinned(addr uintptr) *pinned {
	if i := pinnedAfter(addr); i < len(state.pinned) && state.pinned[i].addr <= addr {
		return state.pinned[i]
	}
	return nil
}

func (p *pinned) enlist() { state.pinned = slices.Insert(state.pinned, pinnedAfter(p.addr), p) }

// mapPages returns fresh host memory: at addr if that is free, and otherwise anywhere.
func mapPages(addr, bytes uintptr) (uintptr, error) {
	addr, _, errno := unix.Syscall6(unix.SYS_MMAP, addr, bytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON, ^uintptr(0), 0)
	if errno != 0 {
		return 0, outOfMemory.errorf("allocating %d bytes on the host: %w", bytes, errno)
	}
	return addr, nil
}

func (t *Thread) hostAlloc(bytes uintptr, flags uint32) (uintptr, error) {
	d, err := t.idleDevice()
	switch {
	case err != nil || bytes == 0:
		return 0, err
	case flags&^hostAllocFlags != 0:
		return 0, invalidValue.errorf("there are no flags %#x for host memory", flags)
	case bytes >= tooBig:
		return 0, outOfMemory.errorf("no host has %d bytes", bytes)
	}
	p := &pinned{device: d, bytes: bytes, flags: flags, allocated: true}
	if flags&hostMapped == 0 {
		p.addr, err = mapPages(0, bytes)
	} else {
		err = p.mapBesideMirror()
	}
	if err == nil {
		p.enlist()
	}
	return p.addr, err
}

// mapBesideMirror gives p the address of its mirror, so that pointers to it mean the same on both sides.
func (p *pinned) mapBesideMirror() error {
	d, page := p.device, uintptr(os.Getpagesize())
	base, err := d.gpu.Alloc(int(p.bytes + 2*page))
	if err != nil {
		return err
	}
	addr := (base + page - 1) &^ (page - 1)
	if p.addr, err = mapPages(addr, p.bytes); err != nil {
		return errors.Join(err, d.gpu.Free(base))
	}
	return p.reflect(d, base, addr)
}

// on returns the address that a device has for one in p, which from now on has a mirror.
func (p *pinned) on(d *device, addr uintptr) (driver.Ptr, error) {
	if p.mirror == nil {
		if p.landing.pending() {
			if err := p.device.sync(); err != nil {
				return 0, err
			}
			p.landing = nil
			return p.on(d, addr)
		}
		base, err := d.gpu.Alloc(int(p.bytes) + mirrorAlignment)
		if err != nil {
			return 0, err
		} else if err := p.reflect(d, base, base+p.addr%mirrorAlignment); err != nil {
			return 0, err
		}
	}
	if p.mirror.device != d {
		return 0, notSupported.errorf("the host memory at %#x is mapped for GPU %d; only one remote GPU can map it", addr, p.mirror.device.ordinal)
	}
	return p.mirror.addr + addr - p.addr, nil
}

// mirrorAlignment is that of the GPU's allocations, to which a mirror is aligned as its host memory is.
const mirrorAlignment = 256

func (t *Thread) hostRegister(addr, bytes uintptr, flags uint32) error {
	d, err := t.idleDevice()
	switch i := pinnedAfter(addr); {
	case err != nil:
		return err
	case addr == 0 || bytes == 0 || bytes >= tooBig || flags&^hostRegisterMask != 0:
		return invalidValue.errorf("cannot register %d bytes at %#x with the flags %#x", bytes, addr, flags)
	case flags&hostIOMemory != 0:
		return notSupported.errorf("a remote GPU cannot reach this host's devices")
	case i < len(state.pinned) && state.pinned[i].addr < addr+bytes:
		return alreadyRegistered.errorf("some of the %d bytes at %#x are pinned already", bytes, addr)
	}
	if other, _ := owner(addr); other != nil {
		return invalidValue.errorf("%#x is GPU memory", addr)
	}
	(&pinned{device: d, addr: addr, bytes: bytes, flags: flags}).enlist()
	return nil
}

func (t *Thread) hostFree(addr uintptr) error {
	if addr == 0 {
		return nil
	}
	return t.unpin(addr, true, invalidValue.errorf("%#x did not come from cudaHostAlloc, or has been freed", addr))
}

func (t *Thread) hostUnregister(addr uintptr) error {
	return t.unpin(addr, false, notRegistered.errorf("no registered memory starts at %#x", addr))
}

func (t *Thread) unpin(addr uintptr, allocated bool, otherwise error) error {
	if _, err := t.idleDevice(); err != nil {
		return err
	}
	p := findPinned(addr)
	if p == nil || p.addr != addr || p.allocated != allocated {
		return otherwise
	}
	for _, d := range state.devices {
		if err := d.sync(); err != nil {
			return err
		}
	}
	if findPinned(addr) != p { // another thread was quicker
		return otherwise
	}
	return p.release()
}

// release ends p, which no work uses.
func (p *pinned) release() (err error) {
	i := pinnedAfter(p.addr)
	state.pinned = slices.Delete(state.pinned, i, i+1)
	if p.allocated {
		if _, _, errno := unix.Syscall(unix.SYS_MUNMAP, p.addr, p.bytes, 0); errno != 0 {
			err = invalidValue.errorf("freeing host memory: %w", errno)
		}
	}
	if p.mirror != nil {
		err = cmp.Or(err, p.mirror.close())
	}
	return err
}

func errNotPinned(addr uintptr) error {
	return invalidValue.errorf("%#x is not pinned host memory", addr)
}

func hostFlags(addr uintptr) (uint32, error) {
	p := findPinned(addr)
	if p == nil {
		return 0, errNotPinned(addr)
	}
	return p.flags&^hostPortable | hostMapped, nil // as CUDA reports them, where all pinned memory is both
}

func (t *Thread) hostAddress(addr uintptr) (driver.Ptr, error) {
	d, err := t.device()
	if err != nil {
		return 0, err
	}
	p := findPinned(addr)
	if p == nil {
		return 0, errNotPinned(addr)
	}
	return p.on(d, addr)
}
