package engine

import (
	"cmp"
	"context"
	"testing"
	"time"

	"github.com/tutti/tutti/internal/job"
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
