package client

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tutti/tutti/internal/kv/protocol"
)

var errOutvoted = errors.New("too few workers have reached the shard's remaining server, so its other one may be going on " +
	"behind a split in the network; it takes more than half, or half with the lowest among them")

// rejoin finds the server that has taken the place of one that is lost, for as long as a peer may be silent, and
// attaches a channel to it.
func (l *link) rejoin(ctx context.Context, lost *channel) (*channel, error) {
	r := l.remote
	what := fmt.Sprintf("%v %v", lost, lost.cause)
	if lost.cause == protocol.Rerouted {
		what = fmt.Sprintf("%v has stopped serving shard %d", lost, l.shard)
	}
	if !r.opened.Load() {
		return nil, errors.New(what)
	} else if lost.cause != protocol.Rerouted {
		r.log.Info("tutti: " + what + "; looking for its shard")
	}
	looking, limit := ctx, time.Duration(len(l.servers))*r.route.Timeout // a backup waits as long for a silent primary
	if limit > 0 {
		var cancel context.CancelFunc
		looking, cancel = context.WithTimeout(ctx, limit)
		defer cancel()
	}
	for {
		c, at, err := l.search(ctx, looking)
		switch {
		case errors.Is(err, protocol.ErrRefused):
			return nil, fmt.Errorf("%s, and what has taken its place %w", what, err)
		case err == errOutvoted:
			return nil, fmt.Errorf("%s, and in %v %w", what, limit, err)
		case err != nil && err == looking.Err():
			return nil, fmt.Errorf("%s, and has not come back in %v; with --restarts, tutti run restarts those that exit", what, limit)
		case err != nil:
			return nil, err
		}
		stop := context.AfterFunc(ctx, func() { c.close(r.closeReason(ctx)) })
		err = l.resume(c, at)
		if stop(); err == nil {
			l.attach(c, at)
			return c, nil
		} else if c.close(err); err != errRestarted {
			return nil, err
		}
	}
}

// A search asks a shard's servers side by side, again and again, until one is its primary.
//
// The shard is lost, and its home restores it, only if one process there has lacked it both before and after the other
// server has: then neither can have got it from the other in between.
type search struct {
	*link
	life  context.Context // ends a restoring too
	asked atomic.Int64    // counts the channels on which the home has been empty
	empty atomic.Int64    // that count, when the other server was last asked and was empty too

	election atomic.Bool // a server has been a candidate

	once     sync.Once
	found    *channel
	position protocol.Position
	err      error
}

func (l *link) search(life, looking context.Context) (*channel, protocol.Position, error) {
	s := &search{link: l, life: life}
	ctx, stop := context.WithCancel(looking)
	defer stop()
	var asking sync.WaitGroup
	for _, server := range l.servers {
		asking.Go(func() {
			for ctx.Err() == nil {
				conn, err := l.remote.network.Dial(ctx, l.remote.config.Servers[server], l.remote.route)
				if errors.Is(err, protocol.ErrRefused) {
					s.once.Do(func() { s.err = err })
					stop()
				} else if err == nil && s.poll(ctx, l.newChannel(server, conn)) {
					stop()
				}
			}
		})
	}
	asking.Wait()
	s.once.Do(func() {
		if s.err = looking.Err(); s.election.Load() && life.Err() == nil {
			s.err = errOutvoted
		}
	})
	return s.found, s.position, s.err
}

// poll asks one server, and reports whether the search is over.
func (s *search) poll(ctx context.Context, c *channel) (over bool) {
	home, mine, vote := c.server == s.shard, int64(0), 0
	defer func() {
		if !over || s.found != c {
			c.close(protocol.Rerouted)
		}
	}()
	for start := time.Now(); ctx.Err() == nil; time.Sleep(min(time.Millisecond+time.Since(start)/8, 100*time.Millisecond)) {
		o, asked, within := s.opening(c.server), s.asked.Load(), ctx
		o.Vote = vote
		if o.Afresh = len(s.servers) == 1 || mine > 0 && s.empty.Load() == mine; o.Afresh {
			within = s.life
		}
		keep := context.AfterFunc(within, func() { c.close(protocol.Rerouted) })
		opened, err := ask[protocol.Opened](c, protocol.Open, o)
		switch keep(); {
		case err == errRestarted:
			return false
		case err != nil || opened.Role == protocol.Primary:
			s.once.Do(func() {
				if s.position, s.err = opened.Position, err; err == nil {
					s.found = c
				}
			})
			return true
		case opened.Role == protocol.Candidate:
			mine, vote = 0, s.voteFor(c.server, opened.Position)
			s.election.Store(true)
		case opened.Role == protocol.Backup:
			mine = 0
		case !home:
			s.empty.Store(asked)
		case mine == 0:
			mine = s.asked.Add(1)
		}
	}
	return false
}

// resume tells a new primary of this worker's keys. If the shard has been restored, it also hears what is lost.
func (l *link) resume(c *channel, at protocol.Position) error {
	r := l.remote
	var keys []*placement
	var acked []uint64
	r.engine.Lock()
	for _, p := range r.placed {
		if own := p.shards[l.shard]; own.declared {
			keys, acked = append(keys, p), append(acked, own.acked)
		}
	}
	r.engine.Unlock()
	if at.Origin == l.seen.Origin {
		_, err := ask[[]protocol.Declared](c, protocol.Declare, declarations(keys, true))
		return err
	}
	declared, err := l.reseed(c, keys)
	if err != nil {
		return err
	}

	// What the dead server had answered and the checkpoint lacks is noted first, so that no checkpoint can hide it. Then
	// it counts as seen, so that no part of it is applied again.
	var losses []protocol.Loss
	b := r.newBatch()
	for i, p := range keys {
		d := declared[i]
		if acked[i] <= d.Kept {
			continue
		}
		base := int(d.Base) - int(d.Vetoed)
		losses = append(losses, protocol.Loss{Server: l.shard, Key: p.spec.Key, First: base + int(d.Kept) + 1, Last: base + int(acked[i])})
		for _, span := range p.spansAt(l.shard) {
			skip := p.request(protocol.Skip, span)
			skip.Number = acked[i]
			b.addFor(c, skip)
		}
	}
	if err := r.noteLosses(c, losses); err != nil {
		return err
	}
	return b.finish(context.Background())
}

// reseed declares keys to a shard that has been restored, and gives it the first values of those that it lacks. It goes
// key by key, since two workers that each have a value which the other lacks would otherwise wait for each other.
func (l *link) reseed(c *channel, keys []*placement) (all []protocol.Declared, err error) {
	for i, p := range keys {
		declared, err := ask[[]protocol.Declared](c, protocol.Declare, declarations(keys[i:i+1], true))
		if err != nil {
			return nil, err
		} else if all = append(all, declared[0]); !declared[0].Empty {
			continue
		}
		seed, b := p.seed.Load(), l.remote.newBatch()
		if seed == nil {
			return nil, fmt.Errorf("%v has come back, and its checkpoint lacks the key %q", c, p.spec.Key)
		}
		for _, span := range p.spansAt(l.shard) {
			b.addFor(c, p.setting(protocol.Set, span, *seed))
		}
		if err := b.finish(context.Background()); err != nil {
			return nil, err
		}
	}
	return all, nil
}

// noteLosses returns an error in a synchronous store, whose other shards are further on.
func (r *remote) noteLosses(c *channel, losses []protocol.Loss) error {
	r.mu.Lock()
	first := map[string]int{}
	for _, l := range losses {
		first[l.Key] = l.First
	}
	r.losses = append(slices.DeleteFunc(r.losses, func(old protocol.Loss) bool { // that are lost again, with more
		return old.Server == c.link.shard && first[old.Key] > 0 && old.First >= first[old.Key]
	}), losses...)
	r.mu.Unlock()
	what := "none of this worker's pushes"
	if len(losses) > 0 {
		what = fmt.Sprintf("its part of steps %d to %d of %q", losses[0].First, losses[0].Last, losses[0].Key)
	}
	if len(losses) > 1 {
		what += fmt.Sprintf(", and steps of %d more keys", len(losses)-1)
	}
	if r.config.Mode == Sync && len(losses) > 0 {
		return fmt.Errorf("%v is back, and has lost %s; start the workers again, as tutti run --restarts does, "+
			"and the whole store returns to its newest checkpoint", c, what)
	}
	if r.config.Mode != Sync && r.comm.Size() > 1 {
		what += "; it also lacks what any other worker has pushed since the checkpoint"
	}
	r.log.Warn(fmt.Sprintf("tutti: %v is back, and has lost %s", c, what))
	return nil
}
