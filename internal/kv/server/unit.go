package server

import (
	"errors"
	"slices"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/kv/codec"
	"github.com/tutti/tutti/internal/kv/protocol"
	"github.com/tutti/tutti/internal/kv/shard"
)

// A unit is what one request works on: a block of a dense value, or this shard's rows of a table.
//
// Invariants:
//   - A worker has one request for a unit at a time, and numbers its pushes upward. A push that is not
//     beyond Seen is not applied, so a worker may send any request again, also to the backup.
//   - In a synchronous store, Seen is Round or, for a worker whose part is in the open round, one more.
//     Such a worker's requests are parked until the round is complete. So a value cannot change between a
//     pull and that worker's next push, and is sent without a copy.
//   - Only change alters its history, its parts or its contents.
type unit struct {
	session *session
	key     *key
	place   uint32       // among the key's
	block   *shard.Block // nil for a table
	history
	parts   []protocol.Message // of the open round, by worker
	arrived int
	absent  bool // on a backup, until it has been copied

	parked    []request
	promises  []promise // of a table, by worker
	reminders int
}

// history is what a backup is told of a unit, besides its contents.
type history struct {
	IsSet  bool
	Seen   []uint64 // by worker: its latest push
	First  []byte   `json:",omitzero"` // the block's first value, while workers have yet to fetch it
	Seeded []bool   `json:",omitzero"` // by worker: it has that

	// For a synchronous store.
	Round   uint64 `json:",omitzero"` // the latest that is complete
	Veto    string `json:",omitzero"` // why that has changed nothing
	Failure string `json:",omitzero"` // why it has gone wrong

	// For an asynchronous one.
	Updates uint64   `json:",omitzero"`
	Known   []uint64 `json:",omitzero"` // by worker: how many of the updates it has pulled or made
	Dropped []uint64 `json:",omitzero"` // by worker: its latest push that was too stale
}

// A request is one for data.
type request struct {
	protocol.Message
	worker *peer
}

func newUnit(s *session, k *key, block *shard.Block, isSet bool) *unit {
	u := &unit{session: s, key: k, place: uint32(len(k.units)), block: block, history: history{IsSet: isSet, Seen: slices.Clone(k.Pushes)}}
	if block == nil {
		u.promises = make([]promise, s.Workers)
	}
	if s.Sync {
		u.Round = k.Pushes[0]
	} else {
		u.Known, u.Dropped = make([]uint64, s.Workers), make([]uint64, s.Workers)
	}
	return u
}

func (s *session) serveData(r request) {
	k := r.worker.keys[r.Key]
	if k == nil || int(r.Block) >= len(k.units) || !k.units[r.Block].fits(&r) {
		r.worker.fail(r.ID, errNonsense)
		return
	}
	u := k.units[r.Block]
	round := u.Round
	if u.serve(&r); u.Round != round {
		u.resume()
	}
	if s.writer != nil && !s.saving {
		s.changed.Broadcast()
	}
}

// fits reports whether r's bodies have the sizes that its verb needs.
func (u *unit) fits(r *request) bool {
	const forBlocks = protocol.Set | protocol.First | protocol.State | protocol.Residual
	var size int
	switch c := u.key.Codec(u.session.Codec); {
	case r.Status != protocol.Done:
		return u.session.Sync && r.Verb == protocol.Push|protocol.Await
	case u.block == nil:
		if size = u.rowBytes(&r.Message); size > protocol.MaxBody || len(r.IDs)%8 != 0 || r.Verb&forBlocks != 0 {
			return false
		}
	case r.Verb&protocol.Reserve != 0:
		return false
	case r.Verb&protocol.State != 0:
		size = len(u.block.State)
	case c.Kind != codec.None && r.Verb&protocol.Set == 0:
		size = c.Size(u.block.Len())
	default:
		size = len(u.block.Value)
	}
	return r.Verb&(protocol.Push|protocol.Set) == 0 || len(r.Data) == size
}

func (u *unit) rowBytes(m *protocol.Message) int {
	return len(m.IDs) / 8 * 4 * u.key.RowLen(u.session.Geo)
}

// resume serves the parked requests again, until none of them can go on.
func (u *unit) resume() {
	for round := u.Round - 1; round != u.Round && len(u.parked) > 0; {
		round = u.Round
		parked := u.parked
		u.parked = nil
		for i := range parked {
			if !parked[i].worker.dropped {
				u.serve(&parked[i])
			}
		}
	}
}

// pending reports whether a worker's part is in the open round.
func (u *unit) pending(rank int) bool { return u.session.Sync && u.Seen[rank] > u.Round }

func (u *unit) missing() (ranks []int) {
	for rank := range u.Seen {
		if !u.pending(rank) {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// awaits reports whether a push is answered only when its round is complete. A table's needs the room that the worker
// was promised.
func (u *unit) awaits(m *protocol.Message) bool {
	return m.Verb&(protocol.Pull|protocol.Await) != 0 || u.block == nil
}

// serve answers r, or parks it.
func (u *unit) serve(r *request) {
	rank, pushes := r.worker.rank, r.Verb&protocol.Push != 0
	var err error
	switch {
	case r.Verb == protocol.Reserve:
		u.reserve(r)
		return
	case r.Verb&(protocol.Set|protocol.Skip) != 0:
		err = u.commit(r)
	case !pushes || r.Number <= u.Seen[rank]:
	case u.pending(rank) || u.key.limit != nil && r.Number > u.key.limit[rank]:
		u.park(r)
		return
	default:
		err = u.commit(r)
	}
	if u.pending(rank) && r.Verb&protocol.Set == 0 && u.awaits(&r.Message) {
		u.park(r)
		return
	}
	if pushes && r.Number == u.Round && u.Failure != "" {
		err = errors.New(u.Failure)
	} else if pushes && r.Number == u.Round && u.Veto != "" {
		err = refusal{errors.New(u.Veto)}
	}
	u.answer(r, err)
}

// commit makes a change of r, and takes its Data.
func (u *unit) commit(r *request) error {
	s, m := u.session, r.Message
	m.Rank, r.Data = uint32(r.worker.rank), nil
	if !s.Sync { // the backup knows neither of pulls, nor who is about to come back
		m.ID = min(u.Updates-u.Known[m.Rank], 1<<31-1)<<32 | uint64(s.Workers-s.gone)
	}
	u.log(&m)
	return u.change(&m)
}

func (u *unit) log(m *protocol.Message) {
	m.Key, m.Block = u.key.place, u.place
	u.session.log(m)
}

// park keeps r for later, unless it waits for a round that a worker who is gone has no part in.
func (u *unit) park(r *request) {
	if s := u.session; s.Sync && s.gone > 0 {
		for _, rank := range u.missing() {
			if s.members[rank].cause != nil {
				r.worker.fail(r.ID, s.lost(rank))
				return
			}
		}
	}
	u.parked = append(u.parked, *r)
}

// answer does r's pull, if it has one and its push has not failed.
func (u *unit) answer(r *request, err error) {
	defer protocol.Recycle(r.IDs)
	protocol.Recycle(r.Data)
	a, ownership := protocol.Message{Head: protocol.Head{ID: r.ID}}, protocol.Lent
	if !u.session.Sync && r.Verb&protocol.Push != 0 && u.Dropped[r.worker.rank] == r.Number {
		a.Status = protocol.Stale
	}
	if err == nil && r.Verb&protocol.Pull != 0 {
		ownership, err = u.pull(r, &a)
	}
	if u.block == nil && err != nil {
		u.release(r.worker.rank)
	} else if u.block == nil {
		a.Number = u.advance(r)
	}
	if err != nil {
		r.worker.fail(r.ID, err)
	} else {
		r.worker.answer(&a, ownership)
	}
}

func (u *unit) pull(r *request, a *protocol.Message) (protocol.Ownership, error) {
	if !u.session.Sync {
		u.Known[r.worker.rank] = u.Updates
	}
	switch {
	case u.block == nil:
		a.Data = protocol.Buffer(u.rowBytes(&r.Message))
		made := u.key.Rows.Made()
		err := u.key.Rows.Pull(buffer.As[float32](a.Data), buffer.As[uint64](r.IDs), r.Verb&protocol.Peek == 0)
		if u.key.Rows.Made() != made {
			u.log(&protocol.Message{Head: protocol.Head{Verb: protocol.Pull}, IDs: r.IDs})
		}
		return protocol.Given, err
	case r.Verb&protocol.State != 0:
		a.Data, a.Number = u.block.State, u.block.Steps
		return protocol.Copied, nil
	case r.Verb&protocol.Residual != 0:
		a.Data = u.block.Residual(r.worker.rank)
		return protocol.Lent, nil
	case r.Verb&protocol.First != 0 && u.First != nil:
		a.Data = u.First
		return protocol.Lent, u.commit(&request{protocol.Message{Head: r.Head}, r.worker})
	}
	if a.Data = u.block.Value; u.session.Sync {
		return protocol.Lent, nil
	}
	return protocol.Copied, nil
}
