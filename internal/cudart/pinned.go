//go:build linux

package cudart

import (
	"errors"
	"slices"
	"sort"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/remotegpu"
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
	allocated   bool              // and not registered
	mirror      *remotegpu.Mirror // allocated memory has one from the start, whose address it takes
	mirrored    bool              // that has been started
	described   bool              // by cudaPointerGetAttributes, so the program may take it for GPU memory
	landing     marks             // the copies to it that may not have arrived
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
	if p.mirror, err = d.gpu.Reserve(0, int(bytes)); err != nil {
		return 0, err
	} else if p.addr, err = mapPages(p.mirror.Addr, bytes); err != nil {
		return 0, errors.Join(err, p.mirror.Close())
	}
	if p.enlist(); flags&hostMapped != 0 {
		if _, err := p.onGPU(p.addr); err != nil {
			return 0, errors.Join(err, p.release())
		}
	}
	return p.addr, nil
}

// onGPU returns the address that the GPUs have for one in p, which from now on is mirrored.
func (p *pinned) onGPU(addr uintptr) (_ driver.Ptr, err error) {
	for !p.mirrored && p.landing.pending() {
		if err := p.landing.sync(); err != nil {
			return 0, err
		} else if findPinned(addr) != p { // another thread has freed it
			return 0, errNotPinned(addr)
		}
	}
	if p.mirror == nil {
		if p.mirror, err = p.device.gpu.Reserve(p.addr, int(p.bytes)); err != nil {
			return 0, err
		}
	}
	if !p.mirrored {
		err = p.mirror.Start(list[byte](p.addr, int(p.bytes)))
		p.mirrored = err == nil
	}
	return p.mirror.Addr + addr - p.addr, err
}

// mirrorInPlace prepares for a kernel's parameter, which may point to pinned memory or may only look as if it did. So
// it cannot be changed, and the mirror must lie at the same address.
func (p *pinned) mirrorInPlace(word uintptr) error {
	if word < 1<<32 { // more likely a number, and where no mirror can lie
		return nil
	}
	addr, err := p.onGPU(word)
	if err == nil && addr != word {
		return notSupported.errorf("the GPU server has no room at %#x for a mirror of this host's memory; pass the kernel the pointer from cudaHostGetDevicePointer", word)
	}
	return err
}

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
	if p.mirror != nil {
		err = p.mirror.Close()
	}
	if p.allocated {
		if _, _, errno := unix.Syscall(unix.SYS_MUNMAP, p.addr, p.bytes, 0); errno != 0 {
			err = invalidValue.errorf("freeing host memory: %w", errno)
		}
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
	if _, err := t.device(); err != nil {
		return 0, err
	}
	p := findPinned(addr)
	if p == nil {
		return 0, errNotPinned(addr)
	}
	return p.onGPU(addr)
}
