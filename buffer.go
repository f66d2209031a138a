package tutti

import (
	"fmt"
	"math"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/shared"
)

// Element lists the types that a [Buffer] can hold.
type Element interface {
	int8 | uint8 | int32 | uint32 | int64 | uint64 | int | Float16 | BFloat16 | float32 | float64
}

// Type is an [Element] type as a value.
type Type uint8

// TypeOf returns the Type of T. That of int is that of int64.
func TypeOf[T Element]() Type {
	switch any((*T)(nil)).(type) {
	case *float32:
		return Type(elem.Float32)
	case *BFloat16:
		return Type(elem.BFloat16)
	case *Float16:
		return Type(elem.Float16)
	case *float64:
		return Type(elem.Float64)
	case *int8:
		return Type(elem.Int8)
	case *uint8:
		return Type(elem.Uint8)
	case *int32:
		return Type(elem.Int32)
	case *uint32:
		return Type(elem.Uint32)
	case *uint64:
		return Type(elem.Uint64)
	default:
		return Type(elem.Int64)
	}
}

func (t Type) String() string { return elem.Type(t).String() }

// A Buffer is a typed view of memory on the host or on a GPU. It does not own the memory. The zero Buffer
// is empty; pass it where only the root's matters.
type Buffer struct {
	view buffer.View // the only field, since package bridge converts between the two
}

// Of returns a view of s. It copies and allocates nothing.
func Of[T Element](s []T) Buffer { return Buffer{buffer.Of(s, elem.Type(TypeOf[T]()))} }

// OfBytes returns a view of b as elements of type t, at any alignment. If b is not a whole number of
// them, calls refuse the Buffer.
func OfBytes(b []byte, t Type) Buffer {
	if et := elem.Type(t); et.Valid() && len(b)%et.Size() == 0 {
		return Buffer{buffer.FromBytes(b, et)}
	}
	return Buffer{buffer.Of(b, 0)}
}

// Len returns the number of elements.
func (b Buffer) Len() int { return b.view.Len() }

// Type returns the type of the elements.
func (b Buffer) Type() Type { return Type(b.view.Type()) }

// Slice returns elements from up to to. Like s[from:to], it panics if they are out of range.
func (b Buffer) Slice(from, to int) Buffer { return Buffer{b.view.Slice(from, to)} }

// Alloc returns n zeroed elements that the ranks on this host can map, so that calls on them, or on any
// part of them, copy less. It is not collective. The memory works with every communicator, and lives
// until [Comm.Free], also past [Comm.Close].
func Alloc[T Element](c *Comm, n int) ([]T, error) {
	size := elem.Type(TypeOf[T]()).Size()
	switch {
	case c == nil:
		return nil, inCall("Alloc", errNilComm)
	case n < 0 || n > math.MaxInt/2/size:
		return nil, inCall("Alloc", fmt.Errorf("n is %d, which is not a possible length", n))
	case n == 0:
		return []T{}, nil
	}
	mem, err := shared.Alloc(n * size)
	if err != nil {
		return nil, inCall("Alloc", err)
	}
	return buffer.As[T](mem), nil
}

// Free releases the whole of a slice that [Alloc] returned. It refuses one that a call is using. Touching
// the slice afterwards crashes the program.
func (c *Comm) Free(b Buffer) error {
	v := b.view
	if !v.OnHost() {
		return inCall("Free", fmt.Errorf("the buffer is on %v, and did not come from Alloc", v.Device()))
	}
	if err := c.inner().Free(v.Bytes()); err != nil {
		return inCall("Free", err)
	}
	return nil
}
