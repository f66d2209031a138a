package client

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/tutti/tutti/internal/kv/protocol"
)

// A link is a worker's way to one shard, through one channel after another. The requests of a channel that ends go
// to the next.
type link struct {
	remote  *remote
	shard   int
	servers []int // that may have it: its home, and then its backup's

	// Under the engine's lock.
	channel   *channel // nil while it is looking for one
	waiting   []*request
	seen      protocol.Position
	transport string
	ended     error
	vote      vote
}

// A vote is for one of a shard's servers to go on without the other. It holds until the shard has been seen past the
// candidate's position. That takes a winner or a new backup, and either ends the election.
type vote struct {
	server int
	at     protocol.Position
}

// errRestarted ends a request that cannot be sent again, such as part of a checkpoint.
var errRestarted = errors.New("a server was restarted")

func (l *link) enqueue(r *request) {
	switch {
	case l.ended != nil:
		r.finish(l.ended)
	case l.channel != nil:
		l.channel.enqueue(r)
	default:
		l.waiting = append(l.waiting, r)
	}
}

// acknowledge notes that the shard has done a request.
func (l *link) acknowledge(r *request, answer *protocol.Head) {
	l.seen.Changes = max(l.seen.Changes, answer.Changes)
	if r.Verb&protocol.Push != 0 && r.placed != nil {
		r.placed.shards[l.shard].acked = r.Number
	}
	for _, p := range r.declares {
		p.shards[l.shard].declared = answer.Status == protocol.Done
	}
}

// attach has the requests go over c.
func (l *link) attach(c *channel, at protocol.Position) {
	l.remote.engine.Lock()
	defer l.remote.engine.Unlock()
	if l.seen = at; !l.remote.channels[c] {
		return
	}
	l.channel, l.transport = c, c.conn.Transport
	slices.SortFunc(l.waiting, func(a, b *request) int { return cmp.Compare(a.ID, b.ID) })
	for _, r := range l.waiting {
		c.enqueue(r)
	}
	l.waiting = nil
}

// reconsider has the link look for its shard's primary again, if candidate could be the next.
func (l *link) reconsider(candidate int) {
	l.remote.engine.Lock()
	defer l.remote.engine.Unlock()
	if c := l.channel; c != nil && c.server != candidate && slices.Contains(l.servers, candidate) {
		c.conn.Close(protocol.Rerouted)
	}
}

// voteFor returns the term in which this worker votes for a candidate, or 0 if the other has its vote.
func (l *link) voteFor(server int, at protocol.Position) int {
	l.remote.engine.Lock()
	defer l.remote.engine.Unlock()
	if v := l.vote; v.server != server && v.at.Origin == at.Origin && !l.seen.After(v.at) {
		return 0
	}
	l.vote = vote{server, at}
	l.remote.voted.Store(true)
	return at.Term
}

// run keeps the link, which has the channel c, until ctx ends or the store fails.
func (l *link) run(ctx context.Context, c *channel) {
	r := l.remote
	for ctx.Err() == nil {
		select {
		case <-c.ended:
			var err error
			if c, err = l.rejoin(ctx, c); err != nil && ctx.Err() == nil {
				r.fail(err)
			}
		case <-ctx.Done():
		}
	}
	if c != nil {
		c.close(r.closeReason(ctx))
	}
	l.end(context.Cause(ctx))
}

// closeReason returns what a server is told when ctx has ended.
func (r *remote) closeReason(ctx context.Context) error {
	if cause := context.Cause(ctx); cause != errClosed {
		return cause
	} else if r.voted.Load() {
		return protocol.VoterLeft
	}
	return protocol.Left
}

func (l *link) end(cause error) {
	l.remote.engine.Lock()
	defer l.remote.engine.Unlock()
	for _, r := range l.waiting {
		r.finish(cause)
	}
	l.ended, l.waiting = cause, nil
}
