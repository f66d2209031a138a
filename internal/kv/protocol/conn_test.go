package protocol

import (
	"context"
	"errors"
	"net"
	"sync"
	"testing"

	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/progress"
)

type accepted chan *Conn

func (a accepted) Accept(c *Conn) { a <- c }
func (accepted) Attended(int)     {}

// causes is a Handler that gets no message.
type causes struct {
	Handler
	got chan error
}

func (causes) Full() bool           { return false }
func (causes) Turn() bool           { return false }
func (c causes) Closed(cause error) { c.got <- cause }

// A primary takes a CloseError to mean that its backup has given the shard up, and goes on without an election.
func TestALinkThatBreaksAtOneEndIsNoCloseAtTheOther(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	n, err := NewNetwork("the one secret", job.Config{})
	must(err)
	defer n.Close()
	e, err := progress.New(progress.Policy{})
	must(err)
	defer e.Close()
	socket, err := net.Listen("tcp", "127.0.0.1:0")
	must(err)

	var running sync.WaitGroup
	defer running.Wait()
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	conns, h := make(accepted, 1), causes{got: make(chan error, 2)}
	running.Go(func() { n.Serve(ctx, socket, conns) })
	near, err := n.Dial(ctx, socket.Addr().String(), Route{Transports: []string{"tcp"}})
	must(err)
	far := <-conns
	e.Lock()
	near.Start(e, h, &running)
	far.Start(e, h, &running)
	near.Fail(errors.New("connection reset"))
	e.Unlock()
	for range 2 {
		cause := <-h.got
		if _, given := cause.(CloseError); given || cause == ErrExited {
			t.Errorf("an end has the cause %#v", cause)
		}
	}
}
