// Package client is a worker's end of a store. It checks calls, puts them in order, and hands them to the
// servers or, if there are none, to collectives.
package client

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"

	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/fault"
	"github.com/tutti/tutti/internal/kv/protocol"
	"github.com/tutti/tutti/internal/progress"
)

// A Store is for any number of goroutines.
//
// Invariants:
//   - A call runs after the earlier ones that share a key with it, and so has its keys to itself. An
//     exclusive call runs after all earlier ones, and before all later ones. Only those use collectives.
//   - An error fails the store, unless it is a refusal. Failing ends every call, and none returns while
//     anything still touches its buffers.
type Store struct {
	config  Config
	comm    *comm.Comm // the store's own, so that the program's collectives may run beside it
	log     *slog.Logger
	backend backend
	notes   noteState
	all     []*key // for exclusive calls
	saving

	life    context.Context // ends with the cause of the store's failure
	end     context.CancelCauseFunc
	watcher sync.WaitGroup

	mu        sync.Mutex
	keys      map[string]*key
	exclusive *progress.Request   // the latest such call
	since     []*progress.Request // the calls after it that may not be done
	calls     uint64
	closed    bool
	reported  bool           // a call has returned the failure
	dropped   map[string]int // pushes, by key
	losses    []protocol.Loss
}

// Inside returns the Store in a *kvstore.Store. That package sets it.
var Inside func(public any) *Store

// A backend holds the values. Its methods are called as calls run.
type backend interface {
	// init makes keys, or finds them restored and adopts them. The values are in host memory.
	init(ctx context.Context, keys []*key, values [][]byte) error

	// do does ops, whose buffers are in host memory unless their key is resident. If it refuses one, it does none.
	do(ctx context.Context, ops []*op) error

	// handIn has the store hold, for checkpoints, what only this worker has.
	handIn(ctx context.Context) error

	// cut begins a checkpoint by itself, whatever the other workers are doing. write ends it, while calls go on. It is
	// nil if another worker has taken this periodic one.
	cut(ctx context.Context, periodic bool) (write func() error, err error)

	replicated(ctx context.Context) (bool, error)
	usage(ctx context.Context) (map[string]protocol.Usage, error)
	transport() string
	close() error
}

// A refusal is the error of a call that has left the store usable.
type refusal struct{ error }

func (r refusal) Unwrap() error { return r.error }

// Refused reports whether err is a refusal.
func Refused(err error) bool {
	_, refused := errors.AsType[refusal](err)
	return refused
}

var errClosed = errors.New("the store is closed")

func inCall(name string, err error) error {
	if err == nil {
		return nil
	}
	return &callError{name, err}
}

type callError struct {
	name string
	err  error
}

func (e *callError) Error() string {
	text := strings.TrimPrefix(e.err.Error(), "tutti: ")
	return "tutti: kvstore." + e.name + ": " + strings.TrimSuffix(text, "; call Shrink to go on without it") // a store has no Shrink
}

func (e *callError) Unwrap() error { return e.err }

// Open is collective.
func Open(ctx context.Context, parent *comm.Comm, config Config) (_ *Store, err error) {
	defer func() { err = inCall("Open", err) }()
	if ctx == nil || parent == nil {
		return nil, errors.New("the context or the communicator is nil")
	}
	if err := config.complete(); err != nil {
		return nil, refusal{err}
	}
	s := &Store{config: config, log: parent.Config().Log, keys: map[string]*key{}, dropped: map[string]int{}}
	if s.comm, err = parent.Split(ctx, 0, parent.Rank()); err != nil {
		return nil, err
	}
	s.life, s.end = context.WithCancelCause(context.Background())
	s.watcher.Go(func() { s.watch(parent) })
	if _, err = s.agree(ctx, "the store's Config", 0, config.String()); err == nil {
		err = s.connect(ctx)
	}
	if err != nil {
		err = s.fail(err)
		s.reported = true
		_ = s.Close()
		return nil, err
	}
	return s, nil
}

func (s *Store) connect(ctx context.Context) error {
	if len(s.config.Servers) == 0 {
		l := &local{Store: s}
		s.backend = l
		return l.open(ctx)
	}
	r := &remote{Store: s}
	if s.backend = r; s.config.Mode == Geo {
		s.backend = &geo{remote: r}
	}
	return r.open(ctx)
}

// watch fails a synchronous store with its workers, and any store that outlives its job.
func (s *Store) watch(parent *comm.Comm) {
	var own, program <-chan struct{}
	if s.config.Mode == Sync {
		own, program = s.comm.Failed(), parent.Failed()
	}
	select {
	case <-own:
		s.fail(s.comm.Err())
	case <-program:
		s.fail(parent.Err())
	case <-s.comm.Life().Done():
		s.fail(comm.ErrClosed)
	case <-s.life.Done():
	}
}

// fail fails the store, and returns the first cause.
func (s *Store) fail(cause error) error {
	s.end(cause)
	cause = context.Cause(s.life)
	// Each worker hears of a lost one for itself, and would otherwise blame this one.
	if _, lost := errors.AsType[*fault.PeerError](cause); cause != errClosed && !(lost && s.config.Mode == Sync) {
		s.comm.Abort(cause)
	}
	return cause
}

// failOn has the store fail if ctx ends before stop is called.
func (s *Store) failOn(ctx context.Context) (stop func() bool) {
	return context.AfterFunc(ctx, func() { s.cancel(ctx) })
}

// cancel fails the store because ctx has ended.
func (s *Store) cancel(ctx context.Context) { s.fail(causeOf(ctx)) }

func causeOf(ctx context.Context) error {
	err := ctx.Err()
	if cause := context.Cause(ctx); cause != err {
		err = fmt.Errorf("%w (%w)", err, cause)
	}
	return err
}

// Close waits for the calls that have begun, and returns a failure that none has returned.
func (s *Store) Close() error {
	s.mu.Lock()
	closed, before := s.closed, s.unfinished()
	s.closed = true
	s.mu.Unlock()
	if closed {
		return nil
	}
	for _, r := range before {
		if r != nil {
			_ = r.Wait() // that is for whoever made the call
		}
	}
	err := s.finishSaving()
	if s.backend != nil {
		err = errors.Join(err, s.backend.close())
	}
	s.comm.Post([]byte{noteLeft})
	if s.life.Err() != nil {
		s.comm.Abort(context.Cause(s.life))
	}
	if closing := s.comm.Close(); s.config.Mode == Sync && closing != nil {
		s.end(closing)
	}
	s.end(errClosed)
	s.watcher.Wait()
	if cause := context.Cause(s.life); cause != errClosed && !s.reported {
		err = cause
	}
	return inCall("Close", err)
}

// Stats is kvstore.Stats, which says what its fields mean.
type Stats struct{ Rows, Bytes, Dropped int }

// Stats sums over the named keys or, with none, over all, also those that only a checkpoint has named.
func (s *Store) Stats(ctx context.Context, names ...string) (stats Stats, err error) {
	var all map[string]protocol.Usage
	err = s.alone(ctx, "Stats", func() (err error) {
		all, err = s.backend.usage(ctx)
		return err
	})
	if err != nil {
		return stats, err
	}
	for _, name := range names {
		if _, found := all[name]; !found {
			return stats, inCall(naming("Stats", name), errUnknown)
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for name, usage := range all {
		if len(names) == 0 || slices.Contains(names, name) {
			stats = Stats{stats.Rows + usage.Rows, stats.Bytes + usage.Bytes, stats.Dropped + s.dropped[name]}
		}
	}
	return stats, nil
}

// Replicated reports whether each shard is on two servers, and its primary at home.
func (s *Store) Replicated(ctx context.Context) (all bool, err error) {
	err = s.alone(ctx, "Replicated", func() (err error) {
		all, err = s.backend.replicated(ctx)
		return err
	})
	return all, err
}

// Lost returns the steps that have died with servers so far.
func (s *Store) Lost() []protocol.Loss {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.losses)
}

// Failed reports whether the store has failed, as opposed to being usable or closed.
func (s *Store) Failed() bool { return s.life.Err() != nil && context.Cause(s.life) != errClosed }

// Abort fails the store.
func (s *Store) Abort(cause error) { _ = s.fail(cause) }

// Servers returns their number.
func (s *Store) Servers() int { return len(s.config.Servers) }

// Transport names what the store's data travels over.
func (s *Store) Transport() string { return s.backend.transport() }
