package client

import (
	"context"
	"slices"
	"sync/atomic"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/kv/codec"
	"github.com/tutti/tutti/internal/kv/protocol"
	"github.com/tutti/tutti/internal/kv/shard"
)

// A placement is a key as the servers know it.
type placement struct {
	spec   shard.Spec
	number uint32
	spans  []shard.Span
	shards []shardState // under the engine's lock
	room   []int        // of a table, by shard: how many ids the next call may have

	// The first value is kept for a server that has to start over, until both kept checkpoints surely hold the key. Rank 0 keeps
	// it, and all workers do in a store that outlives any of them.
	seed  atomic.Pointer[[]byte]
	since int // the first checkpoint that the worker has heard of after Init
}

// A shardState is what a shard has had of a key.
type shardState struct {
	declared bool
	acked    uint64 // the latest push that it has answered, even in part
}

func declarations(keys []*placement, again bool) []protocol.Declaration {
	list := make([]protocol.Declaration, len(keys))
	for i, p := range keys {
		list[i] = protocol.Declaration{Spec: p.spec, Number: p.number, Again: again, Seeded: p.seed.Load() != nil}
	}
	return list
}

// spansAt returns a shard's blocks of the key. A table counts as one.
func (p *placement) spansAt(index int) []shard.Span {
	if p.spec.Sparse() {
		return []shard.Span{{Server: index}}
	}
	return slices.DeleteFunc(slices.Clone(p.spans), func(s shard.Span) bool { return s.Server != index })
}

// part returns a span's bytes of a whole value.
func (p *placement) part(span shard.Span, whole []byte) []byte {
	size := p.spec.Elem().Size()
	return whole[span.From*size : span.To*size]
}

// request returns one about a block, which still lacks its bodies.
func (p *placement) request(verb protocol.Verb, span shard.Span) *request {
	return &request{placed: p, Message: protocol.Message{Head: protocol.Head{Verb: verb, Key: p.number, Block: uint32(span.Block)}}}
}

func (p *placement) setting(verb protocol.Verb, span shard.Span, value []byte) *request {
	r := p.request(verb, span)
	r.Data = p.part(span, value)
	return r
}

// init declares keys to all shards, and has rank 0 give them their values.
func (r *remote) init(ctx context.Context, keys []*key, values [][]byte) error {
	root, saved := r.comm.Rank() == 0, r.config.Checkpoints != ""
	placed := make([]*placement, len(keys))
	for i, k := range keys {
		p := &placement{spec: k.Spec, shards: make([]shardState, len(r.links))}
		if placed[i], k.placed = p, p; k.Sparse() {
			p.room = make([]int, len(r.links))
		} else {
			p.spans = k.Spans(len(r.links))
		}
		if root && saved {
			p.seed.Store(new(slices.Clone(values[i])))
		}
	}
	declared, err := r.declare(ctx, placed)
	if err != nil {
		return err
	}
	verb, shared := protocol.Set, r.config.Mode != Sync && saved && r.comm.Size() > 1
	if shared {
		verb |= protocol.First
	}
	b, seeds := r.newBatch(), map[*placement][]byte{}
	for i, k := range keys {
		p, d := k.placed, declared[0][i]
		r.adopt(k, d.Base, d.Rate, d.Forgotten)
		switch fresh := slices.ContainsFunc(declared, func(own []protocol.Declared) bool { return own[i].Fresh }); {
		case !fresh:
			if p.seed.Store(nil); k.codec.Kind != codec.None {
				p.fetch(b, protocol.Residual, buffer.Raw(k.residuals()))
			}
		case !root && shared:
			seeds[p] = make([]byte, len(values[i]))
			p.fetch(b, protocol.First, seeds[p])
		}
		for _, span := range p.spans {
			if declared[span.Server][i].Empty {
				b.add(span.Server, p.setting(verb, span, values[i]))
			}
		}
	}
	if err = b.finish(ctx); err == nil {
		for p, seed := range seeds {
			p.seed.Store(&seed)
		}
	}
	return err
}

// declare returns each shard's answer for each key.
func (r *remote) declare(ctx context.Context, placed []*placement) ([][]protocol.Declared, error) {
	r.engine.Lock()
	before := len(r.placed)
	for i, p := range placed {
		p.number = uint32(before + i)
		for shard := range p.shards { // other workers may hear of it before rank 0 does, and would wait for it after a restart
			p.shards[shard].declared = r.comm.Rank() == 0
		}
	}
	r.placed = append(r.placed, placed...)
	r.engine.Unlock()

	b, message := r.newBatch(), control(protocol.Declare, declarations(placed, false)).Message
	for shard := range r.links {
		b.add(shard, &request{Message: message, declares: placed})
	}
	declared, err := results[[]protocol.Declared](ctx, b)
	if err != nil {
		r.engine.Lock()
		defer r.engine.Unlock()
		r.placed = r.placed[:before]
	}
	return declared, err
}

// fetch has something that the servers keep beside a dense value pulled to dst.
func (p *placement) fetch(b *batch, what protocol.Verb, dst []byte) {
	for _, span := range p.spans {
		request := p.request(protocol.Pull|what, span)
		request.answer = p.part(span, dst)
		b.add(span.Server, request)
	}
}

// forgetSeeds notes that a checkpoint exists. The first after an Init may have been begun before it.
func (r *remote) forgetSeeds(number int) {
	r.engine.Lock()
	defer r.engine.Unlock()
	for _, p := range r.placed {
		if p.since == 0 {
			p.since = number
		} else if number >= p.since+3 {
			p.seed.Store(nil)
		}
	}
}
