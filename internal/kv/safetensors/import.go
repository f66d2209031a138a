package safetensors

import (
	"bufio"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/kv/checkpoint"
	"github.com/tutti/tutti/internal/kv/shard"
	"github.com/tutti/tutti/internal/kv/table"
)

// Import makes a file the newest checkpoint in a folder, and removes none. The matrices named in tables
// become tables, as do those that Export has made of one.
func Import(from, to string, tables []string) error {
	info, err := os.Stat(from) // first, since opening a pipe would wait for its writer
	if err != nil {
		return err
	} else if !info.Mode().IsRegular() {
		return fmt.Errorf("cannot import %s: it is not a plain file", from)
	}
	source, err := os.Open(from)
	if err != nil {
		return err
	}
	defer source.Close()
	s := shard.New(0, 1)
	defer s.Free()
	f, err := parse(source, info.Size())
	if err == nil {
		err = f.fill(s, tables)
	}
	if err != nil {
		return fmt.Errorf("cannot import %s: %w", from, err)
	}
	release, err := checkpoint.Folder(to).Claim()
	if err != nil {
		return err
	}
	defer release()
	_, err = checkpoint.Folder(to).Write(s, 0)
	return err
}

func (f *file) fill(s *shard.Shard, tables []string) error {
	for name := range f.metadata {
		if key, ok := strings.CutPrefix(name, tablePrefix); ok {
			tables = append(tables, key)
		}
	}
	slices.Sort(tables)
	for _, name := range slices.Compact(tables) {
		if err := f.addTable(s, name); err != nil {
			return fmt.Errorf("the table %.80q: %w", name, err)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(f.tensors)) {
		if err := f.addDense(s, name); err != nil {
			return fmt.Errorf("%.80q: %w", name, err)
		}
	}
	return nil
}

func add(s *shard.Shard, m shard.Meta) (*shard.Key, error) {
	if err := m.Check(); err != nil {
		return nil, err
	}
	return s.Add(m)
}

func (f *file) addDense(s *shard.Shard, name string) error {
	t := f.tensors[name]
	k, err := add(s, shard.Meta{Spec: shard.Spec{Key: name, Type: shard.Type(t.elem()), Len: elements(t.Shape)}, Shape: t.Shape})
	if err != nil {
		return err
	}
	data := f.open(t)
	for _, b := range k.Blocks {
		if _, err := io.ReadFull(data, b.Value); err != nil {
			return err
		}
	}
	return nil
}

// addTable adds a table, and takes its tensors out of f.
func (f *file) addTable(s *shard.Shard, name string) error {
	rows, found := f.tensors[name]
	ids, listed := f.tensors[name+idsSuffix]
	delete(f.tensors, name)
	delete(f.tensors, name+idsSuffix)
	var config table.Config
	switch settings, described := f.metadata[tablePrefix+name]; {
	case !found:
		return errors.New("the file has no tensor of that name")
	case len(rows.Shape) != 2 || rows.Shape[1] == 0 || widen[rows.elem()] == nil:
		return fmt.Errorf("it needs a matrix of F32, F16 or BF16, not %s %v", rows.Dtype, rows.Shape)
	case listed && (ids.elem() != elem.Int64 && ids.elem() != elem.Uint64 || elements(ids.Shape) != rows.Shape[0]):
		return fmt.Errorf("its %d rows need as many ids of I64 or U64, not %s %v", rows.Shape[0], ids.Dtype, ids.Shape)
	case described && json.Unmarshal([]byte(settings), &config) != nil:
		return errors.New("its settings in the metadata are not JSON")
	}
	config.Width = rows.Shape[1]
	k, err := add(s, shard.Meta{Spec: shard.Spec{Key: name, Type: shard.Type(elem.Float32), Table: config}})
	if err != nil {
		return err
	}
	rowData, idData := bufio.NewReader(f.open(rows)), bufio.NewReader(f.open(ids))
	raw, row := make([]byte, config.Width*rows.elem().Size()), make([]float32, config.Width)
	for i := 0; i < rows.Shape[0] && err == nil; i++ {
		id := uint64(i)
		if _, err = io.ReadFull(rowData, raw); err == nil && listed {
			err = binary.Read(idData, binary.LittleEndian, &id)
		}
		if widen[rows.elem()](row, raw); err == nil {
			err = k.Rows.Put(table.Entry{ID: id, Data: buffer.As[uint32](buffer.Raw(row))}, false)
		}
	}
	return err
}

// widen has the ways to read a row.
var widen = map[elem.Type]func(row []float32, raw []byte){
	elem.Float32:  func(row []float32, raw []byte) { copy(buffer.Raw(row), raw) },
	elem.Float16:  halves(elem.Float16Value),
	elem.BFloat16: halves(elem.BFloat16Value),
}

func halves(value func(uint16) float32) func([]float32, []byte) {
	return func(row []float32, raw []byte) {
		for i := range row {
			row[i] = value(binary.LittleEndian.Uint16(raw[2*i:]))
		}
	}
}
