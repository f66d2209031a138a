package net

import (
	"context"
	"encoding/binary"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/coll"
	"github.com/tutti/tutti/internal/gpu/mem"
	"github.com/tutti/tutti/internal/plan"
)

// AllGather returns every rank's value of a type that holds no Go pointer.
func AllGather[T any](ctx context.Context, c *comm.Comm, mine T) ([]T, error) {
	all := make([]T, c.Size())
	request := plan.Request{Operation: plan.AllGather, Type: elem.Uint8, Count: mem.SizeOf[T]()}
	return all, c.Collective(ctx, &comm.Call{Request: request, Dst: mem.Raw(all), Src: mem.Raw([]T{mine})})
}

// Swap trades a value that holds no Go pointer with one peer.
func Swap[T any](ctx context.Context, c *comm.Comm, peer int, mine T) (T, error) {
	theirs := make([]T, 1)
	err := c.Exchange(ctx, []comm.Message{{Buf: mem.Raw(theirs), Peer: peer}}, []comm.Message{{Buf: mem.Raw([]T{mine}), Peer: peer}})
	return theirs[0], err
}

// Move sends or receives host memory.
func Move(ctx context.Context, net *comm.Comm, r coll.Route, views ...buffer.View) error {
	messages := make([]comm.Message, len(views))
	for i, v := range views {
		messages[i] = comm.Message{Buf: v, Peer: r.Peer, Tag: r.Tag}
	}
	if r.Send {
		return net.Exchange(ctx, nil, messages)
	}
	return net.Exchange(ctx, messages, nil)
}

// Request asks a peer for something that it makes only on demand. It opens no link, and waits for nobody.
func Request(c *comm.Comm, peer int) {
	c.Tell(peer, binary.AppendUvarint(nil, uint64(c.Rank())))
}

// ServeRequests calls answer with each rank that has asked this one on c, until quit is closed.
func ServeRequests(c *comm.Comm, quit <-chan struct{}, answer func(peer int)) {
	for seen := 0; ; {
		notes, more := c.Posted()
		for ; seen < len(notes); seen++ {
			if peer, n := binary.Uvarint(notes[seen]); n == len(notes[seen]) && peer < uint64(c.Size()) {
				answer(int(peer))
			}
		}
		select {
		case <-more:
		case <-quit:
			return
		}
	}
}
