package server

import (
	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/kv/protocol"
	"github.com/tutti/tutti/internal/kv/table"
)

// A worker sends no part of a call until each table in it has promised room on each server, so a call is refused
// whole. To spare it that question, each answer promises room for a next call of twice as many ids.

// A promise is room in a table, and the number of ids that it is for, whichever they are.
type promise struct {
	room table.Room
	ids  int
}

// leastAdvance is the ids for which a worker is promised room, however few its latest call had.
const leastAdvance = 256

func (u *unit) release(rank int) {
	u.key.Rows.Release(u.promises[rank].room)
	u.promises[rank] = promise{}
}

func (u *unit) reserve(r *request) {
	defer protocol.Recycle(r.IDs)
	u.release(r.worker.rank)
	room, err := u.key.Rows.Promise(buffer.As[uint64](r.IDs))
	if u.promises[r.worker.rank].room = room; err != nil {
		r.worker.fail(r.ID, refusal{err})
	} else {
		r.worker.answer(&protocol.Message{Head: protocol.Head{ID: r.ID}}, protocol.Lent)
	}
}

// advance replaces the promise that r has used, and returns for how many ids the new one is.
func (u *unit) advance(r *request) uint64 {
	p := &u.promises[r.worker.rank]
	if r.Verb != protocol.Pull|protocol.Peek {
		u.release(r.worker.rank)
		p.room, p.ids = u.key.Rows.Advance(max(2*len(r.IDs)/8, leastAdvance), len(u.promises))
	}
	return uint64(p.ids)
}
