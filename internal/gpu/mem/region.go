package mem

import (
	"errors"
	"fmt"

	"github.com/tutti/tutti/internal/gpu/driver"
)

// A Region is a run of bytes that the GPU can address. The zero region is empty.
type Region struct {
	Addr  driver.Ptr
	Bytes int
	In    driver.Allocation
}

func (r Region) Slice(offset, bytes int) Region {
	return Region{r.Addr + driver.Ptr(offset), bytes, r.In}
}

// ErrUnknown is found by errors.Is where the driver knows nothing of an address.
var ErrUnknown = errors.New("is not GPU memory, or has been freed")

// Find looks a run of bytes up, and refuses one on which a kernel would fault.
func Find(drv driver.Driver, addr driver.Ptr, bytes int) (Region, error) {
	if bytes == 0 {
		return Region{}, nil
	}
	in, err := drv.Find(addr)
	switch {
	case err != nil:
		return Region{}, err
	case in.ID == 0:
		return Region{}, fmt.Errorf("address %#x %w", addr, ErrUnknown)
	case pendingFree(in.Base):
		return Region{}, fmt.Errorf("address %#x has been freed", addr)
	case in.Exportable && bytes > in.Size-int(addr-in.Base): // other kinds of memory may span several ranges
		return Region{}, fmt.Errorf("%d bytes at %#x run past the end of their allocation", bytes, addr)
	}
	return Region{addr, bytes, in}, nil
}
