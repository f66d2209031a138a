package gpu

import (
	"fmt"

	"github.com/tutti/tutti/internal/gpu/driver"
)

// A region is a run of bytes that the GPU can address. The zero region is empty.
type region struct {
	addr  driver.Ptr
	bytes int
	in    driver.Allocation
}

func (r region) slice(offset, bytes int) region {
	return region{r.addr + driver.Ptr(offset), bytes, r.in}
}

// findRegion looks a run of bytes up, and refuses one on which a kernel would fault.
func findRegion(drv driver.Driver, addr driver.Ptr, bytes int) (region, error) {
	if bytes == 0 {
		return region{}, nil
	}
	in, err := drv.Find(addr)
	switch {
	case err != nil:
		return region{}, err
	case in.ID == 0 || doomed(in.Base):
		return region{}, fmt.Errorf("address %#x is not GPU memory, or has been freed", addr)
	case in.Exportable && bytes > in.Size-int(addr-in.Base): // other kinds of memory may span several ranges
		return region{}, fmt.Errorf("%d bytes at %#x run past the end of their allocation", bytes, addr)
	}
	return region{addr, bytes, in}, nil
}
