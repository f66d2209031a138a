package client

import (
	"cmp"
	"container/heap"
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/tutti/tutti/internal/fault"
	"github.com/tutti/tutti/internal/kv/protocol"
	"github.com/tutti/tutti/internal/kv/shard"
)

// A link is a worker's way to one server, through one pair after another.
//
// One goroutine sends the queue, the most urgent request first. Another receives, but only while an answer
// is due, so an idle link costs nothing. A request stays in sent until it has its answer; if the pair
// fails, it goes back to the queue. Every request is finished in the end, and only once neither goroutine
// will touch its buffers again.
type link struct {
	remote *remote
	server int

	mu       sync.Mutex
	pair     *protocol.Pair
	queue    queue
	sent     map[uint64]*request
	ids      uint64
	declared map[*placement]uint64 // each with the latest push that the server has answered, even in part
	ended    error

	queued, due chan struct{}
}

// A request is a message and what becomes of it.
type request struct {
	protocol.Message
	placed   *placement // of its key, if it has one
	priority int
	answer   []byte // where a pull goes; else, what has come
	server   int
	head     protocol.Head // of the answer
	err      error
	waiter   *sync.WaitGroup
}

func (r *request) finish(err error) {
	r.err = err
	r.waiter.Done()
}

// A queue is a heap of requests.
type queue []*request

func (q queue) Len() int { return len(q) }
func (q queue) Less(i, j int) bool {
	return cmp.Or(cmp.Compare(q[j].priority, q[i].priority), cmp.Compare(q[i].ID, q[j].ID)) < 0
}
func (q queue) Swap(i, j int) { q[i], q[j] = q[j], q[i] }
func (q *queue) Push(r any)   { *q = append(*q, r.(*request)) }
func (q *queue) Pop() any {
	last := len(*q) - 1
	r := (*q)[last]
	(*q)[last], *q = nil, (*q)[:last]
	return r
}

// errRestarted ends a request that was part of a checkpoint, which must then begin again.
var errRestarted = errors.New("a server was restarted")

func newLink(r *remote, server int) *link {
	return &link{remote: r, server: server, sent: map[uint64]*request{}, declared: map[*placement]uint64{},
		queued: make(chan struct{}, 1), due: make(chan struct{}, 1)}
}

func (l *link) String() string {
	return fmt.Sprintf("server %d (%s)", l.server, l.remote.config.Servers[l.server])
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// post queues a request, which its waiter then waits for.
func (l *link) post(r *request) {
	r.waiter.Add(1)
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ended != nil {
		r.finish(l.ended)
		return
	}
	l.ids++
	r.ID = l.ids
	heap.Push(&l.queue, r)
	signal(l.queued)
}

// run serves the link until ctx ends or the store fails.
func (l *link) run(ctx context.Context) {
	var err error
	for pair := l.pair; err == nil; {
		cause := l.pump(ctx, pair)
		if err = context.Cause(ctx); err == errClosed && pair.Err() == nil {
			_ = pair.Send(protocol.Message{Head: protocol.Head{Verb: protocol.Leave}}) // it may be gone, which is as good
		} else if err != nil {
			pair.Abort(err)
		}
		pair.Close()
		l.remote.restarts.Add(1)
		if l.requeue(); err == nil {
			if pair, err = l.rejoin(ctx, cause); err != nil && ctx.Err() == nil {
				err = l.remote.fail(err)
			}
		}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for l.ended = cmp.Or(context.Cause(ctx), err); len(l.queue) > 0; {
		heap.Pop(&l.queue).(*request).finish(l.ended)
	}
}

func (l *link) requeue() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, r := range l.sent {
		if r.Verb >= protocol.Freeze {
			r.finish(errRestarted)
		} else {
			heap.Push(&l.queue, r)
		}
	}
	clear(l.sent)
	signal(l.queued)
}

// pump moves requests and answers until ctx ends or the pair fails, and returns why it has.
func (l *link) pump(ctx context.Context, pair *protocol.Pair) error {
	defer context.AfterFunc(l.remote.life, func() { pair.Abort(context.Cause(l.remote.life)) })()
	await := func(c chan struct{}) bool {
		select {
		case <-c:
			return true
		case <-ctx.Done():
		case <-pair.Failed():
		}
		return false
	}
	var sender sync.WaitGroup
	sender.Go(func() {
		var batch []protocol.Message
		for await(l.queued) {
			for batch = l.take(batch[:0]); len(batch) > 0 && pair.Send(batch...) == nil; batch = l.take(batch[:0]) {
				clear(batch)
			}
		}
	})
	for await(l.due) {
		if err := l.receive(pair); err != nil {
			pair.Abort(err)
		}
	}
	sender.Wait()
	return pair.Err()
}

// take moves about a block's worth of requests from the queue to sent. That is how long a more urgent one
// may have to wait.
func (l *link) take(batch []protocol.Message) []protocol.Message {
	const requestCost = shard.BlockBytes / 64
	l.mu.Lock()
	defer l.mu.Unlock()
	for room := shard.BlockBytes / 2; room > 0 && len(l.queue) > 0; {
		r := heap.Pop(&l.queue).(*request)
		l.sent[r.ID], batch = r, append(batch, r.Message)
		room -= requestCost + len(r.Data) + len(r.IDs)
		signal(l.due)
	}
	return batch
}

// receive receives answers while any is due.
func (l *link) receive(pair *protocol.Pair) error {
	for {
		l.mu.Lock()
		due := len(l.sent) > 0
		l.mu.Unlock()
		if !due {
			return nil
		}
		head, err := pair.Next()
		if err != nil {
			return err
		}
		r := l.acknowledge(head)
		if r == nil {
			return errors.New("answered a request that was not made")
		}
		outcome, err := l.read(pair, head, r)
		if err != nil {
			return err
		}
		l.mu.Lock()
		delete(l.sent, r.ID)
		l.mu.Unlock()
		r.finish(outcome)
	}
}

// acknowledge notes that the server has done a request, and returns it. That comes before the answer's body
// is read, which may overwrite the gradient: if the push is sent again after all, it will be passed over.
func (l *link) acknowledge(head protocol.Head) *request {
	l.mu.Lock()
	defer l.mu.Unlock()
	r := l.sent[head.ID]
	if r != nil && r.placed != nil && (r.Verb != protocol.Declare || head.Status == protocol.Done) {
		l.declared[r.placed] = max(l.declared[r.placed], r.Number)
	}
	return r
}

// read reads the answer to r, and returns the error in it apart from the pair's.
func (l *link) read(pair *protocol.Pair, head protocol.Head, r *request) (outcome, err error) {
	body := r.answer
	if size := int(head.Sizes[0]); head.Status >= protocol.Refused || r.Verb >= protocol.Open {
		body = make([]byte, size)
	} else if size != len(body) {
		return nil, fmt.Errorf("answered with %d bytes, not %d", size, len(body))
	}
	if err := pair.Read(body); err != nil {
		return nil, err
	}
	switch comm := l.remote.comm; {
	case head.Status < protocol.Refused:
		r.answer, r.head = body, head
		return nil, nil
	case head.Status == protocol.Refused:
		return refusal{fmt.Errorf("%v: %s", l, body)}, nil
	case head.Status == protocol.Lost && head.Number < uint64(comm.Size()):
		m := comm.Member(int(head.Number))
		return &fault.PeerError{Rank: int(head.Number), Host: m.Host, Pid: m.Pid, Err: errors.New(string(body))}, nil
	}
	return fmt.Errorf("%v: %s", l, body), nil
}
