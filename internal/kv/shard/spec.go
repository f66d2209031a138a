// Package shard holds one server's part of a store: which part that is, its values and their state.
package shard

import (
	"errors"
	"fmt"
	"hash/fnv"
	"math/bits"
	"unicode/utf8"

	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/kv/codec"
	"github.com/tutti/tutti/internal/kv/optimizer"
	"github.com/tutti/tutti/internal/kv/table"
)

// Limits on a store.
const (
	MaxKey     = 1 << 10 // bytes
	MaxLen     = 1 << 36 // elements of a dense value
	MaxServers = 1 << 10
)

// BlockBytes bounds the pieces in which a dense value travels and is updated. A pull follows its push one
// block behind, and a block stays in the second-level cache from its arrival to its answer.
const BlockBytes = 256 << 10

// Type is an element type that is written as its name.
type Type elem.Type

// MarshalText returns the name.
func (t Type) MarshalText() ([]byte, error) { return []byte(elem.Type(t).String()), nil }

// UnmarshalText reads a name.
func (t *Type) UnmarshalText(name []byte) error {
	for *t = Type(elem.LastType); elem.Type(*t).Valid(); *t-- {
		if elem.Type(*t).String() == string(name) {
			return nil
		}
	}
	return fmt.Errorf("there is no element type %.40q", name)
}

// A Spec says what a key holds: a dense value of Len elements, or a table.
type Spec struct {
	Key       string              `json:"key"`
	Type      Type                `json:"type"`
	Len       int                 `json:"len,omitzero"`
	Table     table.Config        `json:"table,omitzero"`
	Optimizer optimizer.Optimizer `json:"optimizer,omitzero"`
}

// Sparse reports whether the key holds a table.
func (s Spec) Sparse() bool { return s.Table.Width != 0 }

// Elem returns the type of the elements.
func (s Spec) Elem() elem.Type { return elem.Type(s.Type) }

// Form describes what the key holds. Two specs with one form can hold each other's values.
func (s Spec) Form() string {
	if s.Sparse() {
		return fmt.Sprintf("a table with rows of %d", s.Table.Width)
	}
	return fmt.Sprintf("%v x %d", s.Elem(), s.Len)
}

// Contrast describes s and other by the first thing in which they differ.
func (s Spec) Contrast(other Spec) (own, others string) {
	switch {
	case s.Key != other.Key:
		return fmt.Sprintf("the key %q", s.Key), fmt.Sprintf("the key %q", other.Key)
	case s.Form() != other.Form():
		return s.Form(), other.Form()
	case s.Table != other.Table:
		return fmt.Sprintf("the table %+v", s.Table), fmt.Sprintf("the table %+v", other.Table)
	}
	return fmt.Sprintf("the optimizer %+v", s.Optimizer), fmt.Sprintf("the optimizer %+v", other.Optimizer)
}

// CheckName returns what is wrong with a key or another name, or nil.
func CheckName(name string) error {
	if name == "" || len(name) > MaxKey || !utf8.ValidString(name) {
		return fmt.Errorf("a name is 1 to %d bytes of UTF-8", MaxKey)
	}
	return nil
}

// Check returns what is wrong with s, or nil.
func (s Spec) Check() error {
	if err := errors.Join(CheckName(s.Key), s.Optimizer.Check()); err != nil {
		return err
	}
	switch t := s.Elem(); {
	case s.Sparse() && (t != elem.Float32 || s.Len != 0):
		return errors.New("a table has rows of float32, and no length")
	case s.Sparse():
		return s.Table.Check()
	case !t.Valid():
		return errors.New("the buffer has no element type")
	case s.Len < 0 || s.Len > MaxLen:
		return fmt.Errorf("%d elements are over the limit of %d", s.Len, MaxLen)
	case s.Optimizer.Name == optimizer.RowAdagrad:
		return errors.New("row-wise Adagrad is for tables, and this key is dense")
	case s.Optimizer.Name != "" && t != elem.Float32 && t != elem.Float64:
		return fmt.Errorf("an optimizer needs float32 or float64, not %v; to send 16 bits, use compression", t)
	}
	return nil
}

// Codec returns the encoding of the key's gradients in a store that compresses with c.
func (s Spec) Codec(c codec.Codec) codec.Codec {
	if s.Sparse() || s.Elem() != elem.Float32 {
		return codec.Codec{}
	}
	return c
}

// A Span is the elements of one block of a dense value, and where it lives.
type Span struct {
	From, To int
	Server   int
	Block    int // its number among that server's blocks of the value
}

// Len returns the number of elements.
func (s Span) Len() int { return s.To - s.From }

// Spans cuts a dense value into blocks. One that is longer than a block is dealt out evenly, in turns.
func (s Spec) Spans(servers int) []Span {
	blocks := max((s.Len*s.Elem().Size()+BlockBytes-1)/BlockBytes, 1)
	if blocks > 1 {
		blocks = (blocks + servers - 1) / servers * servers
	}
	hash := fnv.New64a()
	hash.Write([]byte(s.Key))
	first, groups := ServerOf(hash.Sum64(), servers), (s.Len+codec.Group-1)/codec.Group
	edge := func(i int) int { return min(i*groups/blocks*codec.Group, s.Len) }
	spans := make([]Span, blocks)
	for i := range spans {
		spans[i] = Span{From: edge(i), To: edge(i + 1), Server: (first + i) % servers, Block: i / servers}
	}
	return spans
}

// ServerOf returns the server that holds the row of id. Checkpoints depend on it.
func ServerOf(id uint64, servers int) int {
	// A table hashes id itself, and must not find that all of its hashes are alike.
	server, _ := bits.Mul64(table.Mix(^id), uint64(servers))
	return int(server)
}

// RowLen returns the floats in which a row travels: in geo mode, with its optimizer's state.
func (s Spec) RowLen(geo bool) int {
	if geo {
		return s.Table.Width + s.Optimizer.StateLen(s.Table.Width)
	}
	return s.Table.Width
}
