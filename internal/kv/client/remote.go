package client

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/tutti/tutti/internal/kv/codec"
	"github.com/tutti/tutti/internal/kv/protocol"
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
	r.server, r.waiter, b.requests = l.server, &b.waiter, append(b.requests, r)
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

func (r *remote) do(ctx context.Context, ops []*op) error {
	if err := r.reserve(ctx, ops); err != nil {
		return err
	}
	return r.transfer(ctx, ops)
}

// transfer does ops, whose tables have room for them.
func (r *remote) transfer(ctx context.Context, ops []*op) (err error) {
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
		err = worse(err, o.about(ops, batches[i].wait(ctx, r)))
		endings[i]()
		if slices.ContainsFunc(batches[i].requests, func(r *request) bool { return r.head.Status == protocol.Stale }) {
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
