package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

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
	named  uint64 // the latest call that has it

	// For the call that has the key.
	taken    uint64 // pushes that have been numbered
	vetoed   uint64 // those of them whose rounds have changed nothing
	residual []float32
	held     *shard.Key // without servers
	resident buffer.View
	placed   *placement // with servers
	own      *ownCopy   // in geo mode
}

var errUnknown = errors.New("there is no such key; Init it first")

// Init makes a dense key. The zero optimizer stands for the store's.
func (s *Store) Init(ctx context.Context, name string, value buffer.View, o optimizer.Optimizer) error {
	return s.init(ctx, "Init", []shard.Spec{dense(name, value, o)}, []buffer.View{value})
}

// InitMany makes dense keys with the store's optimizer: all or, if one is refused, none.
func (s *Store) InitMany(ctx context.Context, values map[string]buffer.View) error {
	var specs []shard.Spec
	var views []buffer.View
	for _, name := range slices.Sorted(maps.Keys(values)) {
		specs, views = append(specs, dense(name, values[name], optimizer.Optimizer{})), append(views, values[name])
	}
	return s.init(ctx, "InitMany", specs, views)
}

func dense(name string, value buffer.View, o optimizer.Optimizer) shard.Spec {
	return shard.Spec{Key: name, Type: shard.Type(value.Type()), Len: value.Len(), Optimizer: o}
}

// InitTable makes a table, as Init does a dense key.
func (s *Store) InitTable(ctx context.Context, name string, c table.Config, o optimizer.Optimizer) error {
	if err := c.Check(); err != nil {
		return inCall(naming("InitTable", name), err)
	}
	return s.init(ctx, "InitTable", []shard.Spec{{Key: name, Type: shard.Type(elem.Float32), Table: c, Optimizer: o}}, make([]buffer.View, 1))
}

func naming(call, key string) string { return fmt.Sprintf("%s(%.200q)", call, key) }

// maxInit is how many keys one call may make, so that their names fit a message.
const maxInit = 1 << 20

func (s *Store) init(ctx context.Context, call string, specs []shard.Spec, values []buffer.View) error {
	if len(specs) > maxInit {
		return inCall(call, fmt.Errorf("%d keys are over the limit of %d in one call", len(specs), maxInit))
	}
	for i := range specs {
		spec := &specs[i]
		spec.Optimizer = cmp.Or(spec.Optimizer, s.config.Optimizer)
		if err := spec.Check(); err != nil {
			return inCall(naming(call, spec.Key), err)
		} else if s.config.Mode != Sync && spec.Optimizer.Name == "" {
			return inCall(naming(call, spec.Key), fmt.Errorf("the mode %s needs an optimizer; give the store or the key one", ModeNames[s.config.Mode]))
		}
	}
	name := call
	if len(specs) == 1 {
		name = naming(call, specs[0].Key)
	}
	return s.alone(ctx, name, func() error {
		var keys []*key
		var fresh []buffer.View
		for i, spec := range specs {
			if known := s.lookUp(spec.Key); known == nil {
				keys, fresh = append(keys, &key{Spec: spec, codec: spec.Codec(s.config.codec()), rate: spec.Optimizer.Rate}), append(fresh, values[i])
			} else if known.Spec != spec {
				has, given := known.Contrast(spec)
				return refusal{fmt.Errorf("the key %.200q has %s already, and cannot take %s", spec.Key, has, given)}
			}
		}
		if keys == nil {
			return nil
		} else if err := s.agreeOnKeys(ctx, call, keys); err != nil {
			return err
		}
		return s.add(ctx, keys, fresh)
	})
}

// agreeOnKeys refuses keys that differ among the workers of a synchronous store, on all of them.
func (s *Store) agreeOnKeys(ctx context.Context, call string, keys []*key) error {
	if s.config.Mode != Sync {
		return nil
	}
	var texts []string
	for _, k := range keys {
		if texts = append(texts, naming(call, k.Key), k.Form()); len(keys) > 1 {
			texts[len(texts)-1] += fmt.Sprintf(" for %.200q", k.Key)
		}
	}
	_, err := s.agree(ctx, "the call", 0, append(texts, fmt.Sprintf("%+v", keys[0].Table), fmt.Sprintf("%+v", keys[0].Optimizer))...)
	if _, mismatch := err.(*fault.MismatchError); mismatch {
		return refusal{err}
	}
	return err
}

func (s *Store) add(ctx context.Context, keys []*key, views []buffer.View) (err error) {
	values := make([][]byte, len(views))
	for i, value := range views {
		if value.Device() != nil {
			if value, err = download(ctx, value); err != nil {
				return err
			}
		}
		values[i] = value.Bytes()
	}
	if err := s.backend.init(ctx, keys, values); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, k := range keys {
		s.keys[k.Key], s.all = k, append(s.all, k)
	}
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
	k.codec.Encode(dst, buffer.As[float32](gradient), k.residuals()[from:])
}

func (k *key) residuals() []float32 {
	if k.residual == nil {
		k.residual = make([]float32, k.Len)
	}
	return k.residual
}
