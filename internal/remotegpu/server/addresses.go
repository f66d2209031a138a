package server

import (
	"os"

	"golang.org/x/sys/unix"
)

// keepAddressesLow takes up the addresses where a process usually has its code, heap and mappings. GPU memory gets
// addresses from this process, and a client tells a GPU pointer from one of its own by the value alone.
func keepAddressesLow() {
	const ceiling = 0x4000_0000_0000
	for size := uintptr(ceiling / 4); size >= uintptr(os.Getpagesize()); {
		p, err := unix.MmapPtr(-1, 0, nil, size, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_NORESERVE)
		if err != nil { // the address space is small, or limited
			return
		} else if uintptr(p) < ceiling {
			_ = unix.MunmapPtr(p, size)
			size /= 2
		}
	}
}
