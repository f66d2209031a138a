// Package safetensors turns checkpoints into safetensors files, and back.
//
// A dense key is one tensor. A table is a matrix under its key, with the ids of its rows under the key plus
// ".ids", and its settings in the metadata. Optimizers' state is left out.
package safetensors

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/bits"

	"github.com/tutti/tutti/internal/elem"
)

const (
	metadataName = "__metadata__"
	idsSuffix    = ".ids"
	tablePrefix  = "tutti.table." // of a name in the metadata

	maxHeader = 100_000_000 // the format's own limit
)

var dtypes = [elem.LastType + 1]string{
	elem.Int8: "I8", elem.Uint8: "U8", elem.Int16: "I16", elem.Int32: "I32", elem.Uint32: "U32", elem.Int64: "I64", elem.Uint64: "U64",
	elem.Float16: "F16", elem.BFloat16: "BF16", elem.Float32: "F32", elem.Float64: "F64", elem.Bool: "BOOL",
	elem.Float8E4M3: "F8_E4M3", elem.Float8E5M2: "F8_E5M2",
}

// A tensor is an entry of the header.
type tensor struct {
	Dtype   string   `json:"dtype"`
	Shape   []int    `json:"shape"`
	Offsets [2]int64 `json:"data_offsets"`
}

// elem returns the type of the elements, or 0.
func (t tensor) elem() elem.Type {
	for e, name := range dtypes {
		if name == t.Dtype {
			return elem.Type(e)
		}
	}
	return 0
}

// elements returns the product of a shape, or -1 if that is no length.
func elements(shape []int) int {
	n := uint64(1)
	for _, d := range shape {
		over, product := bits.Mul64(n, uint64(d))
		if n = product; d < 0 || over != 0 || n > 1<<56 {
			return -1
		}
	}
	return int(n)
}

// A file is one that is being read.
type file struct {
	tensors  map[string]tensor
	metadata map[string]string
	data     *io.SectionReader
}

var errNotIt = errors.New("it is not a safetensors file; torch.save writes another format, and safetensors.torch.save_file this one")

func parse(r io.ReaderAt, size int64) (*file, error) {
	var length [8]byte
	_, err := r.ReadAt(length[:], 0)
	n := int64(binary.LittleEndian.Uint64(length[:]))
	if err != nil || n < 2 || n > maxHeader {
		return nil, errNotIt
	} else if n > size-8 {
		return nil, errors.New("it is cut short")
	}
	text := make([]byte, n)
	if _, err := r.ReadAt(text, 8); err != nil {
		return nil, err
	}
	var entries map[string]json.RawMessage
	if json.Unmarshal(text, &entries) != nil {
		return nil, errNotIt
	}
	f := &file{tensors: map[string]tensor{}, data: io.NewSectionReader(r, 8+n, size-8-n)}
	for name, entry := range entries {
		var t tensor
		if name == metadataName {
			err = json.Unmarshal(entry, &f.metadata)
		} else if err = json.Unmarshal(entry, &t); err == nil {
			f.tensors[name], err = t, t.check(f.data.Size())
		}
		if err != nil {
			return nil, fmt.Errorf("%.80q: %w", name, err)
		}
	}
	return f, nil
}

func (t tensor) check(dataSize int64) error {
	switch from, to := t.Offsets[0], t.Offsets[1]; {
	case t.elem() == 0:
		return fmt.Errorf("tutti has no element type %.20q", t.Dtype)
	case elements(t.Shape) < 0 || from < 0 || to < from || to-from != int64(elements(t.Shape)*t.elem().Size()):
		return fmt.Errorf("its shape %.60s does not fit its offsets %v", fmt.Sprint(t.Shape), t.Offsets)
	case to > dataSize:
		return errors.New("the file is cut short")
	}
	return nil
}

func (f *file) open(t tensor) io.Reader {
	return io.NewSectionReader(f.data, t.Offsets[0], t.Offsets[1]-t.Offsets[0])
}
