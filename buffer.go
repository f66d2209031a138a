package tutti

import (
	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
)

// Element lists the types that a [Buffer] can hold.
type Element interface {
	int8 | uint8 | int32 | uint32 | int64 | uint64 | int | Float16 | BFloat16 | float32 | float64
}

// Type is an [Element] type as a value, from [TypeOf].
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

// Slice returns a view of some of the elements. Like s[from:to], it panics if they are out of range.
func (b Buffer) Slice(from, to int) Buffer { return Buffer{b.view.Slice(from, to)} }
