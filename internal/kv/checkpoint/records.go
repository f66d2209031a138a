package checkpoint

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/kv/shard"
	"github.com/tutti/tutti/internal/kv/table"
)

// A shard's file is a series of records, each a head and then Count elements or entries. Numbers are
// little-endian, as they are in the memory of all of tutti's targets.
type head struct {
	Kind  uint32
	Key   uint32 // its place in the manifest
	Steps uint64 // that the optimizer has taken; of a residual, the worker
	From  uint64 // a block's first element
	Count uint64
}

const (
	kindBlock      = 1 // the values, then each slot of the optimizer's state
	kindRows       = 2 // entries: id, age, values, state
	kindCandidates = 3 // entries: id, age, count
	kindResidual   = 4 // a worker's, of compression
)

// errNonsense is for contents that no writer makes.
var errNonsense = errors.New("it holds a record that makes no sense")

func (h head) append(to []byte) []byte { return append(to, buffer.Raw([]head{h})...) }

// A Record is the head of one, for a program that streams a checkpoint.
type Record struct {
	Key         int  // its place in the manifest
	Values      bool // it begins with Count elements of a dense value, from the element From
	Rows        bool // it has Count entries, each an id, 4 bytes, a row and its state
	From, Count int
	Size        int64 // of what follows the head
	head        head
}

// EntryHead is the bytes of an entry before its row.
const EntryHead = 12

// NewRecord returns the head for so many values or rows of a key that has no optimizer.
func NewRecord(rows bool, count int) Record {
	if rows {
		return Record{head: head{Kind: kindRows, Count: uint64(count)}}
	}
	return Record{head: head{Kind: kindBlock, Count: uint64(count)}}
}

// Bytes returns the head as it is written, for the key at a place in the manifest.
func (r Record) Bytes(key int) []byte {
	r.head.Key = uint32(key)
	return r.head.append(nil)
}

// describe checks a head.
func (h head) describe(keys []shard.Meta) (r Record, err error) {
	if int(h.Key) >= len(keys) || h.Count > 1<<40 {
		return r, errNonsense
	}
	k, each := &keys[h.Key], 0
	switch block := !k.Sparse() && h.From <= uint64(k.Len) && h.Count <= uint64(k.Len)-h.From; {
	case h.Kind == kindBlock && block:
		each = k.Elem().Size() * (1 + k.Optimizer.Slots())
	case h.Kind == kindResidual && block && h.Steps < job.MaxSize:
		each = k.Elem().Size()
	case h.Kind == kindRows && k.Sparse():
		each = EntryHead + 4*k.RowLen(true)
	case h.Kind == kindCandidates && k.Sparse():
		each = EntryHead + 4
	default:
		return r, errNonsense
	}
	return Record{int(h.Key), h.Kind == kindBlock, h.Kind == kindRows, int(h.From), int(h.Count), int64(h.Count) * int64(each), h}, nil
}

// readRecords calls read with each record, of which it must take the rest from r.
func readRecords(r *bufio.Reader, keys []shard.Meta, read func(Record, *bufio.Reader) error) error {
	for h := make([]head, 1); ; {
		_, err := io.ReadFull(r, buffer.Raw(h))
		if err == io.EOF {
			return nil
		}
		var record Record
		if err == nil {
			record, err = h[0].describe(keys)
		}
		if err == nil {
			err = read(record, r)
		}
		if err == io.EOF || err == io.ErrUnexpectedEOF {
			return errNonsense
		} else if err != nil {
			return err
		}
	}
}

// A loader fills a shard from the records of any shards.
type loader struct {
	shard  *shard.Shard
	keys   []*shard.Key // in the manifest's order
	filled []int        // the elements of each that have been read
}

func (l *loader) read(record Record, r *bufio.Reader) error {
	if l.keys[record.Key].Sparse() {
		return l.readEntries(r, record.head)
	}
	return l.readBlock(r, record.head)
}

// readBlock copies a block to those of the shard that it overlaps.
func (l *loader) readBlock(r *bufio.Reader, h head) error {
	k := l.keys[h.Key]
	from, to, size := int(h.From), int(h.From+h.Count), k.Elem().Size()
	first, _ := slices.BinarySearchFunc(k.Blocks, from, func(b *shard.Block, from int) int { return b.To - from })
	slots := k.Optimizer.Slots()
	if h.Kind == kindResidual {
		slots = 0
	}
	for slot := -1; slot < slots; slot++ {
		at := from
		for _, b := range k.Blocks[first:] {
			lo, hi := max(b.From, from), min(b.To, to)
			if b.From >= to {
				break
			} else if lo >= hi {
				continue
			}
			dst := b.Value
			if h.Kind == kindResidual {
				dst = b.Residual(int(h.Steps))
				b.SetResidual(int(h.Steps), dst)
			} else if slot >= 0 {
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
	entry := make([]byte, EntryHead+4*words)
	for range h.Count {
		if _, err := io.ReadFull(r, entry); err != nil {
			return err
		}
		e := table.Entry{ID: binary.LittleEndian.Uint64(entry), Age: binary.LittleEndian.Uint32(entry[8:]), Data: buffer.As[uint32](entry[EntryHead:])}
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
