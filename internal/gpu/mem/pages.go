package mem

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"unsafe"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/shared"
)

// Pages are zeroed host memory that the GPU, and other processes of this host, can map.
type Pages struct {
	Mem     []byte
	Name    PagesName
	segment bool          // they came from shared.Alloc
	driver  driver.Driver // once pinned
	pinned  int
	Addr    driver.Ptr
}

// A PagesName lets another process open pages while their maker holds them. The zero name opens nothing.
type PagesName struct {
	pid, fd       int
	device, inode uint64
}

// PinnedPages makes pages, and pins them all.
func PinnedPages(drv driver.Driver, bytes int) (*Pages, error) {
	p, err := CreatePages(bytes, true)
	if err != nil {
		return nil, err
	}
	if err := p.Pin(drv, bytes); err != nil {
		return nil, errors.Join(err, p.Close())
	}
	return p, nil
}

// NetworkPages is PinnedPages for what links carry. They treat it as Alloc memory: a card registers it once.
func NetworkPages(drv driver.Driver, bytes int) (*Pages, error) {
	mem, err := shared.Alloc(bytes)
	if err != nil {
		return nil, err
	}
	p := &Pages{Mem: mem, segment: true}
	if err := p.Pin(drv, bytes); err != nil {
		return nil, errors.Join(err, p.Close())
	}
	return p, nil
}

// Pin lets the GPU use the first bytes of p.
func (p *Pages) Pin(drv driver.Driver, bytes int) (err error) {
	page := os.Getpagesize()
	bytes = (bytes + page - 1) / page * page
	if p.Addr, err = drv.Pin(p.Mem[:bytes]); err != nil {
		return fmt.Errorf("pinning %d bytes of host memory: %w", bytes, err)
	}
	p.driver, p.pinned = drv, bytes
	return nil
}

// Close frees the pages, once no stream waits.
func (p *Pages) Close() error {
	if p.Hide(); p.driver == nil {
		return p.free()
	}
	forgetWaits(p)
	return dispose(disposal{do: func() error { return errors.Join(p.driver.Unpin(p.Mem[:p.pinned]), p.free()) }})
}

func (p *Pages) free() error {
	if p.segment {
		return shared.Free(p.Mem)
	}
	return p.unmap()
}

// Released is what a failure raises flags to: no wait asks for more.
const Released = 1 << 62

// A Cell is a counter in pages, alone on its cache line. Only a release makes it skip or fall.
type Cell struct {
	atomic.Uint64
	Promised atomic.Uint64 // the value that a queued write will give it
	_        [48]byte
}

// Expected reports whether the cell has reached a value, or a write of that is queued.
func (c *Cell) Expected(value uint64) bool { return c.Load() >= value || c.Promised.Load() >= value }

// A Level is a value that a cell is to reach.
type Level struct {
	Cell  *Cell
	Value uint64
}

// Reached reports whether the cell is there.
func (l Level) Reached() bool { return l.Cell.Load() >= l.Value }

// A Flag is a cell in pinned pages, with its address on the GPU.
type Flag struct {
	*Cell
	Addr driver.Ptr
}

// Flag returns that of a cell in p.
func (p *Pages) Flag(c *Cell) Flag { return Flag{c, AddressIn(p, c)} }

// AddressIn returns the GPU's address of something in pinned pages.
func AddressIn[T any](p *Pages, at *T) driver.Ptr {
	return p.Addr + (hostAddress(at) - buffer.Address(p.Mem))
}

func hostAddress[T any](at *T) uintptr { return uintptr(unsafe.Pointer(at)) }

// Overlay returns the start of p as a T, which must hold no Go pointer.
func Overlay[T any](p *Pages) *T { return &buffer.As[T](p.Mem)[0] }

// SizeOf returns the bytes of a T.
func SizeOf[T any]() int { return int(unsafe.Sizeof(*(*T)(nil))) }

// Raw returns the bytes of values that hold no Go pointer, for ranks of the same build to exchange.
func Raw[T any](values []T) buffer.View {
	return buffer.Host(unsafe.Pointer(unsafe.SliceData(values)), len(values)*SizeOf[T](), elem.Uint8)
}
