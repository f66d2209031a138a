package server

import (
	"slices"
	"sync"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/kv/codec"
	"github.com/tutti/tutti/internal/kv/optimizer"
	"github.com/tutti/tutti/internal/kv/protocol"
	"github.com/tutti/tutti/internal/kv/shard"
	"github.com/tutti/tutti/internal/kv/table"
)

// A unit is what one request works on: a block of a dense value, or this server's rows of a table.
//
// Invariants:
//   - A worker has one request for a unit at a time, and numbers its pushes upward. A push that is not
//     beyond seen is not applied, so a worker may send any request again.
//   - In a synchronous store, seen is round or, for a worker whose part is in the open round, one more.
//     Such a worker's requests are parked until the round is complete. So a value cannot change between a
//     pull and that worker's next push, and is sent without a copy.
type unit struct {
	session *session
	key     *key
	block   *shard.Block // nil for a table

	mu       sync.Mutex
	isSet    bool
	seen     []uint64 // by worker: its latest push
	parked   []*request
	first    []byte    // the block's first value, while workers have yet to fetch it
	seeded   int       // the workers that have it
	promises []promise // of a table, by worker

	// For a synchronous store.
	round     uint64             // the latest that is complete
	outcome   error              // of that round
	parts     []protocol.Message // of the open round, by worker
	arrived   int
	reminders int

	// For an asynchronous one.
	updates uint64
	known   []uint64 // by worker: how many of the updates it has pulled or made
}

// A request is one for data.
type request struct {
	protocol.Message
	worker *worker
	stale  bool
}

func newUnit(s *session, k *key, block *shard.Block, isSet bool) *unit {
	u := &unit{session: s, key: k, block: block, isSet: isSet, seen: slices.Clone(k.Pushes)}
	if block == nil {
		u.promises = make([]promise, s.Workers)
	}
	if s.Sync {
		u.round, u.parts = k.Pushes[0], make([]protocol.Message, s.Workers)
	} else {
		u.known = make([]uint64, s.Workers)
	}
	return u
}

func (s *session) serveData(r *request) {
	if r.Verb&protocol.Set != 0 {
		s.mu.Lock()
		defer s.mu.Unlock()
	} else {
		s.mu.RLock()
		defer s.mu.RUnlock()
	}
	k := r.worker.keys[r.Key]
	if k == nil || int(r.Block) >= len(k.units) || !k.units[r.Block].fits(r) {
		r.worker.reply(r.ID, nil, errNonsense)
		return
	}
	u := k.units[r.Block]
	u.mu.Lock()
	defer u.mu.Unlock()
	round := u.round
	if u.serve(r); u.round != round {
		u.resume()
	}
	if s.writer != nil {
		s.changed.Broadcast()
	}
}

// fits reports whether r's bodies have the sizes that its verb needs.
func (u *unit) fits(r *request) bool {
	var size int
	switch c := u.key.Codec(u.session.Codec); {
	case u.block == nil:
		if size = u.rowBytes(r); size > protocol.MaxBody || len(r.IDs)%8 != 0 || r.Verb&(protocol.Set|protocol.First|protocol.State) != 0 {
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

func (u *unit) rowBytes(r *request) int { return len(r.IDs) / 8 * 4 * u.key.RowLen(u.session.Geo) }

// resume serves the parked requests again, until none of them can go on.
func (u *unit) resume() {
	for round := u.round - 1; round != u.round; {
		round = u.round
		parked := u.parked
		u.parked = nil
		for _, r := range parked {
			u.serve(r)
		}
	}
}

// pending reports whether a worker's part is in the open round.
func (u *unit) pending(rank int) bool { return u.session.Sync && u.seen[rank] > u.round }

func (u *unit) missing() (ranks []int) {
	for rank := range u.seen {
		if !u.pending(rank) {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// skip counts a worker's pushes up to number as seen; in a synchronous store, those of all workers.
func (u *unit) skip(rank int, number uint64) {
	if !u.session.Sync {
		u.seen[rank] = max(u.seen[rank], number)
	} else if number > u.round {
		u.round = number
		for rank := range u.seen {
			u.seen[rank] = number
		}
	}
}

// serve answers r, or parks it.
func (u *unit) serve(r *request) {
	rank, pushes := r.worker.rank, r.Verb&protocol.Push != 0
	var err error
	switch {
	case r.Verb == protocol.Reserve:
		u.reserve(r)
		return
	case r.Verb == protocol.Set|protocol.State:
		u.block.Steps = r.Steps
		copy(u.block.State, r.Data)
	case r.Verb&protocol.Set != 0 && !u.isSet:
		copy(u.block.Value, r.Data)
		if r.Verb&protocol.First != 0 {
			u.first, u.seeded = slices.Clone(r.Data), 1
		}
		u.isSet = true
		u.key.unset--
		u.session.changed.Broadcast()
	case !pushes || r.Number <= u.seen[rank]:
	case u.pending(rank) || u.key.limit != nil && r.Number > u.key.limit[rank]:
		u.park(r)
		return
	case u.session.Sync:
		u.contribute(r)
	default:
		err = u.update(r)
	}
	// A table's push waits for its round, which needs the room that the worker was promised.
	if u.pending(rank) && (r.Verb&protocol.Pull != 0 || u.block == nil) {
		u.park(r)
		return
	}
	if pushes && u.session.Sync && r.Number == u.round {
		err = u.outcome
	}
	u.answer(r, err)
}

// park keeps r for later, unless it waits for a round that a worker who is gone has no part in.
func (u *unit) park(r *request) {
	if s := u.session; s.Sync && s.gone > 0 {
		for _, rank := range u.missing() {
			if s.members[rank].cause != nil {
				r.worker.reply(r.ID, nil, s.lost(rank))
				return
			}
		}
	}
	u.parked = append(u.parked, r)
}

// contribute adds r's gradient to the open round, and completes that if it is the last.
func (u *unit) contribute(r *request) {
	rank := r.worker.rank
	u.seen[rank], u.parts[rank], r.Data = r.Number, r.Message, nil
	if u.arrived++; u.arrived < len(u.parts) {
		return
	}
	u.outcome = u.apply(u.parts, optimizer.Delay{})
	for _, part := range u.parts {
		protocol.Recycle(part.Data)
	}
	clear(u.parts)
	u.round, u.arrived, u.reminders = r.Number, 0, 0
}

// update applies r's gradient, unless too many others have come between it and the value that it is for.
func (u *unit) update(r *request) error {
	rank := r.worker.rank
	u.seen[rank] = r.Number
	missed := int(u.updates - u.known[rank])
	if bound := u.session.Staleness; bound > 0 && missed > bound {
		r.stale = u.block != nil || len(r.IDs) > 0
		return nil
	}
	u.updates++
	u.known[rank]++
	return u.apply([]protocol.Message{r.Message}, optimizer.Delay{Workers: u.session.Workers - u.session.gone, Pushes: missed})
}

// apply takes one step on the sum of parts, at the rate of the first.
func (u *unit) apply(parts []protocol.Message, delay optimizer.Delay) error {
	if u.block == nil {
		batches := make([]table.Batch, len(parts))
		for i, part := range parts {
			batches[i] = table.Batch{IDs: buffer.As[uint64](part.IDs), Rows: buffer.As[float32](part.Data)}
		}
		if u.session.Geo {
			return u.key.Rows.Subtract(batches[0])
		}
		return u.key.Rows.Push(parts[0].Rate, batches...)
	}
	gradients := make([][]byte, len(parts))
	for i, part := range parts {
		gradients[i] = part.Data
	}
	c, sum := u.key.Codec(u.session.Codec), gradients[0]
	if c.Kind != codec.None {
		sum = protocol.Buffer(len(u.block.Value))
		defer protocol.Recycle(sum)
	}
	if c.Kind != codec.None || len(parts) > 1 {
		shard.Sum(sum, u.key.Elem(), c, gradients...)
	}
	if delay.Rounds = c.Delay(); u.session.Geo {
		u.key.Subtract(u.block, sum)
	} else {
		u.key.Apply(u.block, parts[0].Rate, delay, sum)
	}
	return nil
}

// answer does r's pull, if it has one and its push has not failed.
func (u *unit) answer(r *request, err error) {
	defer protocol.Recycle(r.IDs)
	protocol.Recycle(r.Data)
	a := answer{Message: protocol.Message{Head: protocol.Head{ID: r.ID}}}
	if r.stale {
		a.Status = protocol.Stale
	}
	if err == nil && r.Verb&protocol.Pull != 0 {
		err = u.pull(r, &a)
	}
	if err != nil {
		r.worker.reply(r.ID, nil, err)
		return
	}
	if u.block == nil {
		a.Room = u.advance(r)
	}
	r.worker.queue(a)
}

func (u *unit) pull(r *request, a *answer) error {
	if !u.session.Sync {
		u.known[r.worker.rank] = u.updates
	}
	switch {
	case u.block == nil:
		a.Data, a.pooled = protocol.Buffer(u.rowBytes(r)), true
		return u.key.Rows.Pull(buffer.As[float32](a.Data), buffer.As[uint64](r.IDs), r.Verb&protocol.Peek == 0)
	case r.Verb&protocol.State != 0:
		a.Data, a.Steps = slices.Clone(u.block.State), u.block.Steps
	case r.Verb&protocol.First != 0 && u.first != nil:
		a.Data = u.first
		if u.seeded++; u.seeded == u.session.Workers {
			u.first = nil
		}
	case u.session.Sync:
		a.Data = u.block.Value
	default:
		a.Data, a.pooled = protocol.Buffer(len(u.block.Value)), true
		copy(a.Data, u.block.Value)
	}
	return nil
}
