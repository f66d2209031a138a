package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/fault"
	"github.com/tutti/tutti/internal/kv/codec"
	"github.com/tutti/tutti/internal/kv/optimizer"
	"github.com/tutti/tutti/internal/kv/shard"
	"github.com/tutti/tutti/internal/kv/table"
	"github.com/tutti/tutti/internal/progress"
)

// A key is what a worker knows of one.
type key struct {
	shard.Spec
	codec codec.Codec
	base  uint64 // its step when the store was opened

	// Under the store's lock.
	rate   float64
	pushes uint64 // that have been begun
	saved  uint64 // pushes, at the latest checkpoint
	latest *progress.Request

	// For the call that has the key.
	taken    uint64 // pushes that have been done
	residual []float32
	held     *shard.Key // without servers
	resident buffer.View
	placed   *placement // with servers
	replica  *replica   // in geo mode
}

var errUnknown = errors.New("there is no such key; Init it first")

// Init makes a dense key. The zero optimizer stands for the store's.
func (s *Store) Init(ctx context.Context, name string, value buffer.View, o optimizer.Optimizer) error {
	return s.init(ctx, "Init", shard.Spec{Key: name, Type: shard.Type(value.Type()), Len: value.Len(), Optimizer: o}, value)
}

// InitTable makes a table, likewise.
func (s *Store) InitTable(ctx context.Context, name string, c table.Config, o optimizer.Optimizer) error {
	if err := c.Check(); err != nil {
		return inCall(naming("InitTable", name), err)
	}
	return s.init(ctx, "InitTable", shard.Spec{Key: name, Type: shard.Type(elem.Float32), Table: c, Optimizer: o}, buffer.View{})
}

func naming(call, key string) string { return fmt.Sprintf("%s(%.200q)", call, key) }

func (s *Store) init(ctx context.Context, call string, spec shard.Spec, value buffer.View) error {
	call, spec.Optimizer = naming(call, spec.Key), cmp.Or(spec.Optimizer, s.config.Optimizer)
	if err := spec.Check(); err != nil {
		return inCall(call, err)
	}
	if s.config.Mode != Sync && spec.Optimizer.Name == "" {
		return inCall(call, fmt.Errorf("the mode %s needs an optimizer; give the store or the key one", ModeNames[s.config.Mode]))
	}
	return s.alone(ctx, call, func() error {
		if known := s.lookUp(spec.Key); known != nil && known.Spec == spec {
			return nil
		} else if known != nil {
			has, given := known.Contrast(spec)
			return refusal{fmt.Errorf("the key has %s already, and cannot take %s", has, given)}
		}
		if s.config.Mode == Sync {
			_, err := s.agree(ctx, "the call", 0, call, spec.Form(), fmt.Sprintf("%+v", spec.Table), fmt.Sprintf("%+v", spec.Optimizer))
			if _, mismatch := err.(*fault.MismatchError); mismatch {
				return refusal{err} // on all workers
			} else if err != nil {
				return err
			}
		}
		return s.add(ctx, spec, value)
	})
}

func (s *Store) add(ctx context.Context, spec shard.Spec, value buffer.View) (err error) {
	if value.Device() != nil {
		if value, err = download(ctx, value); err != nil {
			return err
		}
	}
	k := &key{Spec: spec, codec: spec.Codec(s.config.codec()), rate: spec.Optimizer.Rate}
	if err := s.backend.init(ctx, k, value.Bytes()); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.keys[k.Key] = k
	return nil
}

func (s *Store) lookUp(name string) *key {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.keys[name]
}

// Step returns how many pushes of a key this worker has begun, on top of the step that it was restored at.
func (s *Store) Step(name string) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if k := s.keys[name]; k != nil {
		return int(k.base + k.pushes), nil
	}
	return 0, inCall(naming("Step", name), errUnknown)
}

// SetRate sets the rate for this worker's later pushes of the named keys or, with none, of all.
func (s *Store) SetRate(rate float64, names ...string) error {
	if err := optimizer.New(optimizer.SGD, rate).Check(); err != nil {
		return inCall("SetRate", err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, name := range names {
		if k := s.keys[name]; k == nil {
			return inCall(naming("SetRate", name), errUnknown)
		} else if k.Optimizer.Name == "" {
			return inCall(naming("SetRate", name), errors.New("the key has no optimizer"))
		}
	}
	for _, name := range names {
		s.keys[name].rate = rate
	}
	if len(names) == 0 {
		for _, k := range s.keys {
			k.rate = rate
		}
	}
	return nil
}

// encode compresses the part of a gradient that begins at an element.
func (k *key) encode(dst, gradient []byte, from int) {
	if k.residual == nil {
		k.residual = make([]float32, k.Len)
	}
	k.codec.Encode(dst, buffer.As[float32](gradient), k.residual[from:])
}
