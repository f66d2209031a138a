package comm

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/p2p"
	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/progress"
)

var quiet = slog.New(slog.DiscardHandler)

// pair returns the two ranks of a job, which end with the test.
func pair(t *testing.T, log *slog.Logger) (a, b *Comm) {
	config, err := job.FromEnv(func(c *job.Config) { c.Log = log })
	if err != nil {
		t.Fatal(err)
	}
	comms, err := Local(t.Context(), 2, config)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		for _, c := range comms {
			c.Abort(context.Canceled)
			if err := c.Close(); err != nil {
				t.Error(err)
			}
		}
	})
	return comms[0], comms[1]
}

func both(t *testing.T, a, b *Comm, fn func(c *Comm) error) {
	t.Helper()
	other := make(chan error)
	go func() { other <- fn(b) }()
	if err := errors.Join(fn(a), <-other); err != nil {
		t.Fatal(err)
	}
}

func floats(n int) buffer.View { return buffer.Of(make([]float32, n), elem.Float32) }

func sum(n int) *Call {
	return &Call{Request: plan.Request{Operation: plan.AllReduce, Type: elem.Float32, Op: elem.Sum, Count: n}, Dst: floats(n), Src: floats(n)}
}

// whileWaiting runs fn with c's lock, once c has a request.
func whileWaiting(c *Comm, fn func(*progress.Request)) {
	for r := (*progress.Request)(nil); r == nil; time.Sleep(time.Millisecond) {
		c.engine.Lock()
		if r = c.group.scope.Oldest(); r != nil {
			fn(r)
		}
		c.engine.Unlock()
	}
}

func TestASlowRankIsNamedAndWaitedFor(t *testing.T) {
	var log strings.Builder // written with the engine's lock
	a, b := pair(t, slog.New(slog.NewTextHandler(&log, nil)))
	result := make(chan error)
	go func() { result <- a.Collective(t.Context(), sum(1024)) }()
	whileWaiting(a, func(r *progress.Request) {
		for r.Ticks() < warnAfter {
			a.engine.Tick()
		}
		if want := "rank 0 has waited 30s in AllReduce #1 (float32 x 1024, Sum) for rank 1 (rank 1 is pid"; !strings.Contains(log.String(), want) {
			t.Errorf("the log says %q", log.String())
		}
	})
	if s := a.instance.activity(); s.Waited < 30*time.Second || !slices.Equal(s.WaitingFor, []int{1}) || s.Calls != 1 {
		t.Errorf("the status is %+v", s)
	}
	if err := errors.Join(b.Collective(t.Context(), sum(1024)), <-result); err != nil {
		t.Error(err)
	}
}

func TestACallWithoutArgumentsShowsNone(t *testing.T) {
	a, b := pair(t, quiet)
	barrier := func() *Call { return &Call{Request: plan.Request{Operation: plan.Barrier}} }
	started := a.Start(t.Context(), barrier())
	if got := a.instance.activity().Call; got != "Barrier #1" {
		t.Errorf("the call is shown as %q", got)
	}
	if err := errors.Join(b.Collective(t.Context(), barrier()), started.Wait()); err != nil {
		t.Error(err)
	}
}

func TestStartedCallsGoOnWithNobodyWaiting(t *testing.T) {
	a, b := pair(t, quiet)
	var started []*progress.Request
	for n := range 20 {
		started = append(started, a.Start(t.Context(), sum(1<<n)))
	}
	for n := range 20 {
		if err := b.Collective(t.Context(), sum(1<<n)); err != nil {
			t.Fatal(err)
		}
	}
	for _, r := range started {
		if <-r.Done(); r.Wait() != nil {
			t.Error(r.Wait())
		}
	}
}

func TestAFailureEndsTheCallsThatWaitForTheirTurn(t *testing.T) {
	a, _ := pair(t, quiet)
	cause := errors.New("enough")
	started := []*progress.Request{a.Start(t.Context(), sum(1)), a.Start(t.Context(), sum(1<<16)), a.Start(t.Context(), sum(1))}
	a.Abort(cause)
	for i, r := range slices.Backward(started) {
		if err := r.Wait(); !errors.Is(err, cause) {
			t.Errorf("call %d has the error %v", i, err)
		}
	}
}

// FuzzControls checks that a control message fails a communicator only with an error that can be printed.
func FuzzControls(f *testing.F) {
	f.Add(control{Comm: worldID, Question: &question{Calls: 1, Latest: []p2p.Signature{{Count: 1, Form: 1<<64 - 1}, {}, {}}}}.encode())
	f.Add(control{Comm: worldID, Peer: &peerControl{Rank: -5, Cause: "exited", Lost: true}}.encode())
	f.Add([]byte(`{"Comm":17,"Mismatch":{"Ranks":[1,2,3]},"Closed":true}`))
	f.Fuzz(func(t *testing.T, input []byte) {
		c, _ := pair(t, quiet)
		c.engine.Lock()
		c.history.add(named(callSplit))
		c.engine.Unlock()
		jobEvents{c.instance}.Message(1, input)
		if err := c.Err(); err != nil && strings.Contains(err.Error(), "(PANIC=") {
			t.Error(err)
		}
	})
}

func TestARankThatHasClosedMayExit(t *testing.T) {
	a, b := pair(t, quiet)
	closed := make(chan error)
	go func() { closed <- cmp.Or(b.Exchange(t.Context(), nil, []Message{{}}), b.Close()) }()
	for handled := false; !handled; time.Sleep(time.Millisecond) {
		a.engine.Lock()
		a.instance.inspect()
		if k := a.peers[1]; k != nil && k.bye {
			a.group.lose(1, job.ErrExited)
			handled = true
		}
		a.engine.Unlock()
	}
	if err := cmp.Or(<-closed, a.Err(), a.Exchange(t.Context(), []Message{{Peer: 1}}, nil)); err != nil {
		t.Error(err)
	}
}

func TestWhatFitsTheCreditNeedsNoReceiver(t *testing.T) {
	a, _ := pair(t, quiet)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	for _, kib := range []int{900, 450, 128} {
		if err := a.Exchange(ctx, nil, []Message{{Buf: floats(kib << 8), Peer: 1}}); err != nil {
			t.Errorf("sending %d KiB: %v", kib, err)
		}
	}
}

// A batch of short receives is started and left. Its messages are more than the link holds.
func TestSenderNeedNotWaitForItsReceiversWatchdog(t *testing.T) {
	a, b := pair(t, quiet)
	both(t, a, b, func(c *Comm) error {
		return c.Collective(t.Context(), &Call{Request: plan.Request{Operation: plan.Barrier}})
	})
	ticks := func() int {
		b.engine.Lock()
		defer b.engine.Unlock()
		return b.engine.Ticks()
	}
	var recvs, sends []Message
	for tag := range 700 {
		recvs = append(recvs, Message{Buf: buffer.Of(make([]int64, 1), elem.Int64), Peer: 0, Tag: tag})
		sends = append(sends, Message{Buf: buffer.Of([]int64{int64(tag)}, elem.Int64), Peer: 1, Tag: tag})
	}
	for range 20 { // a tick may come by chance
		before, received := ticks(), b.StartExchange(recvs, nil)
		err := a.Exchange(t.Context(), nil, sends)
		after := ticks()
		if err := errors.Join(err, received.Wait()); err != nil {
			t.Fatal(err)
		} else if after == before {
			return
		}
	}
	t.Error("each time, the sender has waited for a tick of the receiver's")
}
