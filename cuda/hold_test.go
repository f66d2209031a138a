//go:build linux && !tutti_static

package cuda_test

import (
	"errors"
	"os"
	"testing"
	"time"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/bridge"
	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/gputest"
	"github.com/tutti/tutti/internal/gpu/stream"
	"github.com/tutti/tutti/internal/plan"
)

// behindTheBack waits for the stream as another library would, which asks tutti nothing.
func (r *rank) behindTheBack() <-chan error {
	done := make(chan error, 1)
	go func() { done <- r.driver.Sync(r.handle()) }()
	return done
}

// Rank 2 gives up. Rank 0 hears of it, and its stream runs through the calls, which must not let that of rank 1 go on.
func TestStreamIsHeldUntilTheProgramKnows(t *testing.T) {
	t.Parallel()
	three := layout{name: "3processes", processes: []int{0, 1, 2}}
	relayed := layout{name: "3hosts", processes: []int{0, 1, 2}, transport: "tcp"}
	for _, l := range []layout{three, distinct, relayed, {name: "served", processes: []int{0, 1, 2}, servers: []int{1, 1, 1}}, twoServers} {
		for _, form := range []string{"call", "replay"} {
			if form == "replay" && l.servers != nil { // there, a replay makes the calls again
				continue
			}
			t.Run(l.name+"-"+form, func(t *testing.T) {
				t.Parallel()
				run(t, []layout{l}, oneQueue(false), func(host *rank) {
					host.apart(func(r *rank) { checkHold(host, r, form == "replay") })
				})
			})
		}
	}
}

func checkHold(host, r *rank, replay bool) {
	b := upload[int32](r, 1)
	sum := func() { r.must(r.AllReduce(r.ctx, b, b, tutti.Sum)) }
	if sum(); replay {
		graph := gputest.Capture(r, r.driver, r.handle(), sum)
		defer graph.Destroy()
		sum = func() { graph.Launch(r.handle()) }
	}
	r.must(r.stream.Sync(r.ctx))
	if r.Rank() != 2 {
		sum()
	}
	passed := r.behindTheBack()
	if r.must(host.Barrier(r.ctx)); r.Rank() == 2 {
		r.Abort(errors.New("enough"))
	} else if r.Rank() == 0 {
		r.refused(r.stream.Sync(r.ctx), "enough")
	}
	if r.must(host.Barrier(r.ctx)); r.Rank() == 1 {
		<-bridge.Engine(r.Comm).Failed()
		select {
		case <-passed:
			r.Fatal("the stream has gone on, and the program does not know")
		case <-time.After(500 * time.Millisecond):
		}
		r.refused(r.Err(), "enough")
	}
	r.must(<-passed)
}

func TestProgramThatNeverAsksIsEnded(t *testing.T) {
	t.Parallel()
	l := twoProcesses
	l.env, l.lastWords = []string{"TUTTI_TIMEOUT=5s"}, map[int]string{0: "ending rank 0, since a GPU call has failed.*rank 1 .*exited"}
	run(t, []layout{l}, oneQueue(false), func(r *rank) {
		b := upload[int32](r, 1)
		if r.must(r.outcome(r.AllReduce(r.ctx, b, b, tutti.Sum))); r.Rank() == 1 {
			r.must(r.Recv(r.ctx, tutti.Buffer{}, 0, 0))
			os.Exit(victimStatus)
		}
		r.must(r.AllReduce(r.ctx, b, b, tutti.Sum))
		_ = bridge.Engine(r.Comm).StartExchange(nil, []comm.Message{{Peer: 1}}) // whose error nobody sees
		r.Errorf("the stream has gone on, with the error %v", <-r.behindTheBack())
	})
}

// A death fails both communicators, whose calls are on one stream. The program closes the later one first.
func TestOneTellingFreesAllCommunicators(t *testing.T) {
	t.Parallel()
	run(t, []layout{twoProcesses}, oneQueue(false), func(r *rank) {
		second, err := r.Split(r.ctx, 0, 0)
		r.must(err)
		b := upload[int32](r, 1)
		both := func() {
			r.must(r.AllReduce(r.ctx, b, b, tutti.Sum))
			r.must(second.AllReduce(r.ctx, b, b, tutti.Sum))
		}
		both()
		if r.must(r.stream.Sync(r.ctx)); r.Rank() == 1 {
			r.must(r.Recv(r.ctx, tutti.Buffer{}, 0, 0))
			os.Exit(victimStatus)
		}
		both()
		_ = bridge.Engine(r.Comm).StartExchange(nil, []comm.Message{{Peer: 1}})
		if err := second.Close(); !errors.Is(err, stream.ErrAbandoned) || !errors.As(err, new(*tutti.PeerError)) {
			r.Fatalf("Close returned %v", err)
		}
		r.must(<-r.behindTheBack())
		r.refused(r.stream.Sync(r.ctx), "exited")
		if !r.Failed() {
			os.Exit(victimStatus)
		}
	})
}

// Rank 0 runs so far ahead that the failure finds it inside a call, whose error nobody has seen yet.
func TestBackgroundCallTellsNothing(t *testing.T) {
	if gputest.Real() {
		t.Skip("the driver's queue may fill first, and then keeps the call")
	}
	t.Parallel()
	run(t, []layout{twoProcesses}, oneQueue(false), func(host *rank) {
		host.apart(func(r *rank) {
			b := upload[int32](r, 1)
			r.must(r.outcome(r.AllReduce(r.ctx, b, b, tutti.Sum)))
			if r.must(host.Barrier(r.ctx)); r.Rank() == 1 {
				time.Sleep(time.Second)
				r.Abort(errors.New("enough"))
				return
			}
			r.must(r.AllReduce(r.ctx, b, b, tutti.Sum))
			passed, inner := r.behindTheBack(), bridge.Engine(r.Comm)
			sum := comm.Call{Request: plan.Request{Operation: plan.AllReduce, Op: elem.Sum}, Dst: bridge.View(b), Src: bridge.View(b)}
			for err := inner.Check(&sum); err == nil; {
				err = inner.Collective(stream.Background, &sum)
			}
			select {
			case <-passed:
				r.Fatal("the stream has gone on, and the program does not know")
			case <-time.After(2 * time.Second):
			}
			r.refused(r.Err(), "enough")
			r.must(<-passed)
		})
	})
}
