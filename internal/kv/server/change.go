package server

import (
	"fmt"
	"slices"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/kv/codec"
	"github.com/tutti/tutti/internal/kv/optimizer"
	"github.com/tutti/tutti/internal/kv/protocol"
	"github.com/tutti/tutti/internal/kv/shard"
	"github.com/tutti/tutti/internal/kv/table"
)

// change alters a unit, and takes m's Data. What it does depends on nothing but the two, so a backup that makes its
// primary's changes in their order has the same bits.
func (u *unit) change(m *protocol.Message) error {
	defer func() { protocol.Recycle(m.Data) }()
	switch {
	case m.Verb&protocol.Push != 0 && u.session.Sync:
		u.contribute(m)
	case m.Verb&protocol.Push != 0:
		return u.update(m)
	case m.Verb == protocol.Skip:
		u.Seen[m.Rank] = max(u.Seen[m.Rank], m.Number)
	case u.block == nil:
		return u.key.Rows.Pull(nil, buffer.As[uint64](m.IDs), true)
	case m.Verb == protocol.Set|protocol.State:
		u.block.Touch()
		u.block.Steps = m.Number
		copy(u.block.State, m.Data)
	case m.Verb == protocol.Set|protocol.Residual:
		u.block.SetResidual(int(m.Rank), slices.Clone(m.Data))
	case m.Verb == protocol.Pull|protocol.First:
		if u.Seeded[m.Rank] = true; !slices.Contains(u.Seeded, false) {
			u.First, u.Seeded = nil, nil
		}
	case !u.IsSet:
		if copy(u.block.Value, m.Data); m.Verb&protocol.First != 0 {
			u.First, u.Seeded = slices.Clone(m.Data), make([]bool, u.session.Workers)
			u.Seeded[m.Rank] = true
		}
		u.IsSet = true
		if u.key.unset--; u.key.unset == 0 {
			u.session.changed.Broadcast()
		}
	}
	return nil
}

// contribute adds a gradient or a veto to the open round, and completes that if it is the last.
func (u *unit) contribute(m *protocol.Message) {
	if u.parts == nil {
		u.parts = make([]protocol.Message, u.session.Workers)
	}
	u.Seen[m.Rank], u.parts[m.Rank] = m.Number, protocol.Message{Head: m.Head, Data: m.Data, IDs: protocol.Clone(m.IDs)}
	m.Data = nil
	if u.arrived++; u.arrived < len(u.parts) {
		return
	}
	u.Round, u.Veto, u.Failure, u.arrived, u.reminders = m.Number, "", "", 0, 0
	if rank := slices.IndexFunc(u.parts, func(part protocol.Message) bool { return part.Status == protocol.Refused }); rank >= 0 {
		u.Veto = fmt.Sprintf("rank %d was refused: %s", rank, u.parts[rank].Data)
		if slices.ContainsFunc(u.parts, func(part protocol.Message) bool { return !u.awaits(&part) }) {
			u.Failure = u.Veto + "; another worker has pushed this key outside such a batch, and cannot take that back"
		}
	} else if err := u.apply(u.parts, optimizer.Delay{}); err != nil {
		u.Failure = err.Error()
	}
	for _, part := range u.parts {
		protocol.Recycle(part.Data)
		protocol.Recycle(part.IDs)
	}
	clear(u.parts)
}

// update applies a gradient, unless too many others have come between it and the value that it is for.
func (u *unit) update(m *protocol.Message) error {
	u.Seen[m.Rank] = m.Number
	delay := optimizer.Delay{Pushes: int(m.ID >> 32), Workers: int(uint32(m.ID))}
	if bound := u.session.Staleness; bound > 0 && delay.Pushes > bound {
		if u.block != nil || len(m.IDs) > 0 {
			u.Dropped[m.Rank] = m.Number
		}
		return nil
	}
	u.Updates++
	u.Known[m.Rank] = u.Updates - uint64(delay.Pushes)
	return u.apply([]protocol.Message{*m}, delay)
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
	c, sum := u.key.Codec(u.session.Codec), parts[0].Data
	if c.Kind != codec.None {
		sum = protocol.Buffer(len(u.block.Value))
		defer protocol.Recycle(sum)
	}
	if c.Kind != codec.None || len(parts) > 1 {
		gradients := make([][]byte, len(parts))
		for i, part := range parts {
			gradients[i] = part.Data
		}
		shard.Sum(sum, u.key.Elem(), c, gradients...)
	}
	if delay.Rounds = c.Delay(); u.session.Geo {
		u.key.Subtract(u.block, sum)
	} else {
		u.key.Apply(u.block, parts[0].Rate, delay, sum)
	}
	return nil
}
