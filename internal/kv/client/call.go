package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/kv/protocol"
	"github.com/tutti/tutti/internal/progress"
)

// An Op is kvstore.Op, which says what its fields mean.
type Op struct {
	Key        string
	IDs        []uint64
	Push, Pull buffer.View
	Peek       bool
	Priority   int
}

// given tells the zero buffer from one that is merely empty.
func given(v buffer.View) bool { return v.Type() != 0 || v.Len() > 0 }

// An op is one that has been checked.
type op struct {
	Op
	key    *key
	number uint64 // of its push, once it runs
	rate   float64

	// With servers.
	requests []*request
	end      func() // for when those are finished
	vetoed   bool   // its push has had a round, which changed nothing
}

// usable returns why no call can begin, or nil. The caller holds mu.
func (s *Store) usable(ctx context.Context) error {
	switch {
	case ctx == nil:
		return errors.New("the context is nil")
	case s.closed:
		return errClosed
	case s.life.Err() != nil:
		s.reported = true
		return context.Cause(s.life)
	}
	return ctx.Err()
}

// unfinished returns calls whose end is that of all. The caller holds mu.
func (s *Store) unfinished() []*progress.Request { return append(slices.Clone(s.since), s.exclusive) }

// A call is one that has been checked.
type call struct {
	name      string // without its key, if it has ops
	exclusive bool
	ops       []*op
	body      func() error
}

// enqueue gives a call its place in the order: as a request that runs fn or, if that is nil, one for the caller to
// run. The caller holds mu.
func (s *Store) enqueue(c call, fn func() error) *progress.Request {
	e := s.comm.Engine()
	e.Lock()
	defer e.Unlock()
	if c.exclusive {
		s.exclusive, s.since = e.Go(fn, s.unfinished()...), nil
		return s.exclusive
	}
	after := []*progress.Request{s.exclusive}
	for _, o := range c.ops {
		after = append(after, o.key.latest)
	}
	r := e.Go(fn, after...)
	for _, o := range c.ops {
		o.key.latest = r
	}
	if len(s.since) == cap(s.since) {
		s.since = slices.DeleteFunc(s.since, (*progress.Request).Finished)
		s.since = slices.Grow(s.since, len(s.since))
	}
	s.since = append(s.since, r)
	return r
}

// run runs a call whose turn has come.
func (s *Store) run(c call) error {
	err := context.Cause(s.life)
	if err == nil {
		err = c.body()
	}
	if err == nil {
		return nil
	} else if len(c.ops) == 1 {
		c.name = naming(c.name, c.ops[0].Key)
	}
	return inCall(c.name, s.report(err))
}

// report returns what a call does for err, which fails the store unless it is a refusal.
func (s *Store) report(err error) error {
	if err != nil && !Refused(err) {
		err = s.fail(err)
		s.mu.Lock()
		s.reported = true
		s.mu.Unlock()
	}
	return err
}

// inTurn runs a call on this goroutine. The caller holds mu, which it releases.
func (s *Store) inTurn(ctx context.Context, c call) error {
	r := s.enqueue(c, nil)
	s.mu.Unlock()
	return r.Run(ctx, func() { s.cancel(ctx) }, func() error { return s.run(c) })
}

// alone makes an exclusive call.
func (s *Store) alone(ctx context.Context, name string, body func() error) error {
	s.mu.Lock()
	if err := s.usable(ctx); err != nil {
		s.mu.Unlock()
		return inCall(name, err)
	}
	return s.inTurn(ctx, call{name: name, exclusive: true, body: body})
}

// Do does ops, as the call of that name.
func (s *Store) Do(ctx context.Context, name string, ops ...Op) error {
	s.mu.Lock()
	c, err := s.begin(ctx, name, ops)
	if err != nil {
		s.mu.Unlock()
		return err
	}
	return s.inTurn(ctx, c)
}

// PushPull is Do for an op that needs both of its buffers. With one missing, it would silently be half done.
func (s *Store) PushPull(ctx context.Context, key string, dst, grad buffer.View) error {
	if given(dst) != given(grad) {
		return inCall(naming("PushPull", key), errors.New("one of the two buffers is missing"))
	}
	return s.Do(ctx, "PushPull", Op{Key: key, Push: grad, Pull: dst})
}

// Start is like Do, but returns at once. The request's outcome is what finish makes of the call's.
func (s *Store) Start(ctx context.Context, name string, ops []Op, finish func(error) error) *progress.Request {
	s.mu.Lock()
	c, err := s.begin(ctx, name, ops)
	if err != nil {
		s.mu.Unlock()
		return progress.Refused(finish(err))
	}
	defer s.mu.Unlock()
	stop := s.failOn(ctx)
	return s.enqueue(c, func() error {
		stop()
		return finish(s.run(c))
	})
}

// begin checks and counts ops. The caller holds mu.
func (s *Store) begin(ctx context.Context, name string, asked []Op) (c call, err error) {
	if err := s.usable(ctx); err != nil && len(asked) == 1 {
		return c, inCall(naming(name, asked[0].Key), err)
	} else if err != nil {
		return c, inCall(name, err)
	}
	ops := make([]*op, len(asked))
	s.calls++
	for i, a := range asked {
		o := &op{Op: a, key: s.keys[a.Key]}
		if err := o.check(s.config.Mode == Geo); err != nil {
			return c, inCall(naming(name, a.Key), err)
		} else if o.key.named == s.calls {
			return c, inCall(naming(name, a.Key), errors.New("the key is in the batch twice"))
		}
		ops[i], o.key.named = o, s.calls
	}
	save := s.count(ops)
	return call{name, save || len(s.config.Servers) == 0, ops, func() error {
		if save {
			if err := s.savePeriodically(ctx); err != nil {
				return err
			}
		}
		return s.take(ctx, ops)
	}}, nil
}

// count counts the pushes, and reports whether a periodic checkpoint is due before them. That is before the
// first push that would take any key past the period, when the other keys have had the step before too.
func (s *Store) count(ops []*op) (save bool) {
	every := uint64(s.config.CheckpointEvery)
	if every > 0 && slices.ContainsFunc(ops, func(o *op) bool { return given(o.Push) && o.key.pushes >= o.key.saved+every }) {
		s.beginPeriod()
		save = s.leads() || s.savesTogether()
	}
	for _, o := range ops {
		if given(o.Push) {
			o.key.pushes++
			o.rate = o.key.rate
		}
	}
	return save
}

// take numbers the pushes of ops, and does them. If they are refused, they do not count.
func (s *Store) take(ctx context.Context, ops []*op) error {
	for _, o := range ops {
		if given(o.Push) {
			o.number = o.key.taken + 1
		}
	}
	err := s.doStaged(ctx, ops)
	if err != nil && Refused(err) && s.config.Mode == Sync && s.comm.Size() > 1 && len(pushing(ops)) == 0 {
		// The others would not hear of this refusal, and would wait for the push that follows. That can be refused on all.
		for _, o := range ops {
			o.Peek = o.key.Sparse()
		}
		err = s.doStaged(ctx, ops)
	}
	refused := err != nil && Refused(err)
	for _, o := range ops {
		if given(o.Push) && (!refused || o.vetoed) {
			o.key.taken++
		}
		if o.vetoed {
			o.key.vetoed++
		}
	}
	if refused {
		s.mu.Lock()
		defer s.mu.Unlock()
		for _, o := range pushing(ops) {
			o.key.pushes--
		}
	}
	return err
}

// pushing returns the ops that have a push.
func pushing(ops []*op) []*op {
	return slices.DeleteFunc(slices.Clone(ops), func(o *op) bool { return !given(o.Push) })
}

// grows reports whether o may add to a table.
func (o *op) grows() bool {
	return len(o.IDs) > 0 && (given(o.Push) || !o.Peek && o.key.Table.Admit <= 1)
}

// beginPeriod notes that all pushes so far have had their checkpoint. The caller holds mu.
func (s *Store) beginPeriod() {
	for _, k := range s.keys {
		k.saved = k.pushes
	}
}

func (o *op) check(geo bool) error {
	k := o.key
	switch {
	case k == nil:
		return errUnknown
	case !given(o.Push) && !given(o.Pull):
		return errors.New("there is no buffer to push or to pull")
	case !k.Sparse() && (o.IDs != nil || o.Peek):
		return fmt.Errorf("the key holds %s, and has no rows", k.Form())
	case o.Push.Overlaps(o.Pull) && o.Push.Addr() != o.Pull.Addr():
		return errors.New("the two buffers overlap, and are not the same")
	}
	want := k.Len
	if k.Sparse() {
		if most := protocol.MaxBody / max(4*k.RowLen(geo), 8); len(o.IDs) > most {
			return fmt.Errorf("%d ids are over the limit of %d in one call", len(o.IDs), most)
		}
		want = len(o.IDs) * k.Table.Width
	}
	for _, v := range []buffer.View{o.Push, o.Pull} {
		switch {
		case !given(v) || v.Type() == k.Elem() && v.Len() == want:
		case k.Sparse() && len(o.IDs) == 0 && v.Len() > 0:
			return fmt.Errorf("the key holds %s, and the call has no ids", k.Form())
		case k.Sparse():
			return fmt.Errorf("the key holds %s, so %d ids need float32 x %d, but the buffer is %v x %d", k.Form(), len(o.IDs), want, v.Type(), v.Len())
		default:
			return fmt.Errorf("the key holds %s, but the buffer is %v x %d", k.Form(), v.Type(), v.Len())
		}
	}
	return nil
}

// about says which key of a batch an error is about.
func (o *op) about(batch []*op, err error) error {
	if err == nil || len(batch) == 1 {
		return err
	}
	return fmt.Errorf("the key %q: %w", o.Key, err)
}

// worse returns the one of two errors that fails the store, or else the first.
func worse(a, b error) error {
	if b != nil && Refused(a) && !Refused(b) {
		return b
	}
	return cmp.Or(a, b)
}
