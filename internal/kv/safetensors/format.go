// Package safetensors turns checkpoints into safetensors files, and back. Both ways it streams, and holds only the ids
// of tables in memory.
//
// A dense key is one tensor. A table is a matrix under its key, with the ids of its rows under the key plus
// ".ids", and its settings in the metadata. Optimizers' state is left out.
package safetensors

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/bits"
	"slices"
	"unicode/utf8"

	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/kv/disk"
)

const (
	metadataName = "__metadata__"
	idsSuffix    = ".ids"
	tablePrefix  = "tutti.table." // of a name in the metadata

	maxHeader = 100_000_000 // the format's own limit
)

// A dtype says how a key holds a tensor's elements.
type dtype struct {
	bits    int
	holder  elem.Type
	foreign bool // tutti lacks it, so the holder only has the same bytes
}

var dtypes = map[string]dtype{
	"BOOL": {8, elem.Bool, false}, "I8": {8, elem.Int8, false}, "U8": {8, elem.Uint8, false}, "I16": {16, elem.Int16, false},
	"I32": {32, elem.Int32, false}, "U32": {32, elem.Uint32, false}, "I64": {64, elem.Int64, false}, "U64": {64, elem.Uint64, false},
	"F16": {16, elem.Float16, false}, "BF16": {16, elem.BFloat16, false}, "F32": {32, elem.Float32, false}, "F64": {64, elem.Float64, false},
	"F8_E4M3": {8, elem.Float8E4M3, false}, "F8_E5M2": {8, elem.Float8E5M2, false},

	"U16": {16, elem.Int16, true}, "C64": {64, elem.Float32, true},
	"F4": {4, elem.Uint8, true}, "F6_E2M3": {6, elem.Uint8, true}, "F6_E3M2": {6, elem.Uint8, true},
	"F8_E8M0": {8, elem.Uint8, true}, "F8_E4M3FNUZ": {8, elem.Uint8, true}, "F8_E5M2FNUZ": {8, elem.Uint8, true},
}

// A tensor is an entry of the header.
type tensor struct {
	Dtype   string  `json:"dtype"`
	Shape   []int   `json:"shape"`
	Offsets []int64 `json:"data_offsets"`

	name string
	file *file
}

// size returns the bytes that t's shape needs, or -1 if that is no whole number.
func (t *tensor) size() int64 {
	n := uint64(dtypes[t.Dtype].bits)
	if slices.Contains(t.Shape, 0) {
		n = 0
	}
	for _, d := range t.Shape {
		over, product := bits.Mul64(n, uint64(d))
		if n = product; d < 0 || over != 0 {
			return -1
		}
	}
	if n%8 != 0 {
		return -1
	}
	return int64(n / 8)
}

func (t *tensor) open() io.Reader {
	return disk.Patient(io.NewSectionReader(t.file.data, t.Offsets[0], t.size()))
}

// A file is one that is being read.
type file struct {
	path     string
	tensors  []*tensor // in the order of their data
	metadata map[string]string
	data     *io.SectionReader
}

var errNotIt = errors.New("it is not a safetensors file; torch.save writes another format, and safetensors.torch.save_file this one")

func parse(r io.ReaderAt, size int64) (*file, error) {
	var n int64
	start := disk.Patient(r)
	if size < 8 {
		return nil, errNotIt
	} else if err := binary.Read(start, binary.LittleEndian, &n); err != nil {
		return nil, err
	} else if n < 2 || n > maxHeader {
		return nil, errNotIt
	} else if n > size-8 {
		return nil, errors.New("it is cut short")
	}
	text := make([]byte, n)
	if _, err := io.ReadFull(start, text); err != nil {
		return nil, err
	}
	f := &file{data: io.NewSectionReader(r, 8+n, size-8-n)}
	if !utf8.Valid(text) || !json.Valid(text) {
		return nil, errNotIt
	} else if err := members(text, f.add); err != nil {
		return nil, err
	}
	return f, f.checkLayout()
}

// members calls fn with each of a JSON object. Unlike json.Unmarshal it minds the case of names, and those that repeat.
func members(text []byte, fn func(name string, value json.RawMessage) error) error {
	d, seen := json.NewDecoder(bytes.NewReader(text)), map[string]bool{}
	if first, _ := d.Token(); first != json.Delim('{') {
		return fmt.Errorf("%.20q is not a JSON object", text)
	}
	for d.More() {
		var value json.RawMessage
		from := d.InputOffset()
		token, _ := d.Token() // the text is valid
		name := token.(string)
		if seen[name] {
			return fmt.Errorf("%.80q is there twice", name)
		} else if raw := text[from:d.InputOffset()]; bytes.ContainsRune([]byte(name), utf8.RuneError) &&
			!bytes.ContainsRune(raw, utf8.RuneError) && !bytes.Contains(bytes.ToLower(raw), []byte(`\ufffd`)) {
			return fmt.Errorf("%.80q is not Unicode", name)
		}
		seen[name] = true
		_ = d.Decode(&value)
		if err := fn(name, value); err != nil {
			return fmt.Errorf("%.80q: %w", name, err)
		}
	}
	return nil
}

var null = []byte("null")

func (f *file) add(name string, entry json.RawMessage) error {
	if name == metadataName && bytes.Equal(entry, null) {
		return nil
	} else if name == metadataName {
		f.metadata = map[string]string{}
		return members(entry, func(name string, value json.RawMessage) error {
			var text string
			if value[0] != '"' || json.Unmarshal(value, &text) != nil {
				return errors.New("it is not a string")
			}
			f.metadata[name] = text
			return nil
		})
	}
	t := &tensor{name: name, file: f}
	f.tensors = append(f.tensors, t)
	fields := map[string]any{"dtype": &t.Dtype, "shape": &t.Shape, "data_offsets": &t.Offsets}
	err := members(entry, func(name string, value json.RawMessage) error {
		if fields[name] != nil && (bytes.Contains(value, null) || json.Unmarshal(value, fields[name]) != nil) {
			return fmt.Errorf("it cannot be %.40s", value)
		}
		return nil
	})
	switch {
	case err != nil:
		return err
	case t.Dtype == "" || t.Shape == nil || len(t.Offsets) != 2:
		return errors.New("it needs a dtype, a shape and two data_offsets")
	case dtypes[t.Dtype].bits == 0:
		return fmt.Errorf("there is no dtype %.20q", t.Dtype)
	case t.size() < 0 || t.Offsets[0] < 0 || t.Offsets[1] < t.Offsets[0] || t.Offsets[1]-t.Offsets[0] != t.size():
		return fmt.Errorf("its shape %.60s does not fit its offsets %v", fmt.Sprint(t.Shape), t.Offsets)
	}
	return nil
}

// checkLayout makes sure that each byte of the data belongs to one tensor.
func (f *file) checkLayout() error {
	slices.SortFunc(f.tensors, func(a, b *tensor) int { return slices.Compare(a.Offsets, b.Offsets) })
	var end int64
	for _, t := range f.tensors {
		if t.Offsets[0] != end {
			return fmt.Errorf("%.80q begins at %d, and what is before it ends at %d", t.name, t.Offsets[0], end)
		}
		end = t.Offsets[1]
	}
	if end > f.data.Size() {
		return errors.New("it is cut short")
	} else if end < f.data.Size() {
		return fmt.Errorf("its last %d bytes belong to no tensor", f.data.Size()-end)
	}
	return nil
}
