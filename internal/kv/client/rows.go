package client

import (
	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/kv/protocol"
	"github.com/tutti/tutti/internal/kv/shard"
)

// postRows posts a request to each server for its rows of a table. end is for when they are finished.
func (r *remote) postRows(b *batch, o *op) (end func()) {
	if len(r.links) == 1 {
		request := o.request()
		request.IDs, request.Data, request.answer = buffer.Raw(o.IDs), o.Push.Bytes(), o.Pull.Bytes()
		b.post(r.links[0], request)
		return func() {}
	}

	// The ids are sorted by server, and otherwise keep their order. places says where each has gone.
	memory := [...][]byte{
		protocol.Buffer(4 * len(o.IDs)), protocol.Buffer(8 * len(o.IDs)), protocol.Buffer(o.Push.Size()), protocol.Buffer(o.Pull.Size()),
	}
	places, ids, pushed, pulled := buffer.As[uint32](memory[0]), memory[1], memory[2], memory[3]
	ends, size := sortByServer(places, o.IDs, len(r.links)), 4*o.key.Table.Width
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
			b.post(r.links[server], request)
		}
		from = to
	}
	return func() {
		if pulled != nil {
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
