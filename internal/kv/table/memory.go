package table

import (
	"errors"
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/machine"
)

// ErrFull is in the error of a call that has found no room.
var ErrFull = errors.New("out of memory")

// headroom is left to the rest of the process, and to others that grow at the same time.
const headroom = 128 << 20

// CheckRoom returns an error if taking so many bytes could get this process killed.
func CheckRoom(bytes int) error {
	if bytes < 1<<20 {
		return nil
	}
	if free := machine.FreeMemory(); bytes > free-headroom {
		return fmt.Errorf("%w: %d MiB more are needed, and the host has %d MiB left; use more servers, or larger ones",
			ErrFull, bytes>>20, max(free-headroom, 0)>>20)
	}
	return nil
}

// hugePage is their size on amd64, and on arm64 with pages of 4 KiB. One serves only where all of it is mapped.
const hugePage = 2 << 20

// allocate returns n zeroed words outside Go's heap. There they would not be scanned either, but they
// would let garbage pile up to their own size before each collection. They lie in huge pages, but for the first of
// those if they may stay mostly unused.
func allocate(n int, sparing bool) ([]uint32, error) {
	size, page := 4*n, os.Getpagesize()
	mapped := (size+page-1)/page*page + hugePage
	start, err := unix.MmapPtr(-1, 0, nil, uintptr(mapped), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		return nil, fmt.Errorf("%w: the system refuses %d more bytes (%v)", ErrFull, size, err)
	}
	all, from := unsafe.Slice((*byte)(start), mapped), int(-uintptr(start)%hugePage)
	unmap(all[:from])
	unmap(all[from+mapped-hugePage:])
	mem := all[from:][:size]
	if !sparing {
		preferHugePages(mem)
	} else if size > hugePage {
		preferHugePages(mem[hugePage:])
	}
	return buffer.As[uint32](mem), nil
}

func release(words []uint32) { unmap(buffer.Raw(words)) }

func unmap(mem []byte) {
	if len(mem) > 0 {
		_ = unix.MunmapPtr(unsafe.Pointer(&mem[0]), uintptr(len(mem))) // at the limit on mappings it stays, and does no harm
	}
}
