// Package buffer describes typed runs of host or device memory without owning them.
package buffer

import (
	"unique"
	"unsafe"

	"github.com/tutti/tutti/internal/elem"
)

// A View is a run of elements. The zero View is empty and has no type.
type View struct {
	// Four words are the most that the compiler keeps in registers.
	host   unsafe.Pointer // a pointer, so that the memory stays alive and off the stack
	count  int
	tag    uint64                // from the top: a type and its size in 4 bits each, and any address on a device
	device unique.Handle[Device] // zero for host memory
}

const (
	sizeShift = 56
	typeShift = 60

	_ = uint(15 - elem.LastType) // fails to compile if the types outgrow their bits
)

func tagOf(t elem.Type) uint64 { return uint64(t)<<typeShift | uint64(t.Size())<<sizeShift }

// A Device is the stream on which work on a device's memory is ordered. The engine hands calls on
// such memory to it, so it also implements comm.Device. It must be comparable.
type Device interface {
	// String names the device and the stream, for messages.
	String() string
}

// Host returns a view of count elements of host memory at p.
func Host(p unsafe.Pointer, count int, t elem.Type) View {
	return View{host: p, count: count, tag: tagOf(t)}
}

// Of returns a view of s, whose elements must have the size of t.
func Of[T any](s []T, t elem.Type) View {
	return Host(unsafe.Pointer(unsafe.SliceData(s)), len(s), t)
}

// FromBytes returns a view of the whole elements in b.
func FromBytes(b []byte, t elem.Type) View {
	return Host(unsafe.Pointer(unsafe.SliceData(b)), len(b)/t.Size(), t)
}

// OnDevice returns a view of count elements at a device address.
func OnDevice(d Device, addr uintptr, count int, t elem.Type) View {
	return View{count: count, tag: tagOf(t) | uint64(addr)&(1<<sizeShift-1), device: unique.Make(d)}
}

// Len returns the number of elements.
func (v View) Len() int { return v.count }

// Type returns the type of the elements.
func (v View) Type() elem.Type { return elem.Type(v.tag >> typeShift) }

// Size returns the number of bytes.
func (v View) Size() int { return v.count * int(v.tag>>sizeShift&15) }

// Device returns the device that holds the memory, or nil for host memory.
func (v View) Device() Device {
	if v.OnHost() {
		return nil
	}
	return v.device.Value()
}

// OnHost reports whether the memory is the host's.
func (v View) OnHost() bool { return v.device == unique.Handle[Device]{} }

// Addr returns the address of the first element, on the host or on the device.
func (v View) Addr() uintptr { return uintptr(v.host) + uintptr(v.tag<<(64-sizeShift)>>(64-sizeShift)) }

// Bytes returns the memory of a host view.
func (v View) Bytes() []byte { return unsafe.Slice((*byte)(v.host), v.Size()) }

// Prefix returns the first n bytes of a host view, which the caller knows it to have.
func (v View) Prefix(n int) []byte { return unsafe.Slice((*byte)(v.host), n) }

// Slice returns elements from up to, but not including, to. It panics if they are out of range.
func (v View) Slice(from, to int) View {
	if from < 0 || to < from || to > v.count {
		panic("buffer: slice out of range")
	}
	switch off := from * v.Type().Size(); {
	case !v.OnHost():
		v.tag += uint64(off)
	case from < v.count: // a pointer past the end would keep another object alive
		v.host = unsafe.Add(v.host, off)
	}
	v.count = to - from
	return v
}

// Overlaps reports whether v and w share a byte.
func (v View) Overlaps(w View) bool {
	apart := int(w.Addr() - v.Addr())
	return apart < v.Size() && -apart < w.Size() && v.count > 0 && w.count > 0 && v.OnHost() == w.OnHost()
}

// As returns the bytes of b as a slice of T. They must be aligned for T.
func As[T any](b []byte) []T {
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(b))), len(b)/int(unsafe.Sizeof(*(*T)(nil))))
}

// Address returns the address of the first byte of b.
func Address(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }
