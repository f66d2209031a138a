package engine

import (
	"cmp"
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/transport"
)

func TestALostLinkMakesRoomForStripes(t *testing.T) {
	config, err := job.FromEnv(func(c *job.Config) { c.Transports, c.Streams = []string{"tcp"}, 2 })
	if err != nil {
		t.Fatal(err)
	}
	const last = maxStriped + 1
	comms, err := Local(t.Context(), last+1, config)
	if err != nil {
		t.Fatal(err)
	}
	for _, c := range comms {
		defer c.Close()
		defer c.Abort(context.Canceled)
	}
	e := comms[0].engine
	// load makes the link to a rank look busy, and returns how many connections that gets it.
	load := func(rank int) int {
		sent := comms[0].Exchange(t.Context(), nil, []Message{{Peer: rank}})
		if err := cmp.Or(sent, comms[rank].Exchange(t.Context(), []Message{{}}, nil)); err != nil {
			t.Fatal(err)
		}
		e.lock()
		defer e.unlock()
		p := e.peers[rank]
		p.carried = stripeAfter
		for p.considerStriping(); p.striping.dialling; e.lock() {
			e.unlock()
			time.Sleep(time.Millisecond)
		}
		return p.striping.Connections()
	}
	for rank := 1; rank < last; rank++ {
		if got := load(rank); got != 2 {
			t.Fatalf("link %d has %d connections", rank, got)
		}
	}
	if got := load(last); got != 1 {
		t.Fatalf("the link past the limit has %d connections", got)
	}
	handler{e}.Gone(1, job.ErrLeft)
	if got := load(last); got != 2 {
		t.Errorf("with one link gone, the next has %d connections", got)
	}
}

// exhausted is a link in a process that has no descriptor left.
type exhausted struct{ transport.Striper }

func (exhausted) Add(net.Conn) (int, error) { return 0, syscall.EMFILE }

func TestARankWithNoDescriptorForAStripeBlamesNoPeer(t *testing.T) {
	t.Setenv("TUTTI_TRANSPORT", "tcp")
	a, b := pair(t, slog.New(slog.DiscardHandler))
	both(t, a, b, func(c *Comm) error { return c.Collective(t.Context(), sum(1)) })
	near, far := net.Pipe()
	defer near.Close()
	go func() { _, _ = io.Copy(io.Discard, far) }()
	a.engine.lock()
	p := a.engine.peers[1]
	p.striping.Striper = exhausted{p.striping.Striper}
	added := p.acceptStripe(near)
	a.engine.unlock()
	if added || !errors.Is(a.Err(), syscall.EMFILE) {
		t.Errorf("added: %t; the error is %v", added, a.Err())
	}
}
