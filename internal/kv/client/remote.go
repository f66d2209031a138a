package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/kv/codec"
	"github.com/tutti/tutti/internal/kv/protocol"
	"github.com/tutti/tutti/internal/progress"
)

// remote is a store on servers. Its connections are sources of the rank's own engine, so whoever waits for a call
// drives them, and they cost nothing in between.
type remote struct {
	*Store
	engine    *progress.Engine
	scope     *progress.Scope
	network   *protocol.Network
	route     protocol.Route
	members   []job.Member
	beginning beginning
	unclaim   func()
	opened    atomic.Bool
	voted     atomic.Bool
	restarts  atomic.Int64 // how many channels the links have lost

	links   []*link
	linked  context.Context // ends the links
	unlink  context.CancelCauseFunc
	running sync.WaitGroup

	// Under the engine's lock.
	placed   []*placement
	channels map[*channel]bool
	ids      uint64 // of requests
	probed   int    // the latest tick at which the channels were

	colocated      int  // servers on this host
	oversubscribed bool // they and its ranks outnumber its cores
}

func (r *remote) name(server int) string {
	return fmt.Sprintf("server %d (%s)", server, r.config.Servers[server])
}

func (r *remote) probe(*progress.Request) {
	if r.probed != r.engine.Ticks() {
		r.probed = r.engine.Ticks()
		for c := range r.channels {
			c.probe()
		}
	}
}

func (r *remote) do(ctx context.Context, ops []*op) error {
	err := r.reserve(ctx, ops)
	switch {
	case err == nil:
		return r.transfer(ctx, ops)
	case r.config.Mode == Sync && Refused(err):
		return r.veto(ctx, pushing(ops), err)
	}
	return err
}

// veto takes part in the rounds of a batch that this worker was refused, so that the others are refused too.
func (r *remote) veto(ctx context.Context, pushes []*op, cause error) error {
	b := r.newBatch()
	for _, o := range pushes {
		o.vetoed = true
		for shard := range r.links {
			for _, span := range o.key.placed.spansAt(shard) {
				veto := o.key.placed.request(protocol.Push|protocol.Await, span)
				veto.Number, veto.Status, veto.Data = o.number, protocol.Refused, []byte(cause.Error())
				b.add(shard, veto)
			}
		}
		clear(o.key.placed.room)
	}
	return worse(cause, b.finish(ctx))
}

// transfer does ops, whose tables have room for them.
func (r *remote) transfer(ctx context.Context, ops []*op) error {
	if len(ops) > 1 {
		ops = slices.Clone(ops)
		slices.SortStableFunc(ops, func(a, b *op) int { return cmp.Compare(b.Priority, a.Priority) })
	}
	// Another worker may veto a batch that has a table, so then no push of it is done before its round is.
	b, vetoable := r.newBatch(), r.config.Mode == Sync && slices.ContainsFunc(ops, func(o *op) bool { return o.key.Sparse() })
	for _, o := range ops {
		from := len(b.requests)
		if o.key.Sparse() {
			o.end = r.addRows(b, o)
		} else {
			o.end = r.addBlocks(b, o, vetoable)
		}
		o.requests = b.requests[from:]
	}
	_ = b.finish(ctx) // each op has its own errors
	var err error
	var applied bool
	for _, o := range ops {
		own := worst(o.requests)
		if o.vetoed = given(o.Push) && Refused(own); o.end != nil {
			o.end()
		}
		if own != nil {
			err = worse(err, o.about(ops, own))
		} else if given(o.Push) {
			applied = true
		}
		if slices.ContainsFunc(o.requests, func(r *request) bool { return r.status == protocol.Stale }) {
			r.mu.Lock()
			r.dropped[o.Key]++
			r.mu.Unlock()
		}
	}
	if applied && Refused(err) {
		return fmt.Errorf("%v; other pushes of the batch have been applied, since that worker's batch had other keys", err)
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

// addBlocks adds a request for each block of a dense value. end, if any, is for when they are finished.
func (r *remote) addBlocks(b *batch, o *op, vetoable bool) (end func()) {
	k, p := o.key, o.key.placed
	encoded := given(o.Push) && k.codec.Kind != codec.None
	if encoded {
		var before []float32
		if vetoable {
			before = slices.Clone(k.residuals())
		}
		end = func() {
			if o.vetoed {
				copy(k.residual, before)
			}
			for _, request := range o.requests {
				protocol.Recycle(request.Data)
			}
		}
	}
	for _, span := range p.spans {
		request := o.request()
		if request.Block = uint32(span.Block); vetoable && given(o.Push) {
			request.Verb |= protocol.Await
		}
		if encoded {
			request.Data = protocol.Buffer(k.codec.Size(span.Len()))
			k.encode(request.Data, p.part(span, o.Push.Bytes()), span.From)
		} else if given(o.Push) {
			request.Data = p.part(span, o.Push.Bytes())
		}
		if given(o.Pull) {
			request.answer = p.part(span, o.Pull.Bytes())
		}
		if b.add(span.Server, request); encoded {
			b.submit()
		}
	}
	return end
}

func (r *remote) usage(ctx context.Context) (map[string]protocol.Usage, error) {
	shards, err := askAll[protocol.Counted](ctx, r, r.links, protocol.Count, nil)
	total := map[string]protocol.Usage{}
	for _, shard := range shards {
		for name, u := range shard.Keys {
			total[name] = protocol.Usage{Rows: total[name].Rows + u.Rows, Bytes: total[name].Bytes + u.Bytes}
		}
	}
	return total, err
}

func (r *remote) transport() string {
	r.engine.Lock()
	defer r.engine.Unlock()
	var names []string
	for _, l := range r.links {
		names = append(names, l.transport)
	}
	slices.Sort(names)
	return strings.Join(slices.Compact(names), "+")
}

func (r *remote) replicated(ctx context.Context) (bool, error) {
	shards, err := askAll[protocol.Counted](ctx, r, r.links, protocol.Count, nil)
	return err == nil && !slices.ContainsFunc(shards, func(c protocol.Counted) bool { return !c.Replicated }), err
}

func (r *remote) close() (err error) {
	if r.unlink == nil {
		return nil
	}
	if r.life.Err() == nil && r.config.Mode == Async && r.config.Checkpoints != "" {
		err = r.handIn(r.life)
	}
	r.unlink(errClosed)
	r.running.Wait()
	if r.unclaim != nil {
		r.unclaim()
	}
	r.engine.Lock()
	defer r.engine.Unlock()
	r.scope.Close()
	return errors.Join(err, r.network.Close())
}
