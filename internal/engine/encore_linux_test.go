package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/shared"
	"github.com/tutti/tutti/internal/transport"
)

// A bench is one rank's two buffers, which it may exchange for others between calls.
type bench struct {
	*Comm
	t        *testing.T
	dst, src []float32
}

const benchFloats = 16 << 10

func newBench(t *testing.T, c *Comm) *bench {
	b := &bench{Comm: c, t: t}
	b.dst, b.src = b.mapped(), b.mapped()
	return b
}

// mapped returns a buffer with room to move in its segment.
func (b *bench) mapped() []float32 {
	mem, err := shared.Alloc(8 * benchFloats)
	if err != nil {
		panic(err)
	}
	b.t.Cleanup(func() { _ = shared.Free(mem) }) // unless change has
	return buffer.As[float32](mem)[:benchFloats]
}

// change does, now and then, one of the things after which the last call's windows are wrong.
func (b *bench) change(random *rand.Rand) error {
	buf := []*[]float32{&b.dst, &b.src}[random.IntN(2)]
	segment := shared.Find(buffer.Raw(*buf))
	switch what := random.IntN(40); {
	case what == 0:
		b.dst, b.src = b.src, b.dst
	case what == 1:
		time.Sleep(200 * time.Microsecond) // and the peer takes the general path
	case what == 2 && segment != nil:
		return segment.Renew()
	case what == 3 && segment != nil:
		*buf = buffer.As[float32](segment.File().Mem)[random.IntN(benchFloats):][:benchFloats]
	case what == 4 && segment != nil:
		*buf = make([]float32, benchFloats)
		return shared.Free(segment.File().Mem)
	case what == 5 && segment != nil:
		defer func() { *buf = b.mapped() }() // most likely at the same address
		return shared.Free(segment.File().Mem)
	case what < 8 && segment == nil:
		*buf = b.mapped()
	case what < 20 && segment == nil:
		*buf = make([]float32, benchFloats)
	}
	return nil
}

func (b *bench) fill(round int) {
	for i := range b.src {
		b.src[i] = float32((i + round) * (b.Rank() + 1))
	}
}

func (b *bench) check(round, factor int) error {
	for i, got := range b.dst {
		if got != float32((i+round)*factor) {
			return fmt.Errorf("element %d is %v on rank %d in round %d", i, got, b.Rank(), round)
		}
	}
	return nil
}

func view(s []float32) buffer.View { return buffer.Of(s, elem.Float32) }

// allReduce does as the root package does, and checks the result.
func (b *bench) allReduce(ctx context.Context, round int) error {
	b.fill(round)
	args := Args{Dst: view(b.dst), Src: view(b.src), Operation: plan.AllReduce, Op: elem.Sum}
	known, err := b.Repeat(ctx, &args)
	if !known {
		call := sum(benchFloats)
		call.Dst, call.Src = args.Dst, args.Src
		err = b.Run(ctx, &call, &args)
	}
	return cmp.Or(err, b.check(round, 3))
}

// roundTrip is the same for a message each way.
func (b *bench) roundTrip(ctx context.Context, round int) error {
	b.fill(round)
	other := 1 - b.Rank()
	steps := []func() error{
		func() error {
			if fit, err := b.TrySend(ctx, view(b.src), other, 0); fit {
				return err
			}
			return b.Exchange(ctx, nil, []Message{{Buf: view(b.src), Peer: other}})
		},
		func() error {
			if fit, err := b.TryRecv(ctx, view(b.dst), other, 0); fit {
				return err
			}
			return b.Exchange(ctx, []Message{{Buf: view(b.dst), Peer: other}}, nil)
		},
	}
	return cmp.Or(steps[b.Rank()](), steps[other](), b.check(round, other+1))
}

func benches(t *testing.T) (all [2]*bench) {
	a, b := roomyPair(t)
	return [2]*bench{newBench(t, a), newBench(t, b)}
}

func TestEitherRankMayChangeItsBuffersBetweenLikeCalls(t *testing.T) {
	for name, call := range map[string]func(*bench, context.Context, int) error{"AllReduce": (*bench).allReduce, "RoundTrip": (*bench).roundTrip} {
		t.Run(name, func(t *testing.T) {
			ranks := benches(t)
			both(t, ranks[0].Comm, ranks[1].Comm, func(c *Comm) (err error) {
				b, random := ranks[c.Rank()], rand.New(rand.NewPCG(1, uint64(c.Rank())))
				for round := 0; round < 3000 && err == nil; round++ {
					err = cmp.Or(call(b, t.Context(), round), b.change(random))
				}
				if err != nil {
					c.Abort(err)
				}
				return err
			})
		})
	}
}

func TestAnEncoreMakesNoWindow(t *testing.T) {
	ranks := benches(t)
	own := func() attachment {
		both(t, ranks[0].Comm, ranks[1].Comm, func(c *Comm) error { return ranks[c.Rank()].allReduce(t.Context(), 0) })
		return ranks[0].fusion.peers[0].own
	}
	first := own()
	if second := own(); second != first || !first.second.Mappable() {
		t.Errorf("the windows were %v and then %v", first, second)
	}

	// The peer looks through all early withdrawals since a window was made, and gives up after some thousands.
	e := ranks[0].engine
	e.lock()
	for p := e.peer(1); e.upsets < 5000; {
		w := p.mapper.Expose(buffer.Raw(ranks[0].src), false)
		p.withdraw(&w, true)
	}
	e.unlock()
	if third := own(); third == first {
		t.Error("windows were used again after an early withdrawal")
	}
}

func TestAnEncoreOnATrayTakesAnyOrdinaryBuffers(t *testing.T) {
	ranks := benches(t)
	a, round := ranks[0], 0
	call := func(ctx context.Context, b *bench) error {
		b.dst, b.src = make([]float32, benchFloats), make([]float32, benchFloats)
		return b.allReduce(ctx, round)
	}
	own := func() attachment {
		round++
		both(t, a.Comm, ranks[1].Comm, func(c *Comm) error { return call(t.Context(), ranks[c.Rank()]) })
		return a.fusion.peers[0].own
	}
	first := own()
	if second := own(); second != first || a.fusion.results[0] != nil || a.engine.trays.taken != 0 {
		t.Errorf("the windows were %v and then %v, and %d trays are still taken", first, second, a.engine.trays.taken)
	}

	a.engine.lock()
	busy := a.engine.trays.get(a.engine.log) // as another communicator would
	a.engine.unlock()
	if third := own(); third.window.Repeats(first.window) {
		t.Error("a tray that was taken has been used")
	}
	a.engine.lock()
	a.engine.trays.put(busy, false)
	a.engine.unlock()

	own()
	used := a.fusion.encore.tray
	ctx, cancel := context.WithCancel(t.Context())
	go whileWaiting(a.Comm, func(*request) { cancel() })
	if err := call(ctx, a); !errors.Is(err, context.Canceled) || used == nil || shared.Find(used) != nil {
		t.Errorf("a cancelled encore gave the error %v, and left its tray as %v", err, shared.Find(used))
	}
}

func TestACancelledEncoreTakesItsWindowsBack(t *testing.T) {
	ranks := benches(t)
	a, b := ranks[0], ranks[1]
	both(t, a.Comm, b.Comm, func(c *Comm) error { return ranks[c.Rank()].allReduce(t.Context(), 0) })
	own := a.fusion.peers[0].own
	ctx, cancel := context.WithCancel(t.Context())
	go whileWaiting(a.Comm, func(*request) { cancel() })
	if err := a.allReduce(ctx, 1); !errors.Is(err, context.Canceled) {
		t.Fatalf("got the error %v", err)
	}
	if err := b.allReduce(t.Context(), 1); err == nil || a.check(0, 3) != nil {
		t.Errorf("the late rank got the error %v, and left the other's result with the error %v", err, a.check(0, 3))
	}
	b.engine.lock()
	defer b.engine.unlock()
	for _, w := range []transport.Window{own.window, own.second} {
		if b.engine.peer(0).mapper.Exposed(w) {
			t.Errorf("the window %v is still exposed", w)
		}
	}
	if len(a.group.exposed) != 1 {
		t.Errorf("%d segments are to be renewed, want the result's", len(a.group.exposed))
	}
}

// The last slice of a long call has the plan of a short one, but its frames name the long one.
func TestAPartOfAnotherCallLeadsToNoEncore(t *testing.T) {
	ranks := benches(t)
	both(t, ranks[0].Comm, ranks[1].Comm, func(c *Comm) error {
		b := ranks[c.Rank()]
		b.dst, b.src = make([]float32, benchFloats), make([]float32, benchFloats)
		if err := cmp.Or(b.allReduce(t.Context(), 0), c.Collective(t.Context(), sum(plan.Slice/4+benchFloats))); err != nil {
			return err
		}
		if c.Rank() == 1 { // so that it works its frames out anew
			b.dst, b.src = b.mapped(), b.mapped()
		}
		return b.allReduce(t.Context(), 1)
	})
}
