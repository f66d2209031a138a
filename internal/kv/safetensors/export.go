package safetensors

import (
	"bufio"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/kv/checkpoint"
	"github.com/tutti/tutti/internal/kv/disk"
	"github.com/tutti/tutti/internal/kv/shard"
	"github.com/tutti/tutti/internal/kv/table"
)

// A piece is a tensor that is to be written. The writer keeps its first error.
type piece struct {
	name  string
	typ   elem.Type
	shape []int
	write func(*bufio.Writer)
}

// Export writes the checkpoint at from, or the newest whole one in that folder, to a file. It reports each
// damaged one that it passes over. After an error, the file is as it was.
func Export(from, to string, report func(damage string)) error {
	s, err := read(from, report)
	if err != nil {
		return err
	}
	defer s.Free()
	var pieces []piece
	metadata := map[string]string{"format": "pt"}
	for _, k := range s.Sorted() {
		if !k.Sparse() {
			pieces = append(pieces, dense(k))
			continue
		}
		pieces = append(pieces, sparse(k)...)
		config, _ := json.Marshal(k.Table) // it has been checked
		metadata[tablePrefix+k.Key] = string(config)
	}
	// With the widest elements first, all are aligned.
	slices.SortStableFunc(pieces, func(a, b piece) int { return b.typ.Size() - a.typ.Size() })
	header, err := headerOf(pieces, metadata)
	if err != nil {
		return err
	}
	return disk.Replace(to, func(w *bufio.Writer) {
		_, _ = w.Write(header)
		for _, p := range pieces {
			p.write(w)
		}
	})
}

func read(path string, report func(string)) (*shard.Shard, error) {
	if checkpoint.Is(path) {
		return checkpoint.Read(path)
	}
	s, found, err := checkpoint.Folder(path).Restore(checkpoint.Choice{UpTo: math.MaxInt}, 0, 1)
	if err != nil {
		return nil, err
	} else if found.Number == 0 {
		return nil, fmt.Errorf("there is no checkpoint in %s", path)
	}
	for _, damage := range found.Damaged {
		report(damage)
	}
	return s, nil
}

func dense(k *shard.Key) piece {
	shape := k.Shape
	if shape == nil || elements(shape) != k.Len {
		shape = []int{k.Len}
	}
	return piece{k.Key, k.Elem(), shape, func(w *bufio.Writer) {
		for _, b := range k.Blocks {
			_, _ = w.Write(b.Value)
		}
	}}
}

// sparse returns a table's rows, in the order of their ids, and those as int64, which PyTorch indexes with.
func sparse(k *shard.Key) []piece {
	entries := slices.SortedFunc(k.Rows.Entries(false), func(a, b table.Entry) int { return cmp.Compare(a.ID, b.ID) })
	return []piece{
		{k.Key, elem.Float32, []int{len(entries), k.Table.Width}, func(w *bufio.Writer) {
			for _, e := range entries {
				_, _ = w.Write(buffer.Raw(e.Data[:k.Table.Width]))
			}
		}},
		{k.Key + idsSuffix, elem.Int64, []int{len(entries)}, func(w *bufio.Writer) {
			for _, e := range entries {
				_, _ = w.Write(binary.LittleEndian.AppendUint64(w.AvailableBuffer(), e.ID))
			}
		}},
	}
}

func headerOf(pieces []piece, metadata map[string]string) ([]byte, error) {
	entries, at := map[string]any{metadataName: metadata}, int64(0)
	for _, p := range pieces {
		if entries[p.name] != nil {
			return nil, fmt.Errorf("the key %q cannot be exported, since the file needs that name for its metadata or a table's ids", p.name)
		}
		size := int64(elements(p.shape) * p.typ.Size())
		entries[p.name], at = tensor{dtypes[p.typ], p.shape, [2]int64{at, at + size}}, at+size
	}
	text, err := json.Marshal(entries)
	text = append(text, strings.Repeat(" ", -len(text)&7)...)
	return append(binary.LittleEndian.AppendUint64(nil, uint64(len(text))), text...), err
}
