package shard

import (
	"fmt"
	"maps"
	"slices"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/kv/codec"
	"github.com/tutti/tutti/internal/kv/optimizer"
	"github.com/tutti/tutti/internal/kv/table"
	"github.com/tutti/tutti/internal/reduce"
)

// A Shard knows all keys of a store, and holds one server's part of each. It has no lock; its blocks and
// tables may be used side by side.
type Shard struct {
	Index, Servers int
	Keys           map[string]*Key
	Metadata       map[string]string // of the files that it was imported from
}

// Meta is what a checkpoint says of a key, besides its contents.
type Meta struct {
	Spec
	Shape  []int    `json:"shape,omitzero"`   // of the tensor that it was imported from
	Dtype  string   `json:"dtype,omitzero"`   // of that tensor, if tutti lacks it
	Base   uint64   `json:"base"`             // its step when the store was opened
	Pushes []uint64 `json:"pushes,omitempty"` // of each worker since then
	Vetoed uint64   `json:"vetoed,omitzero"`  // how many of those were refused
	Rate   *float64 `json:"rate,omitempty"`   // of learning, if it is not the optimizer's own
}

// Step returns how far the key's training has come.
func (m Meta) Step() uint64 { return m.Base + slices.Max(append([]uint64{0}, m.Pushes...)) - m.Vetoed }

// A Key is a shard's part of a dense value or of a table.
type Key struct {
	Meta
	Blocks    []*Block
	Rows      *table.Table
	Forgotten string // the optimizer whose state Adopt has dropped
}

// A Block is a run of a dense value.
type Block struct {
	Span
	Steps        uint64 // that the optimizer has taken
	Value, State []byte
	Residuals    [][]byte // of compression, by worker, as last handed in; each is replaced and never changed
	pin          *pin
}

// New returns the empty shard of one server.
func New(index, servers int) *Shard {
	return &Shard{Index: index, Servers: servers, Keys: map[string]*Key{}}
}

// Add adds a key, whose spec has been checked, with zeros or no rows.
func (s *Shard) Add(m Meta) (*Key, error) {
	k := &Key{Meta: m}
	if m.Sparse() {
		k.Rows = table.New(m.Table, m.Optimizer)
	} else if err := k.allocate(s.Index, s.Servers); err != nil {
		return nil, err
	}
	s.Keys[m.Key] = k
	return k, nil
}

func (k *Key) allocate(index, servers int) error {
	size, total := k.Elem().Size(), 0
	spans := slices.DeleteFunc(k.Spans(servers), func(s Span) bool { return s.Server != index })
	for _, span := range spans {
		total += span.Len() * size
	}
	if err := table.CheckRoom(total * (1 + k.Optimizer.Slots())); err != nil {
		return err
	}
	for _, span := range spans {
		bytes := span.Len() * size
		k.Blocks = append(k.Blocks, &Block{Span: span, Value: make([]byte, bytes), State: make([]byte, bytes*k.Optimizer.Slots())})
	}
	return nil
}

// Sorted returns the keys in the order of their names.
func (s *Shard) Sorted() []*Key {
	var keys []*Key
	for _, name := range slices.Sorted(maps.Keys(s.Keys)) {
		keys = append(keys, s.Keys[name])
	}
	return keys
}

// Free returns the memory of the tables.
func (s *Shard) Free() {
	for _, k := range s.Keys {
		if k.Rows != nil {
			k.Rows.Free()
		}
	}
}

// Fits returns an error unless a key that a checkpoint has filled has the form of spec.
func (k *Key) Fits(spec Spec) error {
	if k.Form() != spec.Form() {
		return fmt.Errorf("the checkpoint has %s, not %s; to start afresh, use another key or folder", k.Form(), spec.Form())
	}
	return nil
}

// Adopt gives a key the settings of spec, which fits it. An optimizer that cannot go on from the old one's
// state starts afresh.
func (k *Key) Adopt(spec Spec) error {
	if k.Rows != nil {
		rows, err := k.Rows.Change(spec.Table, spec.Optimizer)
		if err != nil {
			return err
		}
		k.Rows = rows
	} else if !spec.Optimizer.Continues(k.Optimizer) {
		for _, b := range k.Blocks {
			b.Steps, b.State = 0, make([]byte, len(b.Value)*spec.Optimizer.Slots())
		}
	}
	if !spec.Optimizer.Continues(k.Optimizer) && k.Optimizer.StateLen(1) > 0 {
		k.Forgotten = k.Optimizer.Name
	}
	if spec.Optimizer.Name != k.Optimizer.Name || spec.Optimizer.Rate != k.Optimizer.Rate {
		k.Rate = nil // the program asks for another
	}
	k.Spec = spec
	return nil
}

// Sum writes the sum of gradients, which c has encoded, to dst. It adds in their order.
func Sum(dst []byte, t elem.Type, c codec.Codec, gradients ...[]byte) {
	if c.Kind != codec.None {
		clear(dst)
		for _, g := range gradients {
			c.Add(buffer.As[float32](dst), g)
		}
	} else if len(dst) > 0 {
		sources := make([]reduce.Source, len(gradients))
		for i, g := range gradients {
			sources[i].Data = g
		}
		reduce.Fold(reduce.Spec{Type: t, Op: elem.Sum}, [][]byte{dst}, sources, len(dst)/t.Size())
	}
}

// Apply moves one of k's blocks by a gradient, which it may overwrite.
func (k *Key) Apply(b *Block, rate float64, delay optimizer.Delay, gradient []byte) {
	b.Touch()
	switch b.Steps++; {
	case k.Optimizer.Name == "":
		copy(b.Value, gradient)
	case k.Elem() == elem.Float32:
		step[float32](k.Optimizer, b, rate, delay, gradient)
	default:
		step[float64](k.Optimizer, b, rate, delay, gradient)
	}
}

func step[T optimizer.Float](o optimizer.Optimizer, b *Block, rate float64, delay optimizer.Delay, gradient []byte) {
	run := optimizer.Run[T]{Value: buffer.As[T](b.Value), State: buffer.As[T](b.State), Gradient: buffer.As[T](gradient)}
	optimizer.NewStep[T](o, b.Steps, rate).Late(delay).Apply(run)
}

// Subtract takes a move, which a worker has made on its own copy, off one of k's blocks.
func (k *Key) Subtract(b *Block, move []byte) {
	b.Touch()
	plain := Key{Meta: Meta{Spec: Spec{Type: k.Type, Optimizer: optimizer.New(optimizer.SGD, 1)}}}
	plain.Apply(&Block{Value: b.Value}, 1, optimizer.Delay{}, move)
}
