package safetensors

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"math"
	"os"
	"slices"
	"strings"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/kv/checkpoint"
	"github.com/tutti/tutti/internal/kv/disk"
	"github.com/tutti/tutti/internal/kv/shard"
)

// Export writes the checkpoint at from, or the newest whole one in that folder, to a file. note is told of each
// damaged one that it passes over. After an error, the file is as it was.
func Export(from, to string, note func(string)) error {
	write := func(dir string, m checkpoint.Manifest) error { return exportTo(to, dir, m) }
	if checkpoint.Is(from) {
		m, err := checkpoint.ReadManifest(from)
		if err != nil {
			return err
		}
		return write(from, m)
	}
	found, err := checkpoint.Folder(from).Newest(checkpoint.Choice{UpTo: math.MaxInt}, write)
	if err == nil && found.Number == 0 {
		return fmt.Errorf("there is no checkpoint in %s", from)
	} else if err == nil {
		noteDamage(found, note)
	}
	return err
}

// A target is where a key goes. A table's rows go in the order of their ids.
type target struct {
	values, idList *tensor
	ids            []uint64
}

// exportTo reads the checkpoint twice: for the ids of its tables, and then for all values, each of which has its place by then.
func exportTo(path, dir string, m checkpoint.Manifest) error {
	targets := make([]target, len(m.Keys))
	if slices.ContainsFunc(m.Keys, func(k shard.Meta) bool { return k.Sparse() }) {
		if err := checkpoint.Scan(dir, m, func(r checkpoint.Record, body io.Reader) error {
			return eachRow(r, body, func(id uint64, _ []byte) error {
				targets[r.Key].ids = append(targets[r.Key].ids, id)
				return nil
			})
		}); err != nil {
			return err
		}
	}
	header, err := layOut(m, targets)
	if err != nil {
		return err
	}
	return disk.Replace(path, func(file *os.File) error {
		_, err := file.Write(header)
		data, piece := io.NewOffsetWriter(file, int64(len(header))), make([]byte, 1<<20)
		for _, t := range targets {
			if t.idList != nil && err == nil {
				_, err = data.WriteAt(buffer.Raw(t.ids), t.idList.Offsets[0])
			}
		}
		if err != nil {
			return err
		}
		return checkpoint.Scan(dir, m, func(r checkpoint.Record, body io.Reader) error {
			k, t := m.Keys[r.Key], targets[r.Key]
			if size := k.Elem().Size(); r.Values {
				_, err := io.CopyBuffer(io.NewOffsetWriter(data, t.values.Offsets[0]+int64(r.From*size)), io.LimitReader(body, int64(r.Count*size)), piece)
				return err
			}
			return eachRow(r, body, func(id uint64, row []byte) error {
				place, _ := slices.BinarySearch(t.ids, id)
				_, err := data.WriteAt(row[:4*k.Table.Width], t.values.Offsets[0]+int64(place*4*k.Table.Width))
				return err
			})
		})
	})
}

func eachRow(r checkpoint.Record, body io.Reader, fn func(id uint64, row []byte) error) (err error) {
	if !r.Rows || r.Count == 0 {
		return nil
	}
	entry := make([]byte, r.Size/int64(r.Count))
	for i := 0; i < r.Count && err == nil; i++ {
		if _, err = io.ReadFull(body, entry); err == nil {
			err = fn(binary.LittleEndian.Uint64(entry), entry[checkpoint.EntryHead:])
		}
	}
	return err
}

// layOut gives each target its tensors, and returns the file's header.
func layOut(m checkpoint.Manifest, targets []target) ([]byte, error) {
	metadata := maps.Clone(m.Metadata)
	if len(metadata) == 0 {
		metadata = map[string]string{"format": "pt"}
	}
	var tensors []*tensor
	for i, k := range m.Keys {
		t := &targets[i]
		if !k.Sparse() {
			t.values = denseTensor(k)
			tensors = append(tensors, t.values)
			continue
		} else if err := sortIDs(t.ids); err != nil {
			return nil, fmt.Errorf("the table %q: %w", k.Key, err)
		}
		t.values = &tensor{name: k.Key, Dtype: "F32", Shape: []int{len(t.ids), k.Table.Width}}
		t.idList = &tensor{name: k.Key + idsSuffix, Dtype: "I64", Shape: []int{len(t.ids)}} // which PyTorch indexes with
		config, _ := json.Marshal(k.Table)                                                  // it has been checked
		tensors, metadata[tablePrefix+k.Key] = append(tensors, t.values, t.idList), string(config)
	}
	// With the widest elements first, all are aligned.
	slices.SortStableFunc(tensors, func(a, b *tensor) int { return dtypes[b.Dtype].bits - dtypes[a.Dtype].bits })
	entries, at := map[string]any{metadataName: metadata}, int64(0)
	for _, t := range tensors {
		if entries[t.name] != nil {
			return nil, fmt.Errorf("the key %q cannot be exported, since the file needs that name for its metadata or a table's ids", t.name)
		}
		entries[t.name], t.Offsets, at = t, []int64{at, at + t.size()}, at+t.size()
	}
	text, err := json.Marshal(entries)
	if text = append(text, strings.Repeat(" ", -len(text)&7)...); len(text) > maxHeader {
		return nil, fmt.Errorf("%d tensors need a header of %d bytes, and the format allows %d", len(tensors), len(text), maxHeader)
	}
	return append(binary.LittleEndian.AppendUint64(nil, uint64(len(text))), text...), err
}

// denseTensor returns a key as it was imported, or else flat.
func denseTensor(k shard.Meta) *tensor {
	flat := tensor{name: k.Key, Shape: []int{k.Len}}
	for name, d := range dtypes {
		if d.holder == k.Elem() && !d.foreign {
			flat.Dtype = name
		}
	}
	shaped := flat
	if shaped.Shape = k.Shape; k.Dtype != "" {
		shaped.Dtype = k.Dtype
	}
	if k.Shape != nil && shaped.size() == flat.size() {
		return &shaped
	}
	return &flat
}
