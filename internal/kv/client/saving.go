package client

import (
	"context"
	"errors"
	"fmt"

	"github.com/tutti/tutti/internal/bridge"
	"github.com/tutti/tutti/internal/kv/checkpoint"
	"github.com/tutti/tutti/internal/kv/codec"
	"github.com/tutti/tutti/internal/kv/shard"
	"github.com/tutti/tutti/internal/progress"
)

// maxFailures is how many periodic checkpoints in a row may fail before the store does.
const maxFailures = 3

// saving is a store's checkpoints. The cut of each is an exclusive call, which waits for the one before to be on disk.
type saving struct {
	writing *progress.Request // the latest
	asked   int               // calls of Checkpoint

	// Under the store's lock.
	failures int   // of periodic ones, in a row
	failure  error // the latest of those, unless a call of Checkpoint has come since
}

// leads reports whether this worker makes cuts.
func (s *Store) leads() bool { return s.config.Mode != Sync || s.comm.Rank() == 0 }

// savesTogether reports whether a checkpoint needs something of each worker, at the same step.
func (s *Store) savesTogether() bool {
	return s.config.Mode == Sync && s.config.Compression != codec.None
}

// gather has the store hold what only the workers have. In a synchronous store it is collective.
func (s *Store) gather(ctx context.Context, call string) error {
	if s.config.Mode == Sync {
		if _, err := s.agree(ctx, "the call", 0, call); err != nil {
			return err
		}
	}
	if err := s.backend.handIn(ctx); err != nil || !s.savesTogether() {
		return err
	}
	return bridge.Comm(s.comm).Barrier(ctx)
}

// cut begins a checkpoint. The outcome of the request is what end makes of the checkpoint's.
func (s *Store) cut(ctx context.Context, periodic bool, end func(error) error) (*progress.Request, error) {
	if err := s.awaitWriting(ctx); err != nil {
		return nil, err
	}
	write, err := s.backend.cut(ctx, periodic)
	if err != nil && !Refused(err) {
		return nil, err
	} else if write == nil && err == nil {
		return nil, nil
	}
	e := s.comm.Engine()
	e.Lock()
	defer e.Unlock()
	s.writing = e.Go(func() error {
		if err == nil {
			err = write()
		}
		if err != nil && err != errRestarted && !Refused(err) {
			err = s.fail(err)
		}
		return end(err)
	})
	return s.writing, nil
}

func (s *Store) awaitWriting(ctx context.Context) error {
	if s.writing != nil {
		if done, _ := s.writing.WaitContext(ctx); !done {
			return causeOf(ctx)
		}
	}
	return context.Cause(s.life)
}

func (s *Store) savePeriodically(ctx context.Context) (err error) {
	if s.config.Mode != Sync || s.savesTogether() {
		err = s.gather(ctx, "a periodic checkpoint")
	}
	if err == nil && s.leads() {
		_, err = s.cut(ctx, true, s.notePeriodic)
	}
	return err
}

func (s *Store) notePeriodic(err error) error {
	s.mu.Lock()
	if err == errRestarted {
		s.log.Warn("tutti: a server's restart has cost a periodic checkpoint; the one before it stays")
	} else if err == nil {
		s.failures, s.failure = 0, nil
	} else if Refused(err) {
		s.failures, s.failure = s.failures+1, err
		s.log.Error("tutti: a periodic checkpoint has failed; the one before it stays", "cause", err)
	}
	failures := s.failures
	if s.mu.Unlock(); failures == maxFailures {
		s.fail(fmt.Errorf("%d periodic checkpoints in a row have failed: %v", failures, err))
	}
	return nil
}

// finishSaving is for when all calls are done. It returns why the last checkpoint has failed, if it was periodic.
func (s *Store) finishSaving() error {
	if s.writing != nil {
		_ = s.writing.Wait() // that is for whoever asked for it
	}
	if s.failure != nil {
		return fmt.Errorf("the latest periodic checkpoint has failed: %v", s.failure)
	}
	return nil
}

// Checkpoint is collective in a synchronous store.
func (s *Store) Checkpoint(ctx context.Context) error {
	const name = "Checkpoint"
	if s.config.Checkpoints == "" {
		return inCall(name, errNoFolder)
	}
	number, err := 0, errRestarted
	for err == errRestarted {
		var writing *progress.Request
		if err := s.alone(ctx, name, func() (err error) {
			if number == 0 {
				s.asked++
				number, err = s.asked, s.gather(ctx, name)
			}
			if err == nil && s.leads() {
				writing, err = s.cut(ctx, false, func(err error) error { return s.noteSaved(number, err) })
			}
			return err
		}); err != nil {
			return err
		}
		done := true
		if writing == nil {
			err = s.awaitSaved(ctx, number)
		} else if done, err = writing.WaitContext(ctx); !done {
			err = causeOf(ctx)
		}
	}
	if err == nil {
		s.mu.Lock()
		s.beginPeriod()
		s.mu.Unlock()
	}
	return inCall(name, s.report(err))
}

func (s *Store) noteSaved(number int, err error) error {
	if err != nil && !Refused(err) {
		return err
	}
	s.mu.Lock()
	if s.failure = nil; err == nil { // the program hears how things stand
		s.failures = 0
	}
	if s.mu.Unlock(); s.config.Mode == Sync {
		s.postSaved(number, err)
	}
	return err
}

// awaitSaved returns what has become of a checkpoint that rank 0 leads.
func (s *Store) awaitSaved(ctx context.Context, number int) error {
	var text string
	err := s.awaitNotes(ctx, func(n *noteState) (found bool, _ error) {
		text, found = n.saved[number]
		delete(n.saved, number)
		return found, nil
	})
	if err == nil && text != "" {
		return refusal{errors.New(text)}
	}
	return err
}

// describe adds what this worker knows to the keys of a checkpoint, at its cut.
func (s *Store) describe(keys []shard.Meta) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for i := range keys {
		meta := &keys[i]
		k := s.keys[meta.Key]
		if k == nil {
			continue
		}
		if meta.Rate = nil; k.rate != k.Optimizer.Rate {
			meta.Rate = new(k.rate)
		}
		meta.Vetoed = k.vetoed
	}
}

func (s *Store) logRestored(found checkpoint.Restored, err error) {
	if err != nil || found.Number == 0 {
		return
	}
	path := checkpoint.Folder(s.config.Checkpoints).Path(found.Number)
	for _, damage := range found.Damaged {
		s.log.Warn("tutti: passing over a checkpoint", "cause", damage, "using", path)
	}
	s.log.Info("tutti: restored the store", "from", path)
}

// adopt gives k what a checkpoint says of it.
func (s *Store) adopt(k *key, base uint64, rate *float64, forgotten string) {
	if k.base = base; rate != nil {
		k.rate = *rate
	}
	if forgotten != "" && s.comm.Rank() == 0 {
		s.log.Warn("tutti: dropping the checkpoint's optimizer state, which the key's new optimizer cannot use", "key", k.Key, "old", forgotten)
	}
}
