package client

import (
	"context"
	"slices"
	"sync/atomic"

	"github.com/tutti/tutti/internal/kv/protocol"
	"github.com/tutti/tutti/internal/kv/shard"
)

// A placement is a key as the servers know it.
type placement struct {
	spec   shard.Spec
	number uint32
	spans  []shard.Span
	pushed uint64 // the number of the latest push that was posted

	room []int // of a table, by server: how many ids the next call may have

	// The first value is kept for a server that has to start over, until two checkpoints hold the key. Rank 0 keeps
	// it, and all workers do in a store that outlives any of them.
	seed  atomic.Pointer[[]byte]
	since int // the first checkpoint that the worker has heard of after Init
}

func (p *placement) declaration(again bool, acked uint64) *request {
	r := control(protocol.Declare, protocol.Declaration{Spec: p.spec, Number: p.number, Again: again, Seeded: p.seed.Load() != nil, Acked: acked})
	r.placed = p
	return r
}

// part returns a span's bytes of a whole value.
func (p *placement) part(span shard.Span, whole []byte) []byte {
	size := p.spec.Elem().Size()
	return whole[span.From*size : span.To*size]
}

// request returns one about a block, which still lacks its bodies.
func (p *placement) request(verb protocol.Verb, span shard.Span) *request {
	return &request{Message: protocol.Message{Head: protocol.Head{Verb: verb, Key: p.number, Block: uint32(span.Block)}}}
}

func (p *placement) setting(verb protocol.Verb, span shard.Span, value []byte) *request {
	r := p.request(verb, span)
	r.Data = p.part(span, value)
	return r
}

// init declares k to all servers, and has rank 0 give them its value.
func (r *remote) init(ctx context.Context, k *key, value []byte) error {
	p, root := &placement{spec: k.Spec, number: uint32(len(r.placed))}, r.comm.Rank() == 0
	if r.placed = append(r.placed, p); k.Sparse() {
		p.room = make([]int, len(r.links))
	} else {
		p.spans = k.Spans(len(r.links))
	}
	if root && r.config.Checkpoints != "" {
		p.seed.Store(new(slices.Clone(value)))
	}
	var declaring, setting batch
	for _, l := range r.links {
		if root { // other workers may hear of the key before this one does, and would wait for it after a restart
			l.remember(p, true)
		}
		declaring.post(l, p.declaration(false, 0))
	}
	if err := declaring.wait(ctx, r); err != nil {
		for _, l := range r.links {
			l.remember(p, false)
		}
		p.seed.Store(nil)
		return err
	}
	declared, err := results[protocol.Declared](&declaring)
	if err != nil {
		return err
	}
	verb, shared := protocol.Set, r.config.Mode != Sync && r.config.Checkpoints != "" && r.comm.Size() > 1
	if shared {
		verb |= protocol.First
	}
	for _, span := range p.spans {
		if declared[span.Server].Empty {
			setting.post(r.links[span.Server], p.setting(verb, span, value))
		}
	}
	r.logForgotten(k, declared[0].Forgotten)
	k.placed, k.base = p, declared[0].Base
	switch {
	case !slices.ContainsFunc(declared, func(d protocol.Declared) bool { return d.Fresh }):
		p.seed.Store(nil)
	case !root && shared:
		return r.fetchSeed(ctx, p, make([]byte, len(value)))
	}
	return setting.wait(ctx, r)
}

func (r *remote) fetchSeed(ctx context.Context, p *placement, seed []byte) error {
	var b batch
	for _, span := range p.spans {
		request := p.request(protocol.Pull|protocol.First, span)
		request.answer = p.part(span, seed)
		b.post(r.links[span.Server], request)
	}
	err := b.wait(ctx, r)
	if err == nil {
		p.seed.Store(&seed)
	}
	return err
}

// forgetSeeds notes that a checkpoint exists. The first after an Init may have been begun before it.
func (r *remote) forgetSeeds(number int) {
	for _, p := range r.placed {
		if p.since == 0 {
			p.since = number
		} else if number >= p.since+3 {
			p.seed.Store(nil)
		}
	}
}

// remember sets whether a key is declared again after a restart.
func (l *link) remember(p *placement, remember bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.declared[p] = 0; !remember {
		delete(l.declared, p)
	}
}
