package client

import (
	"context"
	"slices"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/kv/protocol"
	"github.com/tutti/tutti/internal/kv/shard"
)

// reserve has each server promise room for its rows of ops, unless it has done so in advance. If one refuses, the
// others are released from their promises.
func (r *remote) reserve(ctx context.Context, ops []*op) (err error) {
	var b *batch
	for _, o := range ops {
		p := o.key.placed
		if o.requests = nil; !o.grows() || p.hasRoom(o.IDs) {
			continue
		} else if b == nil {
			b = r.newBatch()
		}
		ids, from := make([][]uint64, len(r.links)), len(b.requests)
		for _, id := range o.IDs {
			server := shard.ServerOf(id, len(ids))
			ids[server] = append(ids[server], id)
		}
		for server, own := range ids {
			if len(own) > p.room[server] {
				p.room[server] = 0
				b.add(server, o.reservation(own))
			}
		}
		o.requests = b.requests[from:]
	}
	if b == nil || b.finish(ctx) == nil {
		return nil
	}
	releasing := r.newBatch()
	for _, o := range ops {
		err = worse(err, o.about(ops, worst(o.requests)))
		for _, request := range o.requests {
			releasing.add(request.shard, o.reservation(nil))
		}
	}
	return worse(err, releasing.finish(ctx))
}

func (o *op) reservation(ids []uint64) *request {
	r := o.key.placed.request(protocol.Reserve, shard.Span{})
	r.IDs, r.priority = buffer.Raw(ids), o.Priority
	return r
}

func (p *placement) hasRoom(ids []uint64) bool {
	if len(ids) <= slices.Min(p.room) {
		return true
	}
	left := slices.Clone(p.room)
	for _, id := range ids {
		left[shard.ServerOf(id, len(left))]--
	}
	return slices.Min(left) >= 0
}

func (o *op) noteRoom() {
	for _, r := range o.requests {
		o.key.placed.room[r.shard] = int(r.number)
	}
}

// addRows adds a request to each shard for its rows of a table. end is for when they are finished.
func (r *remote) addRows(b *batch, o *op) (end func()) {
	if len(r.links) == 1 {
		request := o.request()
		request.IDs, request.Data, request.answer = buffer.Raw(o.IDs), o.Push.Bytes(), o.Pull.Bytes()
		b.add(0, request)
		return o.noteRoom
	}

	// The ids are sorted by server, and otherwise keep their order. places says where each has gone.
	memory := [...][]byte{
		protocol.Buffer(4 * len(o.IDs)), protocol.Buffer(8 * len(o.IDs)), protocol.Buffer(o.Push.Size()), protocol.Buffer(o.Pull.Size()),
	}
	places, ids, pushed, pulled := buffer.As[uint32](memory[0]), memory[1], memory[2], memory[3]
	ends, size := sortByServer(places, o.IDs, len(r.links)), 4*o.key.RowLen(r.config.Mode == Geo)
	for i, place := range places {
		buffer.As[uint64](ids)[place] = o.IDs[i]
		if pushed != nil {
			copy(pushed[int(place)*size:][:size], o.Push.Bytes()[i*size:])
		}
	}
	from := 0
	for server, to := range ends {
		// A server counts all pushes, and under a bound on staleness all pulls too.
		if to > from || given(o.Push) || r.config.Staleness > 0 {
			request := o.request()
			request.IDs, request.Data, request.answer = ids[8*from:8*to], rowsOf(pushed, from, to, size), rowsOf(pulled, from, to, size)
			b.add(server, request)
		}
		from = to
	}
	return func() {
		if o.noteRoom(); pulled != nil && worst(o.requests) == nil {
			for i, place := range places {
				copy(o.Pull.Bytes()[i*size:][:size], pulled[int(place)*size:])
			}
		}
		for _, m := range memory {
			protocol.Recycle(m)
		}
	}
}

func rowsOf(rows []byte, from, to, size int) []byte {
	if rows == nil {
		return nil
	}
	return rows[from*size : to*size]
}

// sortByServer writes each id's place in that order, and returns where the ids of each server end.
func sortByServer(places []uint32, ids []uint64, servers int) (ends []int) {
	ends = make([]int, servers)
	for i, id := range ids {
		server := shard.ServerOf(id, servers)
		places[i] = uint32(server)
		ends[server]++
	}
	for server, start := 0, 0; server < servers; server++ {
		ends[server], start = start, start+ends[server]
	}
	for i, server := range places {
		places[i] = uint32(ends[server])
		ends[server]++
	}
	return ends
}
