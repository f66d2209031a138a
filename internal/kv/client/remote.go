package client

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/tutti/tutti/internal/kv/codec"
	"github.com/tutti/tutti/internal/kv/protocol"
	"github.com/tutti/tutti/internal/kv/shard"
)

// remote is a store on servers.
type remote struct {
	*Store
	dialer    protocol.Dialer
	beginning beginning
	opened    atomic.Bool
	restarts  atomic.Int64 // how many pairs have failed

	links   []*link
	linked  context.Context // ends the links
	unlink  context.CancelCauseFunc
	running sync.WaitGroup

	placed []*placement // for exclusive calls
}

// A placement is a key as the servers know it.
type placement struct {
	spec   shard.Spec
	number uint32
	spans  []shard.Span
	pushed uint64 // the number of the latest push that was posted

	// Rank 0 keeps the first value for a server that has to start over, until two checkpoints hold the key.
	seed  atomic.Pointer[[]byte]
	saves int
}

func (p *placement) declaration(again bool, acked uint64) *request {
	r := control(protocol.Declare, protocol.Declaration{Spec: p.spec, Number: p.number, Again: again, Acked: acked})
	r.placed = p
	return r
}

// part returns a span's bytes of a whole value.
func (p *placement) part(span shard.Span, whole []byte) []byte {
	size := p.spec.Elem().Size()
	return whole[span.From*size : span.To*size]
}

func (p *placement) setting(span shard.Span, value []byte) *request {
	return &request{Message: protocol.Message{Head: protocol.Head{Verb: protocol.Set, Key: p.number, Block: uint32(span.Block)}, Data: p.part(span, value)}}
}

func control(verb protocol.Verb, argument any) *request {
	text, _ := json.Marshal(argument) // no argument has anything that could fail
	return &request{Message: protocol.Message{Head: protocol.Head{Verb: verb}, Data: text}}
}

// A batch is requests that are waited for together.
type batch struct {
	requests []*request
	waiter   sync.WaitGroup
}

func (b *batch) post(l *link, r *request) {
	r.waiter, b.requests = &b.waiter, append(b.requests, r)
	l.post(r)
}

// wait returns the worst error. If ctx ends first, the store fails, which ends the requests.
func (b *batch) wait(ctx context.Context, r *remote) (err error) {
	defer r.failOn(ctx)()
	b.waiter.Wait()
	for _, request := range b.requests {
		err = worse(err, request.err)
	}
	return err
}

// results decodes the answers of a batch that has gone well.
func results[T any](b *batch) ([]T, error) {
	all := make([]T, len(b.requests))
	for i, r := range b.requests {
		if err := json.Unmarshal(r.answer, &all[i]); err != nil {
			return nil, err
		}
	}
	return all, nil
}

// askAll makes one request of several servers.
func askAll[T any](ctx context.Context, r *remote, links []*link, verb protocol.Verb, argument any) ([]T, error) {
	var b batch
	message := control(verb, argument).Message
	for _, l := range links {
		b.post(l, &request{Message: message})
	}
	if err := b.wait(ctx, r); err != nil {
		return nil, err
	}
	return results[T](&b)
}

func (r *remote) init(ctx context.Context, k *key, value []byte) error {
	return r.place(ctx, k, k.Spec, value)
}

// place declares k to all servers as spec, and has rank 0 give them its value.
func (r *remote) place(ctx context.Context, k *key, spec shard.Spec, value []byte) error {
	p, root := &placement{spec: spec, number: uint32(len(r.placed))}, r.comm.Rank() == 0
	if r.placed = append(r.placed, p); !spec.Sparse() {
		p.spans = spec.Spans(len(r.links))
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
	for _, span := range p.spans {
		if declared[span.Server].Empty {
			setting.post(r.links[span.Server], p.setting(span, value))
		}
	}
	if len(setting.requests) == 0 && r.beginning.Resumed > 0 {
		p.seed.Store(nil)
	}
	r.logForgotten(k, declared[0].Forgotten)
	k.placed, k.base = p, declared[0].Base
	return setting.wait(ctx, r)
}

// remember sets whether a key is declared again after a restart.
func (l *link) remember(p *placement, remember bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.declared[p] = 0; !remember {
		delete(l.declared, p)
	}
}

func (r *remote) do(ctx context.Context, ops []*op) (err error) {
	ops = slices.Clone(ops)
	slices.SortStableFunc(ops, func(a, b *op) int { return cmp.Compare(b.Priority, a.Priority) })
	batches, endings := make([]batch, len(ops)), make([]func(), len(ops))
	for i, o := range ops {
		if o.key.placed.pushed = max(o.key.placed.pushed, o.number); o.key.Sparse() {
			endings[i] = r.postRows(&batches[i], o)
		} else {
			endings[i] = r.postBlocks(&batches[i], o)
		}
	}
	for i, o := range ops {
		outcome := batches[i].wait(ctx, r)
		if Refused(outcome) && given(o.Push) && len(r.links) > 1 {
			outcome = fmt.Errorf("%w; servers that had room have taken their rows, so do not push these again", outcome)
		}
		err = worse(err, o.about(ops, outcome))
		endings[i]()
		if slices.ContainsFunc(batches[i].requests, func(r *request) bool { return r.stale }) {
			r.mu.Lock()
			r.dropped[o.Key]++
			r.mu.Unlock()
		}
	}
	return err
}

// request returns a request for o that still lacks its bodies.
func (o *op) request() *request {
	r := &request{placed: o.key.placed, priority: o.Priority}
	r.Key, r.Number, r.Rate = o.key.placed.number, o.number, o.rate
	if given(o.Push) {
		r.Verb |= protocol.Push
	}
	if given(o.Pull) {
		r.Verb |= protocol.Pull
	}
	if o.Peek {
		r.Verb |= protocol.Peek
	}
	return r
}

// postBlocks posts a request for each block of a dense value. end is for when they are finished.
func (r *remote) postBlocks(b *batch, o *op) (end func()) {
	k, p := o.key, o.key.placed
	encoded := given(o.Push) && k.codec.Kind != codec.None
	for _, span := range p.spans {
		request := o.request()
		request.Block = uint32(span.Block)
		if encoded {
			request.Data = protocol.Buffer(k.codec.Size(span.Len()))
			k.encode(request.Data, p.part(span, o.Push.Bytes()), span.From)
		} else if given(o.Push) {
			request.Data = p.part(span, o.Push.Bytes())
		}
		if given(o.Pull) {
			request.answer = p.part(span, o.Pull.Bytes())
		}
		b.post(r.links[span.Server], request)
	}
	return func() {
		for _, request := range b.requests {
			if encoded {
				protocol.Recycle(request.Data)
			}
		}
	}
}

func (r *remote) usage(ctx context.Context) (map[string]protocol.Usage, error) {
	shards, err := askAll[map[string]protocol.Usage](ctx, r, r.links, protocol.Count, nil)
	total := map[string]protocol.Usage{}
	for _, keys := range shards {
		for name, u := range keys {
			total[name] = protocol.Usage{Rows: total[name].Rows + u.Rows, Bytes: total[name].Bytes + u.Bytes}
		}
	}
	return total, err
}

func (r *remote) transport() string {
	var names []string
	for _, l := range r.links {
		l.mu.Lock()
		names = append(names, l.pair.Transport())
		l.mu.Unlock()
	}
	slices.Sort(names)
	return strings.Join(slices.Compact(names), "+")
}

func (r *remote) close() error {
	if r.unlink != nil {
		r.unlink(errClosed)
	}
	r.running.Wait()
	return nil
}
