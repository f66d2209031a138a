package server

import (
	"os"
	"slices"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/buffer"
)

// clientAddresses are those where a process usually has its code, heap and mappings. A worker keeps them unused but
// for mirrors: GPU memory gets addresses from it, and a client tells a GPU pointer from one of its own by the value alone.
type clientAddresses struct {
	ranges [][]byte

	mu      sync.Mutex
	claimed map[uintptr]uintptr // the end of each claim, by its start
}

func (a *clientAddresses) takeUp() {
	const lowest = 0x4000_0000_0000
	a.claimed = map[uintptr]uintptr{}
	for size := uintptr(lowest / 4); size >= uintptr(os.Getpagesize()); {
		p, err := unix.MmapPtr(-1, 0, nil, size, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_NORESERVE)
		if err != nil { // the address space is small, or limited
			return
		} else if uintptr(p) >= lowest {
			a.ranges = append(a.ranges, unsafe.Slice((*byte)(p), size))
		} else {
			_ = unix.MunmapPtr(p, size)
			size /= 2
		}
	}
}

// claim returns zeroed memory at an address, or nil if the worker or another claim is in the way. Claims may share a page.
func (a *clientAddresses) claim(addr uintptr, bytes int) (mem []byte, free func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	i := slices.IndexFunc(a.ranges, func(r []byte) bool { return bytes <= len(r) && addr-buffer.Address(r) <= uintptr(len(r)-bytes) })
	if i < 0 {
		return nil, nil
	}
	for start, end := range a.claimed {
		if start < addr+uintptr(bytes) && addr < end {
			return nil, nil
		}
	}
	r, page := a.ranges[i], os.Getpagesize()
	from := int(addr - buffer.Address(r))
	to := from + bytes
	if unix.Mprotect(r[from&-page:to], unix.PROT_READ|unix.PROT_WRITE) != nil {
		return nil, nil
	}
	a.claimed[addr] = addr + uintptr(bytes)
	return r[from:to], func() {
		first := min((from+page-1)&-page, to)
		last := max(to&-page, first)
		clear(r[from:first])
		clear(r[last:to])
		_ = unix.Madvise(r[first:last], unix.MADV_DONTNEED) // which zeroes whole pages, if there are any
		a.mu.Lock()
		defer a.mu.Unlock()
		delete(a.claimed, addr)
	}
}
