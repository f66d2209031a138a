package client

import (
	"context"
	"encoding/json"

	"github.com/tutti/tutti/internal/kv/protocol"
	"github.com/tutti/tutti/internal/progress"
)

// A request is a message and what becomes of it. Each is finished in the end, and only once nothing will touch its
// buffers again.
type request struct {
	protocol.Message
	placed   *placement   // of its key, if it is for data
	declares []*placement // if it is a Declare
	priority int
	answer   []byte // where a pull goes; else, what has come
	to       destination
	shard    int
	batch    *batch

	status protocol.Status // of the answer
	number uint64
	err    error
}

// A destination is a link, or one of its channels.
type destination interface{ enqueue(*request) }

func (r *request) finish(err error) {
	r.err = err
	if r.batch.left--; r.batch.left == 0 {
		r.batch.wait.Wake()
	}
}

func control(verb protocol.Verb, argument any) *request {
	text, _ := json.Marshal(argument) // no argument has anything that could fail
	return &request{Message: protocol.Message{Head: protocol.Head{Verb: verb}, Data: text}}
}

// A batch is requests that are waited for together, as a task of the rank's engine.
type batch struct {
	remote    *remote
	requests  []*request
	submitted int
	left      int // under the engine's lock
	wait      progress.Request
}

func (r *remote) newBatch() *batch { return &batch{remote: r} }

// add has a request go to a shard.
func (b *batch) add(shard int, r *request) {
	r.shard = shard
	b.addFor(b.remote.links[shard], r)
}

func (b *batch) addFor(to destination, r *request) {
	r.to, r.batch, b.requests = to, b, append(b.requests, r)
}

// submit sends what has been added. finish must follow.
func (b *batch) submit() {
	b.remote.engine.Lock()
	defer b.remote.engine.Unlock()
	b.post()
}

func (b *batch) post() {
	b.left += len(b.requests) - b.submitted
	for ; b.submitted < len(b.requests); b.submitted++ {
		r := b.requests[b.submitted]
		b.remote.ids++
		r.ID = b.remote.ids
		r.to.enqueue(r)
	}
}

// finish sends the rest, and returns the worst error. If ctx ends first, the store fails, which ends the requests.
func (b *batch) finish(ctx context.Context) error {
	if len(b.requests) == 0 {
		return nil
	}
	b.remote.engine.Lock()
	defer b.remote.engine.Unlock()
	b.post()
	b.wait.Oversubscribed = b.remote.oversubscribed
	_ = b.remote.scope.Do(ctx, &b.wait, b) // it has no error of its own
	return worst(b.requests)
}

func worst(requests []*request) (err error) {
	for _, r := range requests {
		if r.err != nil {
			err = worse(err, r.err)
		}
	}
	return err
}

// Advance is part of progress.Task, as are the next three.
func (b *batch) Advance() (moved, done bool) { return false, b.left == 0 }
func (b *batch) Awaited(ranks []int) []int   { return ranks }
func (b *batch) Cancel(ctx context.Context)  { go b.remote.fail(causeOf(ctx)) }
func (b *batch) Finish(cause error) error    { return cause }

// results finishes a batch, and decodes its answers.
func results[T any](ctx context.Context, b *batch) ([]T, error) {
	if err := b.finish(ctx); err != nil {
		return nil, err
	}
	all := make([]T, len(b.requests))
	for i, r := range b.requests {
		if err := json.Unmarshal(r.answer, &all[i]); err != nil {
			return nil, err
		}
	}
	return all, nil
}

// askAll makes one request of several shards.
func askAll[T any](ctx context.Context, r *remote, links []*link, verb protocol.Verb, argument any) ([]T, error) {
	b, message := r.newBatch(), control(verb, argument).Message
	for _, l := range links {
		b.add(l.shard, &request{Message: message})
	}
	return results[T](ctx, b)
}

// ask makes a request on a channel, and waits for as long as that lasts.
func ask[T any](c *channel, verb protocol.Verb, argument any) (result T, err error) {
	b := c.link.remote.newBatch()
	b.addFor(c, control(verb, argument))
	all, err := results[T](context.Background(), b)
	if err != nil {
		return result, err
	}
	return all[0], nil
}
