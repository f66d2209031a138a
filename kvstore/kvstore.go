// Package kvstore is a parameter server: a store of tensors and embedding tables that a job's workers push
// gradients to, and pull values from.
//
//	st, err := kvstore.Open(ctx, c, kvstore.Config{Mode: kvstore.Sync, Optimizer: kvstore.SGD(0.1)})
//	...
//	defer st.Close()
//	err = st.Init(ctx, "w", tutti.Of(w))
//	for ... {
//		err = st.PushPull(ctx, "w", tutti.Of(w), tutti.Of(grad))
//	}
//
// One program runs with or without servers. "tutti run -n 4 --servers 2 -- program" starts them, and
// TUTTI_SERVERS names those that something else has started. With none, a synchronous store works by
// collectives, and each worker holds all of it; the workers then need to push the same keys in the same order.
//
// # Order and placement
//
// In a synchronous store, the nth pushes of all workers form a round, which is summed in rank order, so the bits are the
// same on any number of servers. PushRows waits for its round, and so does the call that follows a Push of that key. So
// workers must keep one order, or use [Store.Start]. A server holds one gradient for each worker and open round, and logs
// who delays one by 30 s.
//
// Values are dealt to the servers in blocks of up to 256 KiB, and rows by a hash. Stores may share servers. A store has
// up to 1,024 servers, a row 65,536 elements, a call 1 GiB of rows, and a table 2³¹ rows on each server.
//
// GPU buffers wait for their stream and pass through host memory. Without servers, optimizer or compression, a key stays
// on the GPU, and a push is an all-reduce on its stream.
//
// # Failures
//
// An unknown key, a wrong buffer, a full table and a checkpoint that cannot be written are errors that change
// nothing, and leave the store usable. Any other error fails it, and so does a context that ends during a
// call. In a synchronous store, a worker that dies or fails gives all others a [*tutti.PeerError]; in the
// other modes they go on. A connection to a server that is reset is made again. A server that dies costs nothing if its
// shard has a replica. Otherwise it is waited for, up to TUTTI_TIMEOUT for each replica, since it may be restarted from a
// checkpoint; see [Store.Lost].
package kvstore

import (
	"context"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/bridge"
	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/kv/client"
	"github.com/tutti/tutti/internal/kv/codec"
	"github.com/tutti/tutti/internal/kv/optimizer"
	"github.com/tutti/tutti/internal/kv/table"
	"github.com/tutti/tutti/internal/progress"
)

// A Store is a worker's end of a store. Any goroutine may call it. Calls on one key take effect in the order
// in which they were made.
type Store struct{ inner *client.Store }

func init() { client.Inside = func(s any) *client.Store { return s.(*Store).inner } }

// Open opens a store among the ranks of c, the workers, which all call it with the same config. It restores
// the newest checkpoint, if there is one. The store makes no further call on c.
func Open(ctx context.Context, c *tutti.Comm, config Config) (*Store, error) {
	s, err := client.Open(ctx, bridge.Engine(c), client.Config{
		Mode: client.Mode(config.Mode), Optimizer: optimizer.Optimizer(config.Optimizer),
		Staleness: config.Staleness, GeoSteps: config.GeoSteps,
		Compression: codec.Kind(config.Compression), Threshold: config.Threshold,
		Checkpoints: config.Checkpoints, CheckpointEvery: config.CheckpointEvery,
		Servers: config.Servers, Token: config.Token, Replicas: config.Replicas,
	})
	if err != nil {
		return nil, err
	}
	return &Store{s}, nil
}

// Close waits for this worker's calls, and frees its end of the store. It takes no checkpoint. It returns a
// failure that no call has returned yet, such as that of the latest periodic checkpoint. Closing twice, or closing nil, does nothing.
func (s *Store) Close() error {
	if s == nil {
		return nil
	}
	return s.inner.Close()
}

// Init makes a key with rank 0's value, unless a checkpoint has given it one. All workers call it, and their
// buffers stay as they are. A key is any text of up to 1,024 bytes. A second Init of one form does nothing.
func (s *Store) Init(ctx context.Context, key string, value tutti.Buffer) error {
	return s.InitWith(ctx, key, value, Optimizer{})
}

// InitWith is like Init, with an optimizer in place of the store's.
func (s *Store) InitWith(ctx context.Context, key string, value tutti.Buffer, o Optimizer) error {
	return s.inner.Init(ctx, key, bridge.View(value), optimizer.Optimizer(o))
}

// InitMany is Init for many keys at once. If one is refused, none is made.
func (s *Store) InitMany(ctx context.Context, values map[string]tutti.Buffer) error {
	views := make(map[string]buffer.View, len(values))
	for key, value := range values {
		views[key] = bridge.View(value)
	}
	return s.inner.InitMany(ctx, views)
}

// Push hands in a gradient. In a synchronous store, the nth pushes of all workers are summed. The key's
// optimizer takes a step on the gradient; without one, the sum becomes the value. It may wait for the other workers.
func (s *Store) Push(ctx context.Context, key string, grad tutti.Buffer) error {
	return s.inner.Do(ctx, "Push", client.Op{Key: key, Push: bridge.View(grad)})
}

// Pull copies a key's value to dst, once this worker's pushes have taken effect.
func (s *Store) Pull(ctx context.Context, key string, dst tutti.Buffer) error {
	return s.inner.Do(ctx, "Pull", client.Op{Key: key, Pull: bridge.View(dst)})
}

// PushPull is Push and then Pull, with both directions under way at once. dst may be grad.
func (s *Store) PushPull(ctx context.Context, key string, dst, grad tutti.Buffer) error {
	return s.inner.PushPull(ctx, key, bridge.View(dst), bridge.View(grad))
}

// InitTable makes a key that holds a table. All workers call it.
func (s *Store) InitTable(ctx context.Context, key string, t Table) error {
	config := table.Config{Width: t.Width, Seed: t.Seed, Uniform: t.Uniform, Normal: t.Normal, Admit: t.Admit, Evict: t.Evict, Limit: t.Limit}
	return s.inner.InitTable(ctx, key, config, optimizer.Optimizer(t.Optimizer))
}

// PushRows is Push for a table: grads has a row for each of ids, which may repeat, and be in any order. The
// gradients of one id are summed. In a synchronous store it waits for all workers, and one that has no ids pushes
// an empty slice.
func (s *Store) PushRows(ctx context.Context, key string, ids []uint64, grads tutti.Buffer) error {
	return s.inner.Do(ctx, "PushRows", client.Op{Key: key, IDs: ids, Push: bridge.View(grads)})
}

// PullRows copies the row of each of ids to dst, and makes those that the table lacks.
func (s *Store) PullRows(ctx context.Context, key string, ids []uint64, dst tutti.Buffer) error {
	return s.inner.Do(ctx, "PullRows", client.Op{Key: key, IDs: ids, Pull: bridge.View(dst)})
}

// PeekRows gives the same values as PullRows, but makes no row. It is for evaluation.
func (s *Store) PeekRows(ctx context.Context, key string, ids []uint64, dst tutti.Buffer) error {
	return s.inner.Do(ctx, "PeekRows", client.Op{Key: key, IDs: ids, Pull: bridge.View(dst), Peek: true})
}

// An Op is a push, a pull, or the one and then the other.
type Op struct {
	Key        string
	IDs        []uint64     // of a table's rows
	Push, Pull tutti.Buffer // leave out what is not wanted
	Peek       bool         // the pull makes no row
	Priority   int          // of the ops that wait for a server, those with more go first
}

// A Pending is a batch that [Store.Start] has begun.
type Pending struct{ call *progress.Request }

// Start begins a batch of ops on different keys, and returns at once. Leave their buffers and ids alone until
// it is done. If one op is wrong, or finds its table full, none is done.
func (s *Store) Start(ctx context.Context, ops ...Op) *Pending {
	inner := make([]client.Op, len(ops))
	for i, o := range ops {
		inner[i] = client.Op{Key: o.Key, IDs: o.IDs, Push: bridge.View(o.Push), Pull: bridge.View(o.Pull), Peek: o.Peek, Priority: o.Priority}
	}
	return &Pending{s.inner.Start(ctx, "Start", inner, func(err error) error { return err })}
}

// Done returns a channel that is closed when the batch is.
func (p *Pending) Done() <-chan struct{} { return p.call.Done() }

// Wait waits for the batch, and returns its error.
func (p *Pending) Wait() error { return p.call.Wait() }

// SetRate sets the learning rate for this worker's later pushes of the given keys or, with none, of all that
// there are. A synchronous step takes the rate of rank 0.
func (s *Store) SetRate(rate float64, keys ...string) error { return s.inner.SetRate(rate, keys...) }

// Step returns how many pushes of a key this worker has made, added to the step at which the checkpoint was
// taken. After Init, it is the step to resume from.
func (s *Store) Step(key string) (int, error) { return s.inner.Step(key) }

// Checkpoint saves all keys and their optimizers' state, and returns when they are on disk. Other calls go on
// meanwhile, if there is memory for a second copy. In a synchronous store all workers call it, and all shards are saved at
// one step. Otherwise any one calls it, and a living worker's push is saved whole or not at all.
//
// It also saves the rate from SetRate, and compression's residuals: outside Sync mode, those of each worker's last
// Checkpoint or Close. Unsent Geo changes are left out. A key that is opened with another kind of optimizer starts with a
// fresh state, and with another optimizer or rate it forgets SetRate. Until a checkpoint has a key, rank 0 keeps its first
// value for a server that restarts; outside Sync mode, all workers do.
func (s *Store) Checkpoint(ctx context.Context) error { return s.inner.Checkpoint(ctx) }

// LostSteps are steps of a key, from First to Last, that died with a server: its part of the key is as if they
// had not been taken. They are numbered as [Store.Step] counts them.
type LostSteps struct {
	Server      int
	Key         string
	First, Last int
}

// Lost returns what restarts of servers have cost this worker so far, oldest first. The log says so too. A
// synchronous store does not go on from such a loss: it fails, and the next Open restores one checkpoint whole.
func (s *Store) Lost() []LostSteps {
	var all []LostSteps
	for _, l := range s.inner.Lost() {
		all = append(all, LostSteps(l))
	}
	return all
}

// Stats describes some of a store's keys, together.
type Stats struct {
	Rows    int // of tables
	Bytes   int // on all servers, with the optimizers' state
	Dropped int // this worker's pushes that were too stale, in whole or in part
}

// Stats waits for this worker's calls, and then describes the given keys or, with none, all that there are.
func (s *Store) Stats(ctx context.Context, keys ...string) (Stats, error) {
	stats, err := s.inner.Stats(ctx, keys...)
	return Stats(stats), err
}

// Publish gives all workers a blob of up to 32 KiB, under a name that no other worker publishes. It does not
// wait for them. Blobs are apart from keys, and in no checkpoint.
func (s *Store) Publish(ctx context.Context, name string, blob []byte) error {
	return s.inner.Publish(ctx, name, blob)
}

// WaitFor returns the blob of that name, once it has been published. It gives up when a worker dies, when all
// others have closed the store, or when ctx ends, which here does not fail the store.
func (s *Store) WaitFor(ctx context.Context, name string) ([]byte, error) {
	return s.inner.WaitFor(ctx, name)
}
