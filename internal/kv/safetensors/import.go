package safetensors

import (
	"bufio"
	"cmp"
	"crypto/rand"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/kv/checkpoint"
	"github.com/tutti/tutti/internal/kv/shard"
	"github.com/tutti/tutti/internal/kv/table"
)

// A source is a key and the tensors that it is made of.
type source struct {
	shard.Meta
	values, ids *tensor
}

// Import gives a folder a newest checkpoint, with the tensors of some files, indexes or folders, and the other keys of
// the checkpoint before. It removes none. The matrices named in tables become tables, as do those that Export has made
// of one. note is told what the user should know.
func Import(from []string, to string, tables []string, note func(string)) error {
	m := model{tensors: map[string]*tensor{}, metadata: map[string]string{}, files: map[string]io.Closer{}}
	defer m.close()
	for _, path := range from {
		if err := m.add(path); err != nil {
			return err
		}
	}
	sources, err := m.sources(tables)
	if err != nil {
		return cannotImport(strings.Join(from, " "), err)
	}
	folder := checkpoint.Folder(to)
	release, err := folder.Claim(rand.Text())
	if err != nil {
		return err
	}
	defer release()
	var kept int
	write := func(dir string, before checkpoint.Manifest) (err error) {
		kept, err = m.write(folder, sources, dir, before)
		return err
	}
	found, err := folder.Newest(checkpoint.Choice{UpTo: math.MaxInt}, write)
	if found.Number == 0 && err == nil {
		err = write("", checkpoint.Manifest{})
	}
	if noteDamage(found, note); err == nil && kept > 0 {
		note(fmt.Sprintf("the new checkpoint also has %d other keys, from %s", kept, folder.Path(found.Number)))
	}
	return err
}

func noteDamage(found checkpoint.Restored, note func(string)) {
	for _, damage := range found.Damaged {
		note("passing over a checkpoint: " + damage)
	}
}

// write writes a checkpoint of sources and of the other keys of the one in dir, and returns how many those are.
func (m *model) write(folder checkpoint.Folder, sources map[string]source, dir string, before checkpoint.Manifest) (kept int, err error) {
	next := checkpoint.Manifest{Keys: []shard.Meta{}, Metadata: map[string]string{}}
	for _, k := range before.Keys {
		if _, replaced := sources[k.Key]; !replaced {
			next.Keys = append(next.Keys, k)
		}
	}
	if kept = len(next.Keys); kept > 0 {
		maps.Copy(next.Metadata, before.Metadata)
	}
	maps.Copy(next.Metadata, m.metadata)
	for _, s := range sources {
		next.Keys = append(next.Keys, s.Meta)
	}
	slices.SortFunc(next.Keys, func(a, b shard.Meta) int { return cmp.Compare(a.Key, b.Key) })
	places := map[string]int{}
	for i, k := range next.Keys {
		places[k.Key] = i
	}
	for _, k := range next.Keys {
		if _, taken := places[k.Key+idsSuffix]; taken && k.Sparse() {
			return 0, fmt.Errorf("the key %.80q has the name under which the table %.80q exports its ids", k.Key+idsSuffix, k.Key)
		}
	}
	_, err = folder.Write(next, 0, func(draft string) (checkpoint.File, error) {
		file, err := folder.WriteRecords(draft, 0, func(w *bufio.Writer) error {
			for i, k := range next.Keys {
				if s, found := sources[k.Key]; found {
					if err := s.write(w, i); err != nil {
						return err
					}
				}
			}
			if kept == 0 {
				return nil
			}
			return checkpoint.Scan(dir, before, func(r checkpoint.Record, body io.Reader) (err error) {
				if name := before.Keys[r.Key].Key; sources[name].values == nil {
					_, _ = w.Write(r.Bytes(places[name]))
					_, err = io.CopyN(w, body, r.Size)
				}
				return err
			})
		})
		file.Residuals = kept > 0 && slices.ContainsFunc(before.Shards, func(f checkpoint.File) bool { return f.Residuals })
		return file, err
	})
	return kept, err
}

// sources returns the keys that m makes, and takes the settings of tables out of its metadata.
func (m *model) sources(tables []string) (map[string]source, error) {
	for name := range m.metadata {
		if key, ok := strings.CutPrefix(name, tablePrefix); ok {
			tables = append(tables, key)
		}
	}
	sources := map[string]source{}
	for _, name := range slices.Compact(slices.Sorted(slices.Values(tables))) {
		s, err := m.table(name)
		if err != nil {
			return nil, fmt.Errorf("the table %.80q: %w", name, err)
		}
		sources[name] = s
	}
	for name, t := range m.tensors {
		d := dtypes[t.Dtype]
		meta := shard.Meta{Spec: shard.Spec{Key: name, Type: shard.Type(d.holder), Len: int(t.size()) / d.holder.Size()}, Shape: t.Shape}
		if d.foreign {
			meta.Dtype = t.Dtype
		}
		if err := meta.Check(); err != nil {
			return nil, fmt.Errorf("%.80q: %w", name, err)
		}
		sources[name] = source{Meta: meta, values: t}
	}
	return sources, nil
}

// table takes a table's tensors out of m.
func (m *model) table(name string) (s source, err error) {
	rows, ids := m.tensors[name], m.tensors[name+idsSuffix]
	settings, described := m.metadata[tablePrefix+name]
	delete(m.tensors, name)
	delete(m.tensors, name+idsSuffix)
	delete(m.metadata, tablePrefix+name)
	var config table.Config
	switch {
	case rows == nil:
		return s, errors.New("there is no tensor of that name")
	case len(rows.Shape) != 2 || rows.Shape[1] == 0 || widen[rows.Dtype] == nil:
		return s, fmt.Errorf("it needs a matrix of F32, F16 or BF16, not %s %v", rows.Dtype, rows.Shape)
	case ids != nil && (ids.Dtype != "I64" && ids.Dtype != "U64" || ids.size() != 8*int64(rows.Shape[0])):
		return s, fmt.Errorf("its %d rows need as many ids of I64 or U64, not %s %v", rows.Shape[0], ids.Dtype, ids.Shape)
	case described && json.Unmarshal([]byte(settings), &config) != nil:
		return s, errors.New("its settings in the metadata are not JSON")
	}
	config.Width = rows.Shape[1]
	s = source{shard.Meta{Spec: shard.Spec{Key: name, Type: shard.Type(elem.Float32), Table: config}}, rows, ids}
	if err := s.Check(); err != nil || ids == nil {
		return s, err
	}
	all := make([]uint64, rows.Shape[0])
	if _, err := io.ReadFull(ids.open(), buffer.Raw(all)); err != nil {
		return s, err
	}
	return s, sortIDs(all)
}

func sortIDs(ids []uint64) error {
	slices.Sort(ids)
	for i := 1; i < len(ids); i++ {
		if ids[i] == ids[i-1] {
			return fmt.Errorf("id %d is there twice", ids[i])
		}
	}
	return nil
}

// write writes the record of the key at a place in the manifest.
func (s source) write(w *bufio.Writer, place int) (err error) {
	defer func() {
		if err == io.EOF || err == io.ErrUnexpectedEOF {
			err = cannotImport(s.values.file.path, errors.New("it has been cut short meanwhile"))
		}
	}()
	if !s.Sparse() {
		_, _ = w.Write(checkpoint.NewRecord(false, s.Len).Bytes(place))
		_, err := io.CopyN(w, s.values.open(), s.values.size())
		return err
	}
	count, width := s.values.Shape[0], s.Table.Width
	_, _ = w.Write(checkpoint.NewRecord(true, count).Bytes(place))
	rows, ids := bufio.NewReaderSize(s.values.open(), 1<<20), io.Reader(nil)
	if s.ids != nil {
		ids = bufio.NewReader(s.ids.open())
	}
	raw, entry := make([]byte, width*dtypes[s.values.Dtype].bits/8), make([]byte, checkpoint.EntryHead+4*width)
	for i := 0; i < count && err == nil; i++ {
		binary.LittleEndian.PutUint64(entry, uint64(i))
		if _, err = io.ReadFull(rows, raw); err == nil && ids != nil {
			_, err = io.ReadFull(ids, entry[:8])
		}
		if widen[s.values.Dtype](buffer.As[float32](entry[checkpoint.EntryHead:]), raw); err == nil {
			_, err = w.Write(entry)
		}
	}
	return err
}

// widen has the ways to read a row.
var widen = map[string]func(row []float32, raw []byte){
	"F32":  func(row []float32, raw []byte) { copy(buffer.Raw(row), raw) },
	"F16":  halves(elem.Float16Value),
	"BF16": halves(elem.BFloat16Value),
}

func halves(value func(uint16) float32) func([]float32, []byte) {
	return func(row []float32, raw []byte) {
		for i := range row {
			row[i] = value(binary.LittleEndian.Uint16(raw[2*i:]))
		}
	}
}
