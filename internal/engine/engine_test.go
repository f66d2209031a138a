package engine

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"math"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/machine"
	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/shared"
	"github.com/tutti/tutti/internal/transport"
)

// A transcript collects a log. The engine writes to it with its lock held.
type transcript struct{ strings.Builder }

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

func floats(n int) buffer.View { return buffer.Of(make([]float32, n), elem.Float32) }

func sum(n int) Call {
	return Call{plan.Request{Operation: plan.AllReduce, Type: elem.Float32, Op: elem.Sum, Count: n}, floats(n), floats(n)}
}

// whileWaiting runs fn with c's lock, once c has a request.
func whileWaiting(c *Comm, fn func(*request)) {
	for done := false; !done; time.Sleep(time.Millisecond) {
		c.engine.lock()
		if done = len(c.engine.requests) > 0; done {
			fn(c.engine.requests[0])
		}
		c.engine.unlock()
	}
}

func TestASlowRankIsNamedAndWaitedFor(t *testing.T) {
	var log transcript
	a, b := pair(t, slog.New(slog.NewTextHandler(&log, nil)))
	result := make(chan error)
	go func() { result <- a.Collective(t.Context(), sum(1024)) }()
	whileWaiting(a, func(r *request) {
		r.ticks = warnAfter - 1
		a.engine.inspect()
		if want := "rank 0 has waited 30s in AllReduce #1 (float32 x 1024, Sum) for rank 1 (rank 1 is pid"; !strings.Contains(log.String(), want) {
			t.Errorf("the log says %q", log.String())
		}
	})
	if s := a.engine.activity(); s.Waited < 30*time.Second || !slices.Equal(s.WaitingFor, []int{1}) || s.Calls != 1 {
		t.Errorf("the status is %+v", s)
	}
	if mine, theirs := b.Collective(t.Context(), sum(1024)), <-result; mine != nil || theirs != nil {
		t.Error(mine, theirs)
	}
}

// The sender sees only its link close, and of two ranks with like news the lower one is believed.
func TestAFrameThatMakesNoSenseIsNamedOnBothRanks(t *testing.T) {
	for sender := range 2 {
		var ranks [2]*Comm
		ranks[0], ranks[1] = pair(t, slog.New(slog.DiscardHandler))
		a, b := ranks[sender], ranks[1-sender]
		result := make(chan error)
		go func() { result <- b.Collective(t.Context(), sum(4)) }()
		if mine, theirs := a.Collective(t.Context(), sum(4)), <-result; mine != nil || theirs != nil {
			t.Fatal(mine, theirs)
		}
		a.engine.lock()
		a.engine.peer(1-sender).signal(&header{kind: again - 1}, nil)
		a.engine.unlock()
		go func() { result <- b.Collective(t.Context(), sum(4)) }()
		mine := a.Collective(t.Context(), sum(4))
		if mine == nil { // the peer sends its operand before it reads
			mine = a.Collective(t.Context(), sum(4))
		}
		for _, err := range []error{mine, <-result} {
			if err == nil || !strings.Contains(err.Error(), errProtocol.Error()) {
				t.Errorf("after rank %d has sent nonsense, a call gives the error %v", sender, err)
			}
		}
	}
}

func TestACorruptRingIsNamedOnBothRanks(t *testing.T) {
	a, b := pair(t, slog.New(slog.DiscardHandler))
	both(t, a, b, func(c *Comm) error { return c.Collective(t.Context(), sum(4)) })
	b.engine.lock()
	b.engine.peer(0).broken(linkError(transport.ErrCorrupt))
	b.engine.unlock()
	for _, c := range []*Comm{a, b} {
		err := c.Collective(t.Context(), sum(4))
		if err == nil || !strings.Contains(err.Error(), transport.ErrCorrupt.Error()) || c == b && !strings.Contains(err.Error(), "rank 0 (host") {
			t.Errorf("rank %d gets the error %v", c.Rank(), err)
		}
	}
}

func TestACallWithoutArgumentsShowsNone(t *testing.T) {
	a, b := pair(t, slog.New(slog.DiscardHandler))
	barrier := Call{Request: plan.Request{Operation: plan.Barrier}}
	result := make(chan error)
	go func() { result <- a.Collective(t.Context(), barrier) }()
	whileWaiting(a, func(r *request) {
		if got := r.describe(); got != "Barrier #1" {
			t.Errorf("the call is shown as %q", got)
		}
	})
	if mine, theirs := b.Collective(t.Context(), barrier), <-result; mine != nil || theirs != nil {
		t.Error(mine, theirs)
	}
}

// The express path builds and reads headers as words.
func TestHeaderWords(t *testing.T) {
	sig := signature{count: 1, root: -2, kind: 3, typ: 4, op: 5, flags: 6}
	h := header{sig: sig, comm: 7, key: 8, size: 9, history: 0xfedcba98, credit: 0xabcd, kind: frameOffer, busy: true}
	w := h.words()
	if [2]uint64(w[:2]) != sig.words() || signatureFrom(sig.words()) != sig || w[wordComm] != 7 || w[wordKey] != 8 || w[wordSize] != 9 ||
		creditOf(w[wordTail]) != 0xabcd || w[wordTail] != tail(h.kind, h.history, true)|0xabcd<<creditShift || w[wordTail]&tailMask != tail(h.kind, h.history, false) {
		t.Errorf("%+v has the words %x", h, *w)
	}
}

func TestThresholds(t *testing.T) {
	epyc, xeon := machine.Info{Cache: 32 << 20, CoreCache: 1 << 20}, machine.Info{Cache: 48 << 20, CoreCache: 2 << 20, Mesh: true}
	for name, test := range map[string]struct {
		info        machine.Info
		ranks, cpus int
		want        thresholds
	}{
		"no mesh":              {epyc, 2, 2, thresholds{16 << 20, 16 << 20, math.MaxInt}},
		"cores to spare":       {xeon, 2, 32, thresholds{3 << 20, 3 << 19, 256 << 10}},
		"four ranks to a core": {xeon, 8, 2, thresholds{3 << 18, 3 << 17, 256 << 10}},
		"all of the cache":     {xeon, 24, 32, thresholds{2 << 20, 1 << 20, 256 << 10}},
	} {
		test.info.CPUs = make([]int, test.cpus)
		c := crowding{here: test.ranks > test.cpus, ranks: test.ranks, cacheShare: test.info.Cache / test.ranks}
		if got := thresholdsFor(test.info, c); got != test.want {
			t.Errorf("%s: got %+v, want %+v", name, got, test.want)
		}
	}
}

// script is a link that delivers given bytes, and swallows what it is sent.
type script struct{ loopback }

func (*script) Send(head, body []byte) (int, error) { return len(head) + len(body), nil }

func (s *script) Peek(least, _ int) ([]byte, error) {
	if s.pending.Len() < least {
		return nil, nil
	}
	return s.pending.Bytes(), nil
}

// FuzzFrames feeds a rank that is in a collective, a send and a receive. Whatever it is fed, it must
// not crash, write outside its buffers, or fail to return when it is cancelled.
func FuzzFrames(f *testing.F) {
	frame := func(h header, rest int) []byte { return append(h.bytes()[:], make([]byte, rest)...) }
	message := signature{kind: callMessage}.sized(16, elem.Float32)
	call := sum(16)
	var calls history
	sig := signatureOf(&call.Request)
	calls.add(&sig, sig.hash())
	f.Add(frame(header{kind: frameEager, comm: worldID, sig: sig, key: 1, size: 64, history: calls.latest().digest}, 64))
	f.Add(slices.Concat(frame(header{kind: frameOffer, comm: worldID, sig: message, size: 64}, 40), frame(header{kind: frameData, size: 64}, 64)))
	f.Add(frame(header{kind: frameEager, comm: worldID, size: 1 << 62}, 0))
	f.Add(append(frame(header{kind: frameAccept, key: 1}, windowSize), 0, 0, 0, 0, 0, 1, 0, 0))
	for kind := range frameClosed + 2 {
		f.Add(frame(header{kind: kind, comm: worldID + 3, key: 1}, 64))
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		c, _ := pair(t, slog.New(slog.DiscardHandler))
		e, link := c.engine, new(script)
		e.lock()
		p := e.peer(1)
		p.state, p.link, p.credit = linked, link, 0
		e.unlock()

		ctx, cancel := context.WithCancel(t.Context())
		room := slices.Repeat([]float32{1}, 48)
		var callers sync.WaitGroup
		callers.Go(func() { _ = c.Collective(ctx, sum(16)) })
		callers.Go(func() {
			_ = c.Exchange(ctx, []Message{{Buf: buffer.Of(room[16:32], elem.Float32), Peer: 1}}, []Message{{Buf: floats(16), Peer: 1}})
		})
		for fed := false; !fed; time.Sleep(100 * time.Microsecond) {
			e.lock()
			if fed = len(e.requests) == 2; fed {
				link.pending.Write(input)
				for e.progress(true) {
				}
			}
			e.unlock()
		}
		cancel()
		callers.Wait()
		if slices.ContainsFunc(slices.Concat(room[:16], room[32:]), func(v float32) bool { return v != 1 }) {
			t.Errorf("memory beside the buffer has changed: %v", room)
		}
	})
}

// FuzzNotices checks that a notice fails a communicator only with an error that can be printed.
func FuzzNotices(f *testing.F) {
	f.Add(notice{Comm: worldID, Question: &question{Calls: 1, Latest: [][2]uint64{{1, 1<<64 - 1}, {}, {}}}}.encode())
	f.Add(notice{Comm: worldID, Peer: &peerNotice{Rank: -5, Cause: "exited", Lost: true}}.encode())
	f.Add([]byte(`{"Comm":17,"Mismatch":{"Ranks":[1,2,3]},"Closed":true}`))
	f.Fuzz(func(t *testing.T, input []byte) {
		c, _ := pair(t, slog.New(slog.DiscardHandler))
		c.engine.lock()
		c.history.add(&signature{kind: callSplit}, 1)
		c.engine.unlock()
		handler{c.engine}.Message(1, input)
		if err := c.Err(); err != nil && strings.Contains(err.Error(), "(PANIC=") {
			t.Error(err)
		}
	})
}

func TestARankThatHasClosedMayExit(t *testing.T) {
	a, b := pair(t, slog.New(slog.DiscardHandler))
	closed := make(chan error)
	go func() { closed <- cmp.Or(b.Exchange(t.Context(), nil, []Message{{}}), b.Close()) }()
	handled := false
	for !handled {
		a.engine.lock()
		a.engine.inspect()
		if k := a.contacts[1]; k != nil && k.bye {
			a.group.lose(1, job.ErrExited)
			handled = true
		}
		a.engine.unlock()
	}
	if err := cmp.Or(<-closed, a.Err(), a.Exchange(t.Context(), []Message{{Peer: 1}}, nil)); err != nil {
		t.Error(err)
	}
}

// Close may come between a fusion that another goroutine found declined, and the plan that takes its place.
func TestNoPlanBeginsOnceCloseHas(t *testing.T) {
	a, _ := pair(t, slog.New(slog.DiscardHandler))
	mem, err := shared.Alloc(minFused)
	if err != nil {
		t.Fatal(err)
	}
	defer shared.Free(mem)
	call := sum(minFused / 4)
	call.Dst = buffer.FromBytes(mem, elem.Float32)
	call.Src, call.InPlace = call.Dst, true
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
	defer cancel()
	ended := make(chan error)
	go func() { ended <- a.Collective(ctx, call) }()
	whileWaiting(a, func(*request) {
		a.fusion.phase = fusionDeclined
		a.engine.progress(false)
		a.group.closing = true
	})
	if err := <-ended; !errors.Is(err, ErrClosed) {
		t.Errorf("got the error %v", err)
	}
	a.engine.lock()
	a.group.closing = false // for the real Close
	a.engine.unlock()
}
