package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"testing"
	"time"

	"github.com/tutti/tutti/internal/contest"
	"github.com/tutti/tutti/internal/transport"
)

// both runs fn on each of two ranks.
func both(t *testing.T, a, b *Comm, fn func(c *Comm) error) {
	t.Helper()
	other := make(chan error)
	go func() { other <- fn(b) }()
	if err := errors.Join(fn(a), <-other); err != nil {
		t.Fatal(err)
	}
}

func TestTheCutGoesToWhereBothEndsFinishTogether(t *testing.T) {
	const size = 64 << 10
	var h habit
	for _, slowdown := range []int{3, 1, 100} { // the receiver's time for a byte, where the sender takes 1
		for range 1000 {
			mine := h.receiverPart(size)
			h.balance(mine*slowdown < size-mine)
		}
		want := max(size/(1+slowdown), 3*size/16)
		if got := h.receiverPart(size); got < want-size/16 || got > want+size/16 {
			t.Errorf("a receiver that is %d times as slow copies %d bytes, want about %d", slowdown, got, want)
		}
	}
}

func TestASenderFollowsTheFasterRoute(t *testing.T) {
	a, b := roomyPair(t)
	barrier := func(c *Comm) error { return c.Collective(t.Context(), sum(1)) }
	for _, faster := range []route{routeStaged, routeKernel, routeStaged} {
		b.engine.lock()
		p := b.engine.peer(0)
		h := p.habit(minOrdinary)
		for i := 0; i < 1000 || h.route() != faster && i < 1100; i++ { // a trial may be under way
			took := time.Second
			if h.route() != faster {
				took *= 3
			}
			p.learn(timing{h.route(), contest.Now() - took}, minOrdinary)
		}
		b.engine.unlock()
		both(t, a, b, func(c *Comm) error { return cmp.Or(barrier(c), barrier(c)) })

		a.engine.lock()
		p = a.engine.peer(1)
		if offers, other := p.repaysOffer(minOrdinary, usage{}), p.repaysOffer(2*minOrdinary, usage{}); offers != (faster == routeKernel) || !other {
			t.Errorf("where %s is faster, the sender offers that size: %t; and another: %t", routeNames[faster], offers, other)
		}
		a.engine.unlock()
	}
}

// roomyPair returns two linked ranks that offer messages as if each had a core.
func roomyPair(t *testing.T) (a, b *Comm) {
	a, b = pair(t, slog.New(slog.DiscardHandler))
	both(t, a, b, func(c *Comm) error {
		err := c.Collective(t.Context(), sum(1))
		c.engine.lock()
		defer c.engine.unlock()
		c.engine.crowding.here = false
		return err
	})
	return a, b
}

// unreadable is a link whose peer the kernel does not let read ordinary memory.
type unreadable struct{ transport.Mapper }

func (unreadable) Expose([]byte, bool) transport.Window { return transport.Window{} }

func TestWhatFitsTheCreditNeedsNoReceiver(t *testing.T) {
	for _, refused := range []bool{false, true} {
		a, _ := roomyPair(t)
		a.engine.lock()
		if p := a.engine.peer(1); refused {
			p.direct, p.mapper = unreadable{p.mapper}, unreadable{p.mapper}
		}
		a.engine.unlock()
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		for _, kib := range []int{900, 450, 128} {
			buf := floats(kib << 8)
			fit, err := a.TrySend(ctx, buf, 1, 0)
			if !fit {
				err = a.Exchange(ctx, nil, []Message{{Buf: buf, Peer: 1}})
			}
			if err != nil {
				t.Errorf("sending %d KiB, where the kernel refuses (%t): %v", kib, refused, err)
			}
		}
		cancel()
	}
}

func TestTimingsNeverDecideWhetherASendReturns(t *testing.T) {
	a, b := roomyPair(t)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	both(t, a, b, func(c *Comm) error {
		other := 1 - c.Rank()
		for i := range 60 {
			n := []int{minOrdinary, 3*turn + 4}[i%2] / 4
			src, dst := floats(n), floats(n)
			src.Bytes()[4*n-1] = byte(2*i + c.Rank())
			first := func() error { return c.Exchange(ctx, nil, []Message{{Buf: src, Peer: other}}) }
			second := func() error { return c.Exchange(ctx, []Message{{Buf: dst, Peer: other}}, nil) }
			if i%3 == 0 && c.Rank() == 0 { // in turn, which gives the contest something to time
				first, second = second, first
			}
			if err := cmp.Or(first(), second()); err != nil {
				return err
			}
			if got := dst.Bytes()[4*n-1]; got != byte(2*i+other) {
				return fmt.Errorf("message %d to rank %d ends in %d", i, c.Rank(), got)
			}
		}
		return nil
	})
}
