package tutti

import (
	"fmt"

	"github.com/tutti/tutti/internal/elem"
)

// Float16 is an IEEE 754 half-precision number. It has no arithmetic of its own.
type Float16 struct{ half uint16 }

// NewFloat16 rounds f to the nearest Float16, ties to even.
func NewFloat16(f float32) Float16 { return Float16{elem.Float16Bits(f)} }

// Float32 returns h exactly.
func (h Float16) Float32() float32 { return elem.Float16Value(h.half) }

func (h Float16) String() string { return fmt.Sprint(h.Float32()) }

// BFloat16 is a float32 cut to its upper half. It has no arithmetic of its own.
type BFloat16 struct{ upper uint16 }

// NewBFloat16 rounds f to the nearest BFloat16, ties to even.
func NewBFloat16(f float32) BFloat16 { return BFloat16{elem.BFloat16Bits(f)} }

// Float32 returns h exactly.
func (h BFloat16) Float32() float32 { return elem.BFloat16Value(h.upper) }

func (h BFloat16) String() string { return fmt.Sprint(h.Float32()) }
