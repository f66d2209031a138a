package client

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/tutti/tutti/internal/kv/checkpoint"
	"github.com/tutti/tutti/internal/kv/protocol"
)

const (
	// startTime is how long Open waits for servers that are being scheduled, as Join does for ranks.
	startTime = 30 * time.Minute

	// leastPatience is what a worker may need to find a server that has just come up, on a busy host.
	leastPatience = 5 * time.Second
)

// A beginning is what rank 0 tells the others once the servers have restored their shards.
type beginning struct {
	Session string
	Resumed int
	Failure string
}

// open links rank 0 to the servers, has it restore them, and then links the others. It ends with a meeting
// at the servers and not with a collective, which a worker that dies right afterwards could still fail.
func (r *remote) open(ctx context.Context) error {
	config := r.comm.Config()
	key, err := protocol.NewKey(r.config.Token, config.TLS)
	if err != nil {
		return err
	}
	r.dialer = protocol.Dialer{Key: key, Config: config, Life: r.comm.Life()}
	r.linked, r.unlink = context.WithCancelCause(r.life)
	defer r.failOn(ctx)()

	if r.comm.Rank() == 0 {
		r.beginning.Session = rand.Text()
		if err = r.connect(); err == nil && r.config.Checkpoints != "" {
			err = r.restore(ctx)
		}
		if err != nil {
			r.beginning.Failure = err.Error()
		}
	}
	text, _ := json.Marshal(r.beginning) // it has nothing that could fail
	text, told := r.comm.BroadcastBytes(ctx, text, 0)
	if err = cmp.Or(err, told); err == nil && r.comm.Rank() > 0 {
		if err = json.Unmarshal(text, &r.beginning); r.beginning.Failure != "" {
			err = errors.New(r.beginning.Failure)
		} else if err == nil {
			err = r.connect()
		}
	}
	if err == nil {
		_, err = askAll[[]protocol.Loss](ctx, r, r.links, protocol.Meet, 1)
	}
	r.opened.Store(err == nil)
	return err
}

// connect links this worker to all servers, side by side.
func (r *remote) connect() error {
	ctx, cancel := context.WithTimeout(r.life, startTime)
	defer cancel()
	var dialling sync.WaitGroup
	for server := range r.config.Servers {
		r.links = append(r.links, newLink(r, server))
	}
	for _, l := range r.links {
		dialling.Go(func() {
			if pair, err := r.dialer.Dial(ctx, r.config.Servers[l.server]); err != nil {
				r.end(fmt.Errorf("%v %w", l, err))
			} else {
				l.pair = pair
				r.running.Go(func() { l.run(r.linked) })
			}
		})
	}
	dialling.Wait()
	if err := context.Cause(r.life); err != nil {
		return err
	}
	var b batch
	for _, l := range r.links {
		b.post(l, control(protocol.Open, r.opening(l.server, false)))
	}
	return b.wait(r.life, r)
}

func (r *remote) opening(server int, again bool) protocol.Opening {
	o := protocol.Opening{Rank: r.comm.Rank(), Server: server, Again: again, Resumed: r.beginning.Resumed, Settings: protocol.Settings{
		Session: r.beginning.Session, Workers: r.comm.Size(), Servers: len(r.config.Servers), Sync: r.config.Mode == Sync, Geo: r.config.Mode == Geo,
		Staleness: r.config.Staleness, Codec: r.config.codec(), Checkpoints: checkpoint.Folder(r.config.Checkpoints),
	}}
	if timeout := r.dialer.Config.Timeout; timeout > 0 {
		o.Patience = max(timeout, leastPatience)
	}
	return o
}

// restore has the servers go back until all have restored the same checkpoint.
func (r *remote) restore(ctx context.Context) error {
	for all := (checkpoint.Restored{Number: math.MaxInt}); ; {
		results, err := askAll[checkpoint.Restored](ctx, r, r.links, protocol.Restore, checkpoint.Choice{UpTo: all.Number})
		if err != nil && all.Damaged != nil {
			return fmt.Errorf("%w; besides, %s", err, all.Damaged[0])
		} else if err != nil {
			return err
		}
		newest := 0
		for _, found := range results {
			all.Number, newest = min(all.Number, found.Number), max(newest, found.Number)
			all.Damaged = append(all.Damaged, found.Damaged...)
		}
		slices.Sort(all.Damaged)
		switch all.Damaged = slices.Compact(all.Damaged); all.Number {
		case newest:
			r.beginning.Resumed = newest
			r.logRestored(all, nil)
			return nil
		case 0:
			return fmt.Errorf("only some servers find a checkpoint in %s; all need one shared folder", r.config.Checkpoints)
		}
	}
}

// rejoin waits for a server to take the place of one that is lost, for as long as a peer may be silent.
func (l *link) rejoin(ctx context.Context, cause error) (*protocol.Pair, error) {
	r := l.remote
	if !r.opened.Load() {
		return nil, fmt.Errorf("%v %v", l, cause)
	}
	r.log.Info(fmt.Sprintf("tutti: %v %v; waiting for it to be restarted", l, cause))
	dialling := ctx
	if timeout := r.dialer.Config.Timeout; timeout > 0 {
		var cancel context.CancelFunc
		dialling, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
	}
	for {
		pair, err := r.dialer.Dial(dialling, r.config.Servers[l.server])
		if errors.Is(err, protocol.ErrRefused) {
			return nil, fmt.Errorf("%v %v, and what has taken its place %w", l, cause, err)
		} else if dialling.Err() != nil && err != nil {
			return nil, fmt.Errorf("%v %v, and has not come back in %v; with --restarts, tutti run restarts those that exit", l, cause, r.dialer.Config.Timeout)
		} else if err != nil {
			continue
		}
		stop := context.AfterFunc(ctx, func() { pair.Abort(context.Cause(ctx)) })
		err = l.resume(pair)
		if stop(); err == nil {
			return pair, nil
		}
		broken := pair.Err() != nil
		pair.Abort(err)
		if pair.Close(); !broken {
			return nil, err
		}
	}
}

// resume tells a server that has come back of this worker's keys, and hears what is lost.
func (l *link) resume(pair *protocol.Pair) error {
	r := l.remote
	if err := l.exchange(pair, control(protocol.Open, r.opening(l.server, true)), nil); err != nil {
		return err
	}
	l.mu.Lock()
	declared := maps.Clone(l.declared)
	l.mu.Unlock()
	for _, p := range slices.SortedFunc(maps.Keys(declared), func(a, b *placement) int { return cmp.Compare(a.number, b.number) }) {
		var d protocol.Declared
		if err := l.exchange(pair, p.declaration(true, declared[p]), &d); err != nil {
			return err
		}
		seed := p.seed.Load()
		if d.Empty && seed == nil {
			return fmt.Errorf("%v has come back, and its checkpoint lacks the key %q", l, p.spec.Key)
		}
		for _, span := range p.spans {
			if d.Empty && span.Server == l.server {
				if err := l.exchange(pair, p.setting(protocol.Set, span, *seed), nil); err != nil {
					return err
				}
			}
		}
	}
	var losses []protocol.Loss
	if err := l.exchange(pair, control(protocol.Meet, 1), &losses); err != nil {
		return err
	}
	l.mu.Lock()
	l.pair = pair
	l.mu.Unlock()
	r.noteLosses(l, losses)
	return l.exchange(pair, control(protocol.Meet, 2), nil)
}

// exchange makes one request on a pair that the link is not pumping yet.
func (l *link) exchange(pair *protocol.Pair, r *request, result any) error {
	if err := pair.Send(r.Message); err != nil {
		return err
	}
	head, err := pair.Next()
	if err != nil {
		return err
	}
	outcome, err := l.read(pair, head, r)
	if err = cmp.Or(err, outcome); err != nil || result == nil {
		return err
	}
	return json.Unmarshal(r.answer, result)
}

func (r *remote) noteLosses(l *link, losses []protocol.Loss) {
	r.mu.Lock()
	r.losses = append(r.losses, losses...)
	r.mu.Unlock()
	if r.config.Mode == Sync && r.comm.Rank() > 0 {
		return // all workers have lost the same
	}
	what := "nothing"
	if len(losses) > 0 {
		what = fmt.Sprintf("its part of steps %d to %d of %q", losses[0].First, losses[0].Last, losses[0].Key)
	}
	if len(losses) > 1 {
		what += fmt.Sprintf(", and steps of %d more keys", len(losses)-1)
	}
	r.log.Warn(fmt.Sprintf("tutti: %v is back, and has lost %s", l, what))
}
