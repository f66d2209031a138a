package gpu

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

// pages are zeroed host memory that the GPU, and other processes of this host, can map.
type pages struct {
	mem     []byte
	name    pagesName
	segment bool          // they came from shared.Alloc
	driver  driver.Driver // once pinned
	pinned  int
	addr    driver.Ptr
}

// A pagesName lets another process open pages while their maker holds them. The zero name opens nothing.
type pagesName struct {
	pid, fd       int
	device, inode uint64
}

// pinnedPages makes pages, and pins them all.
func pinnedPages(drv driver.Driver, bytes int) (*pages, error) {
	p, err := createPages(bytes, true)
	if err != nil {
		return nil, err
	}
	if err := p.pin(drv, bytes); err != nil {
		return nil, errors.Join(err, p.Close())
	}
	return p, nil
}

// networkPages is pinnedPages for what links carry. They treat it as Alloc memory: a card registers it once.
func networkPages(drv driver.Driver, bytes int) (*pages, error) {
	mem, err := shared.Alloc(bytes)
	if err != nil {
		return nil, err
	}
	p := &pages{mem: mem, segment: true}
	if err := p.pin(drv, bytes); err != nil {
		return nil, errors.Join(err, p.Close())
	}
	return p, nil
}

// pin lets the GPU use the first bytes of p.
func (p *pages) pin(drv driver.Driver, bytes int) (err error) {
	page := os.Getpagesize()
	bytes = (bytes + page - 1) / page * page
	if p.addr, err = drv.Pin(p.mem[:bytes]); err != nil {
		return fmt.Errorf("pinning %d bytes of host memory: %w", bytes, err)
	}
	p.driver, p.pinned = drv, bytes
	return nil
}

func (p *pages) Close() error {
	if p.hide(); p.driver == nil {
		return p.free()
	}
	forgetWaits(p)
	return dispose(disposal{do: func() error { return errors.Join(p.driver.Unpin(p.mem[:p.pinned]), p.free()) }})
}

func (p *pages) free() error {
	if p.segment {
		return shared.Free(p.mem)
	}
	return p.unmap()
}

// released is what a failure raises flags to: no wait asks for more.
const released = 1 << 62

// A cell is a counter in pages, alone on its cache line. Only a release makes it skip or fall.
type cell struct {
	atomic.Uint64
	promised atomic.Uint64 // see lane.wait
	_        [48]byte
}

// A level is a value that a cell is to reach.
type level struct {
	cell  *cell
	value uint64
}

func (l level) reached() bool { return l.cell.Load() >= l.value }

// A flag is a cell in pinned pages, with its address on the GPU.
type flag struct {
	*cell
	addr driver.Ptr
}

func (p *pages) flag(c *cell) flag { return flag{c, addressIn(p, c)} }

// addressIn returns the GPU's address of something in pinned pages.
func addressIn[T any](p *pages, at *T) driver.Ptr {
	return p.addr + (hostAddress(at) - buffer.Address(p.mem))
}

func hostAddress[T any](at *T) uintptr { return uintptr(unsafe.Pointer(at)) }

// overlay returns the start of p as a T, which must hold no Go pointer.
func overlay[T any](p *pages) *T { return &buffer.As[T](p.mem)[0] }

func sizeOf[T any]() int { return int(unsafe.Sizeof(*(*T)(nil))) }

// raw returns the bytes of values that hold no Go pointer, for ranks of the same build to exchange.
func raw[T any](values []T) buffer.View {
	return buffer.Host(unsafe.Pointer(unsafe.SliceData(values)), len(values)*sizeOf[T](), elem.Uint8)
}
