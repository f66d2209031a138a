//go:build cgo && linux

package main

// #include "caller.h"
// #include "tutti_kv.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
	"time"
	"unsafe"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/cudart"
	"github.com/tutti/tutti/internal/kv/client"
	"github.com/tutti/tutti/internal/kv/codec"
	"github.com/tutti/tutti/internal/kv/optimizer"
	rows "github.com/tutti/tutti/internal/kv/table"
)

type store struct {
	*client.Store
	limit time.Duration
}

var stores = table[*store]{what: "store"}

// maxOps bounds a batch, so that a negative count is refused.
const maxOps = 1 << 24

// outcome marks the error of a call that has left s usable.
func (s *store) outcome(err error) error {
	if err != nil && !s.Failed() && !errors.Is(err, context.Canceled) && !errors.Is(err, context.DeadlineExceeded) && !errors.Is(err, errInterrupted) {
		return refusal{err}
	}
	return err
}

// withStore is guard for a function of a store.
func withStore(self *C.caller, handle C.tutti_kv, body func(*store) error) C.int {
	return guard(self, func() error {
		s, err := stores.get(handle)
		if err != nil {
			return err
		}
		return s.outcome(body(s))
	})
}

// waitOnStore is withStore for a function that may have to wait.
func waitOnStore(self *C.caller, handle C.tutti_kv, body func(context.Context, *store) error) C.int {
	return withStore(self, handle, func(s *store) error {
		return supervise(self, s.limit, func(ctx context.Context) error { return body(ctx, s) })
	})
}

// fill writes text to a C array, and cuts it if it must.
func fill(array []C.char, text string) {
	bytes := unsafe.Slice((*byte)(unsafe.Pointer(&array[0])), len(array))
	clear(bytes[copy(bytes[:len(bytes)-1], text):])
}

func optimizerOf(o *C.tutti_kv_optimizer) optimizer.Optimizer {
	if o == nil {
		return optimizer.Optimizer{}
	}
	name := append(o.name[:], 0)
	return optimizer.Optimizer{
		Name: C.GoString(&name[0]), Rate: float64(o.rate), Momentum: float64(o.momentum), Smoothing: float64(o.smoothing),
		Epsilon: float64(o.epsilon), WeightDecay: float64(o.weight_decay), Clip: float64(o.clip),
	}
}

//export core_kv_make_optimizer
func core_kv_make_optimizer(self *C.caller, name *C.char, rate C.double, out *C.tutti_kv_optimizer) C.int {
	return guard(self, func() error {
		o := optimizer.New(C.GoString(name), float64(rate))
		if err := o.Check(); err != nil {
			return refusal{err}
		} else if out == nil {
			return errNull("optimizer")
		}
		*out = C.tutti_kv_optimizer{
			rate: rate, momentum: C.double(o.Momentum), smoothing: C.double(o.Smoothing), epsilon: C.double(o.Epsilon), weight_decay: C.double(o.WeightDecay),
		}
		fill(out.name[:], o.Name)
		return nil
	})
}

func configOf(c *C.tutti_kv_config) (config client.Config) {
	if c == nil {
		return config
	}
	config = client.Config{
		Mode: client.Mode(min(c.mode, 255)), Optimizer: optimizerOf(&c.optimizer), Staleness: int(c.staleness), GeoSteps: int(c.geo_steps),
		Compression: codec.Kind(min(c.compression, 255)), Threshold: float64(c.threshold),
		Checkpoints: C.GoString(c.checkpoints), CheckpointEvery: int(c.checkpoint_every), Token: C.GoString(c.token),
	}
	if c.servers != nil {
		config.Servers = client.SplitServers(C.GoString(c.servers))
	}
	return config
}

//export core_kv_open
func core_kv_open(self *C.caller, handle C.tutti_comm, config *C.tutti_kv_config, out *C.tutti_kv) C.int {
	return withComm(self, handle, func(c *communicator) error {
		if out == nil {
			return errNull("kv")
		}
		*out = 0
		adoptEnvironment()
		return supervise(self, c.limit(), func(ctx context.Context) error {
			return c.InTurn(ctx, func() error {
				s, err := client.Open(ctx, c.Comm, configOf(config))
				if err == nil {
					*out = stores.add(&store{s, c.limit()})
				} else if client.Refused(err) {
					return refusal{err}
				}
				return err
			})
		})
	})
}

//export core_kv_close
func core_kv_close(self *C.caller, handle C.tutti_kv) C.int {
	return guard(self, func() error {
		s, err := stores.take(handle)
		if err != nil {
			return err
		}
		return supervise(self, 0, func(ctx context.Context) error {
			defer context.AfterFunc(ctx, func() { s.Abort(context.Cause(ctx)) })()
			return s.Close()
		})
	})
}

//export core_kv_init
func core_kv_init(self *C.caller, handle C.tutti_kv, key *C.char, value unsafe.Pointer, count C.size_t, typ C.tutti_type,
	o *C.tutti_kv_optimizer, at *C.tutti_place) C.int {
	return waitOnStore(self, handle, func(ctx context.Context, s *store) error {
		p, err := placeOf(at)
		if err != nil {
			return err
		}
		view, err := p.view("value", value, uint64(count), typ)
		if err != nil {
			return err
		}
		return s.Init(ctx, C.GoString(key), view, optimizerOf(o))
	})
}

//export core_kv_init_table
func core_kv_init_table(self *C.caller, handle C.tutti_kv, key *C.char, t *C.tutti_kv_table) C.int {
	return waitOnStore(self, handle, func(ctx context.Context, s *store) error {
		if t == nil {
			return errNull("table")
		}
		return s.InitTable(ctx, C.GoString(key), rows.Config{
			Width: int(t.width), Seed: uint64(t.seed), Uniform: float64(t.uniform), Normal: float64(t.normal),
			Admit: int(t.admit), Evict: int(t.evict), Limit: int(min(t.limit, math.MaxInt)),
		}, optimizerOf(&t.optimizer))
	})
}

func opOf(o *C.tutti_kv_op) (op client.Op, p place, err error) {
	op = client.Op{Key: C.GoString(o.key), Peek: o.peek != 0, Priority: int(o.priority)}
	if o.push == nil && o.pull == nil {
		return op, p, errNull("a buffer")
	}
	p, err = placeOf(&o.place)
	if err == nil && o.id_count > 0 {
		if _, err = (place{}).view("ids", unsafe.Pointer(o.ids), uint64(o.id_count), C.TUTTI_UINT64); err == nil {
			op.IDs = unsafe.Slice((*uint64)(o.ids), o.id_count)
		}
	}
	if err == nil && o.push != nil {
		op.Push, err = p.view("push", o.push, uint64(o.count), o._type)
	}
	if err == nil && o.pull != nil {
		op.Pull, err = p.view("pull", o.pull, uint64(o.count), o._type)
	}
	return op, p, err
}

// nameOf returns what errors call a batch that is waited for.
func nameOf(ops []client.Op) (name string) {
	switch {
	case len(ops) != 1:
		return "start"
	case ops[0].Push.Type() != 0 && ops[0].Pull.Type() != 0:
		return "push_pull"
	case ops[0].Peek:
		return "peek_rows"
	case ops[0].Push.Type() != 0:
		name = "push"
	default:
		name = "pull"
	}
	if len(ops[0].IDs) > 0 {
		name += "_rows"
	}
	return name
}

// opsOf also returns those streams of the ops that libcudart has made.
func opsOf(list *C.tutti_kv_op, count C.size_t) (ops []client.Op, streams []*cudart.Shared, err error) {
	if count > maxOps || list == nil && count > 0 {
		return nil, nil, refuse("there cannot be %d ops at %p", count, list)
	}
	ops = make([]client.Op, count)
	for i := range ops {
		var p place
		if ops[i], p, err = opOf(&unsafe.Slice(list, count)[i]); err != nil {
			return nil, nil, refuse("the key %.200q: %w", ops[i].Key, err)
		} else if p.shared != nil {
			streams = append(streams, p.shared)
		}
	}
	return ops, streams, nil
}

func onDevice(o client.Op) bool { return o.Push.Device() != nil || o.Pull.Device() != nil }

//export core_kv_init_many
func core_kv_init_many(self *C.caller, handle C.tutti_kv, list *C.tutti_kv_op, count C.size_t) C.int {
	return waitOnStore(self, handle, func(ctx context.Context, s *store) error {
		ops, _, err := opsOf(list, count)
		if err != nil {
			return err
		}
		values := make(map[string]buffer.View, len(ops))
		for _, o := range ops {
			if _, twice := values[o.Key]; twice || o.Pull.Type() != 0 || o.IDs != nil {
				return refuse("the key %.200q needs one op, with a value as its push and no pull or ids", o.Key)
			}
			values[o.Key] = o.Push
		}
		return s.InitMany(ctx, values)
	})
}

//export core_kv_start
func core_kv_start(self *C.caller, handle C.tutti_kv, list *C.tutti_kv_op, count C.size_t, out *C.tutti_pending) C.int {
	return withStore(self, handle, func(s *store) error {
		ops, streams, err := opsOf(list, count)
		if err != nil {
			return err
		} else if out == nil && s.Servers() > 0 && !slices.ContainsFunc(ops, onDevice) { // so only the engine waits
			return s.Do(&supervisor{Context: context.Background(), self: self, timeout: s.limit}, nameOf(ops), ops...)
		}
		done, err := cudart.Queue(streams...)
		if err != nil {
			return err
		} else if out == nil {
			defer done()
			return supervise(self, s.limit, func(ctx context.Context) error { return s.Do(ctx, nameOf(ops), ops...) })
		}
		ctx, release := context.WithTimeout(context.Background(), cmp.Or(s.limit, math.MaxInt64))
		*out = requests.add(request{Request: s.Start(ctx, "start", ops, func(err error) error {
			release()
			done()
			return s.outcome(err)
		})})
		return nil
	})
}

// keysOf returns no key for NULL, which stands for all.
func keysOf(key *C.char) []string {
	if key == nil {
		return nil
	}
	return []string{C.GoString(key)}
}

//export core_kv_set_rate
func core_kv_set_rate(self *C.caller, handle C.tutti_kv, key *C.char, rate C.double) C.int {
	return withStore(self, handle, func(s *store) error {
		return s.SetRate(float64(rate), keysOf(key)...)
	})
}

//export core_kv_step
func core_kv_step(self *C.caller, handle C.tutti_kv, key *C.char, out *C.uint64_t) C.int {
	return withStore(self, handle, func(s *store) error {
		if out == nil {
			return errNull("step")
		}
		step, err := s.Step(C.GoString(key))
		*out = C.uint64_t(step)
		return err
	})
}

//export core_kv_checkpoint
func core_kv_checkpoint(self *C.caller, handle C.tutti_kv) C.int {
	return waitOnStore(self, handle, func(ctx context.Context, s *store) error { return s.Checkpoint(ctx) })
}

//export core_kv_stats
func core_kv_stats(self *C.caller, handle C.tutti_kv, key *C.char, out *C.tutti_kv_info) C.int {
	return waitOnStore(self, handle, func(ctx context.Context, s *store) error {
		if out == nil {
			return errNull("stats")
		}
		stats, err := s.Stats(ctx, keysOf(key)...)
		out.rows, out.bytes, out.dropped = C.uint64_t(stats.Rows), C.uint64_t(stats.Bytes), C.uint64_t(stats.Dropped)
		return err
	})
}

//export core_kv_lost
func core_kv_lost(self *C.caller, handle C.tutti_kv, list *C.tutti_kv_lost_steps, room C.size_t, count *C.size_t) C.int {
	return withStore(self, handle, func(s *store) error {
		if count == nil || list == nil && room > 0 {
			return errNull("lost or count")
		}
		losses := s.Lost()
		*count = C.size_t(len(losses))
		out := unsafe.Slice(list, min(room, *count))
		for i := range out {
			out[i].first, out[i].last, out[i].server = C.uint64_t(losses[i].First), C.uint64_t(losses[i].Last), C.int(losses[i].Server)
			fill(out[i].key[:], losses[i].Key)
		}
		return nil
	})
}

//export core_kv_publish
func core_kv_publish(self *C.caller, handle C.tutti_kv, name *C.char, blob unsafe.Pointer, size C.size_t) C.int {
	return withStore(self, handle, func(s *store) error {
		view, err := place{}.view("blob", blob, uint64(size), C.TUTTI_UINT8)
		if err != nil {
			return err
		}
		return s.Publish(context.Background(), C.GoString(name), view.Bytes())
	})
}

//export core_kv_wait_for
func core_kv_wait_for(self *C.caller, handle C.tutti_kv, name *C.char, dst unsafe.Pointer, room C.size_t, size *C.size_t, seconds C.double) C.int {
	return withStore(self, handle, func(s *store) error {
		if size == nil || dst == nil && room > 0 {
			return errNull("blob or size")
		}
		return supervise(self, cmp.Or(duration(seconds), s.limit), func(ctx context.Context) error {
			blob, err := s.WaitFor(ctx, C.GoString(name))
			if *size = C.size_t(len(blob)); *size > room {
				return refuse("the blob has %d bytes, and there is room for %d", *size, room)
			}
			copy(unsafe.Slice((*byte)(dst), len(blob)), blob)
			return err
		})
	})
}
