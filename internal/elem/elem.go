// Package elem names the element types and the reductions that tutti knows.
//
// The numeric values of [Type] and [Op] travel in message headers, so new ones go at the end.
package elem

import "fmt"

// Type is the type of a buffer's elements. The zero Type belongs to the zero buffer.
type Type uint8

// The element types. Those after Float64 are reachable only through the bindings.
const (
	Int8 Type = iota + 1
	Uint8
	Int32
	Uint32
	Int64
	Uint64
	Float16
	BFloat16
	Float32
	Float64
	Bool
	Int16
	Float8E4M3
	Float8E5M2

	// LastType is the highest Type.
	LastType = Float8E5M2
)

var types = [LastType + 1]struct {
	name  string
	size  uint8
	float bool
}{
	0:          {"untyped", 0, false},
	Int8:       {"int8", 1, false},
	Uint8:      {"uint8", 1, false},
	Int32:      {"int32", 4, false},
	Uint32:     {"uint32", 4, false},
	Int64:      {"int64", 8, false},
	Uint64:     {"uint64", 8, false},
	Float16:    {"float16", 2, true},
	BFloat16:   {"bfloat16", 2, true},
	Float32:    {"float32", 4, true},
	Float64:    {"float64", 8, true},
	Bool:       {"bool", 1, false},
	Int16:      {"int16", 2, false},
	Float8E4M3: {"float8_e4m3", 1, true},
	Float8E5M2: {"float8_e5m2", 1, true},
}

// Valid reports whether t is one of the element types.
func (t Type) Valid() bool { return t >= Int8 && t <= LastType }

// Size returns the bytes of one element.
func (t Type) Size() int { return int(types[t].size) }

// Float reports whether t is a floating-point type.
func (t Type) Float() bool { return types[t].float }

// Partial returns the type in which unfinished results of op on t are kept: Float32 where
// arithmetic on a narrow float would otherwise be rounded more than once, and t elsewhere.
func (t Type) Partial(op Op) Type {
	if t.Float() && t.Size() < 4 && op != Min && op != Max {
		return Float32
	}
	return t
}

func (t Type) String() string {
	if t > LastType {
		return fmt.Sprintf("type(%d)", uint8(t))
	}
	return types[t].name
}

// Op is a reduction. The zero Op belongs to calls that reduce nothing.
type Op uint8

// The reductions. Those after Avg are reachable only through the bindings.
const (
	Sum Op = iota + 1
	Prod
	Min
	Max
	Avg
	And
	Or
	Xor

	// LastOp is the highest Op.
	LastOp = Xor
)

var opNames = [LastOp + 1]string{Sum: "Sum", Prod: "Prod", Min: "Min", Max: "Max", Avg: "Avg", And: "And", Or: "Or", Xor: "Xor"}

func (op Op) String() string {
	if op < Sum || op > LastOp {
		return fmt.Sprintf("Op(%d)", uint8(op))
	}
	return opNames[op]
}

// Takes reports whether op is defined on t. Bitwise reductions take no floats, and Avg takes no
// Bool. On Bool, Sum and Max are "or", and Prod and Min are "and".
func (op Op) Takes(t Type) bool {
	switch {
	case !t.Valid() || op < Sum || op > LastOp:
		return false
	case op >= And:
		return !t.Float()
	default:
		return op != Avg || t != Bool
	}
}
