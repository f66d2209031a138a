package checkpoint

import (
	"context"
	"encoding/binary"
	"io"
	"sync"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/kv/shard"
	"github.com/tutti/tutti/internal/kv/table"
)

// A Snapshot is a shard as it was at one moment. It is written a piece at a time, and between those the shard goes on.
type Snapshot struct {
	index   int
	keys    []frozenKey
	shardMu sync.Locker
	bytes   int // that may have to be copied
	locked  bool

	residuals bool
}

type frozenKey struct {
	blocks []*shard.Block // that are still pinned
	rows   *table.Snapshot
}

// Take returns a snapshot of s's part of keys, which it has. The caller holds shardMu, as does whoever changes s.
// WriteShard must follow.
func Take(s *shard.Shard, keys []shard.Meta, shardMu sync.Locker) *Snapshot {
	snapshot := &Snapshot{index: s.Index, keys: make([]frozenKey, len(keys)), shardMu: shardMu}
	for i, meta := range keys {
		k := s.Keys[meta.Key]
		snapshot.keys[i].blocks = k.Blocks
		for _, b := range k.Blocks {
			b.Pin()
			snapshot.bytes += len(b.Value) + len(b.State)
			snapshot.residuals = snapshot.residuals || len(b.Residuals) > 0
		}
		if k.Rows != nil {
			snapshot.keys[i].rows = k.Rows.Snapshot()
			snapshot.bytes += k.Rows.Bytes()
		}
	}
	return snapshot
}

// write writes the records. Where the host has no room for copies of all that might change, it keeps the lock.
func (s *Snapshot) write(ctx context.Context, w io.Writer) {
	if table.CheckRoom(s.bytes) != nil {
		s.shardMu.Lock()
		s.locked = true
	}
	var piece []byte
	for i := 0; i < len(s.keys) && ctx.Err() == nil; {
		s.lock()
		for piece = piece[:0]; len(piece) < shard.BlockBytes && i < len(s.keys); {
			var more bool
			if piece, more = s.keys[i].next(piece, uint32(i)); !more {
				i++
			}
		}
		s.unlock()
		if _, err := w.Write(piece); err != nil {
			return
		}
	}
}

func (s *Snapshot) lock() {
	if !s.locked {
		s.shardMu.Lock()
	}
}

func (s *Snapshot) unlock() {
	if !s.locked {
		s.shardMu.Unlock()
	}
}

// close lets go of what has not been written.
func (s *Snapshot) close() {
	s.lock()
	defer s.shardMu.Unlock()
	for _, k := range s.keys {
		for _, b := range k.blocks {
			b.Unpin()
		}
		if k.rows != nil {
			k.rows.Close()
		}
	}
}

// next appends a key's next records.
func (k *frozenKey) next(piece []byte, place uint32) (_ []byte, more bool) {
	if k.rows != nil {
		if piece, more = k.nextEntries(piece, head{Kind: kindRows, Key: place}); !more {
			piece, more = k.nextEntries(piece, head{Kind: kindCandidates, Key: place})
		}
		return piece, more
	} else if len(k.blocks) == 0 {
		return piece, false
	}
	b := k.blocks[0].Unpin()
	k.blocks = k.blocks[1:]
	piece = append(append(head{kindBlock, place, b.Steps, uint64(b.From), uint64(b.Len())}.append(piece), b.Value...), b.State...)
	for rank, residual := range b.Residuals {
		if residual != nil {
			piece = append(head{kindResidual, place, uint64(rank), uint64(b.From), uint64(b.Len())}.append(piece), residual...)
		}
	}
	return piece, len(k.blocks) > 0
}

func (k *frozenKey) nextEntries(piece []byte, h head) (_ []byte, more bool) {
	h.Steps = k.rows.Pushes
	start := len(piece)
	piece = h.append(piece)
	more = k.rows.Next(h.Kind == kindCandidates, shard.BlockBytes, func(e table.Entry) {
		piece = binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint64(piece, e.ID), e.Age)
		piece = append(piece, buffer.Raw(e.Data)...)
		h.Count++
	})
	h.append(piece[:start])
	return piece, more
}
