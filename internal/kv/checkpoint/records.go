package checkpoint

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/kv/shard"
	"github.com/tutti/tutti/internal/kv/table"
)

// A shard's file is a series of records, each a head and then Count elements or entries. Numbers are
// little-endian, as they are in the memory of all of tutti's targets.
type head struct {
	Kind  uint32
	Key   uint32 // its place in the manifest
	Steps uint64 // that the optimizer has taken
	From  uint64 // a block's first element
	Count uint64
}

const (
	kindBlock      = 1 // the values, then each slot of the optimizer's state
	kindRows       = 2 // entries: id, age, values, state
	kindCandidates = 3 // entries: id, age, count

	entryHead = 12 // the bytes of id and age
)

// errNonsense is for contents that no writer makes.
var errNonsense = errors.New("it holds a record that makes no sense")

// writeRecords writes s's part of keys. The writer keeps its first error.
func writeRecords(w *bufio.Writer, s *shard.Shard, keys []shard.Meta) {
	for i, meta := range keys {
		k := s.Keys[meta.Key]
		for _, b := range k.Blocks {
			_ = binary.Write(w, binary.LittleEndian, head{kindBlock, uint32(i), b.Steps, uint64(b.From), uint64(b.Len())})
			_, _ = w.Write(b.Value)
			_, _ = w.Write(b.State)
		}
		if k.Rows != nil {
			writeEntries(w, head{Kind: kindRows, Key: uint32(i)}, k.Rows)
			writeEntries(w, head{Kind: kindCandidates, Key: uint32(i)}, k.Rows)
		}
	}
}

func writeEntries(w *bufio.Writer, h head, t *table.Table) {
	entries := t.Entries(h.Kind == kindCandidates)
	for range entries {
		h.Count++
	}
	h.Steps = t.Pushes()
	_ = binary.Write(w, binary.LittleEndian, h)
	var entry []byte
	for e := range entries {
		entry = binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint64(entry[:0], e.ID), e.Age)
		entry = append(entry, buffer.Raw(e.Data)...)
		if _, err := w.Write(entry); err != nil {
			return
		}
	}
}

// A loader fills a shard from the records of any shards.
type loader struct {
	shard  *shard.Shard
	keys   []*shard.Key // in the manifest's order
	filled []int        // the elements of each that have been read
}

func (l *loader) read(r *bufio.Reader) error {
	for {
		var h head
		err := binary.Read(r, binary.LittleEndian, &h)
		switch {
		case err == io.EOF:
			return nil
		case err != nil:
		case int(h.Key) >= len(l.keys) || (h.Kind == kindBlock) == l.keys[h.Key].Sparse():
			err = errNonsense
		case h.Kind == kindBlock:
			err = l.readBlock(r, h)
		case h.Kind == kindRows || h.Kind == kindCandidates:
			err = l.readEntries(r, h)
		default:
			err = errNonsense
		}
		if err == io.EOF || err == io.ErrUnexpectedEOF {
			return errNonsense
		} else if err != nil {
			return err
		}
	}
}

// readBlock copies a block to those of the shard that it overlaps.
func (l *loader) readBlock(r *bufio.Reader, h head) error {
	k := l.keys[h.Key]
	if h.From > uint64(k.Len) || h.Count > uint64(k.Len)-h.From {
		return errNonsense
	}
	from, to, size := int(h.From), int(h.From+h.Count), k.Elem().Size()
	first, _ := slices.BinarySearchFunc(k.Blocks, from, func(b *shard.Block, from int) int { return b.To - from })
	for slot := -1; slot < k.Optimizer.Slots(); slot++ {
		at := from
		for _, b := range k.Blocks[first:] {
			lo, hi := max(b.From, from), min(b.To, to)
			if b.From >= to {
				break
			} else if lo >= hi {
				continue
			}
			dst := b.Value
			if slot >= 0 {
				dst = b.State[slot*len(b.Value):]
			} else {
				b.Steps = max(b.Steps, h.Steps)
				l.filled[h.Key] += hi - lo
			}
			if _, err := r.Discard((lo - at) * size); err != nil {
				return err
			}
			if _, err := io.ReadFull(r, dst[(lo-b.From)*size:(hi-b.From)*size]); err != nil {
				return err
			}
			at = hi
		}
		if _, err := r.Discard((to - at) * size); err != nil {
			return err
		}
	}
	return nil
}

func (l *loader) readEntries(r *bufio.Reader, h head) error {
	k, words := l.keys[h.Key], 1
	if h.Kind == kindRows {
		words = k.Table.Width + k.Optimizer.StateLen(k.Table.Width)
	}
	if k.Rows.Pushes() == 0 {
		k.Rows.Resume(h.Steps)
	}
	entry := make([]byte, entryHead+4*words)
	for range h.Count {
		if _, err := io.ReadFull(r, entry); err != nil {
			return err
		}
		e := table.Entry{ID: binary.LittleEndian.Uint64(entry), Age: binary.LittleEndian.Uint32(entry[8:]), Data: buffer.As[uint32](entry[entryHead:])}
		if shard.ServerOf(e.ID, l.shard.Servers) != l.shard.Index {
			continue
		}
		if err := k.Rows.Put(e, h.Kind == kindCandidates); err != nil {
			return fmt.Errorf("the table %q: %w", k.Key, err)
		}
	}
	return nil
}

// lacking returns a key of which the records have not had each element once, or nil.
func (l *loader) lacking() *shard.Key {
	for i, k := range l.keys {
		left := l.filled[i]
		for _, b := range k.Blocks {
			left -= b.Len()
		}
		if left != 0 {
			return k
		}
	}
	return nil
}
