package table

import (
	"errors"
	"fmt"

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

// allocate returns n zeroed words outside Go's heap. There they would not be scanned either, but they
// would let garbage pile up to their own size before each collection.
func allocate(n int, huge bool) ([]uint32, error) {
	mem, err := unix.Mmap(-1, 0, 4*n, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		return nil, fmt.Errorf("%w: the system refuses %d more bytes (%v)", ErrFull, 4*n, err)
	}
	if huge {
		preferHugePages(mem)
	}
	return buffer.As[uint32](mem), nil
}

func release(words []uint32) {
	if words != nil {
		_ = unix.Munmap(buffer.Raw(words)) // it fails only for memory that allocate did not return
	}
}
