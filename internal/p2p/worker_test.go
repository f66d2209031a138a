package p2p

import (
	"errors"
	"io"
	"log/slog"
	"net"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/machine"
	"github.com/tutti/tutti/internal/progress"
	"github.com/tutti/tutti/internal/transport"
)

// A rank is a worker with one context, and all that it has been told.
type rank struct {
	*Worker
	channels  []Channel
	gone      chan error
	exhausted error
}

const testContext = 7

func (r *rank) Channel(_ uint64, peer int) *Channel  { return &r.channels[peer] }
func (r *rank) Control(uint64, int, uint8, Envelope) {}
func (r *rank) SendReset(int, Reset)                 {}
func (r *rank) LinkLost(int, int, error)             {}
func (r *rank) Exhausted(_ int, err error)           { r.exhausted = err }
func (r *rank) Mismatch(got, want Envelope)          {}
func (r *rank) Fail(error)                           {}
func (r *rank) Message(int, []byte)                  {}
func (r *rank) Gone(_ int, cause error)              { r.gone <- cause }

func (r *rank) locked(fn func()) {
	r.engine.Lock()
	defer r.engine.Unlock()
	fn()
}

// ranks returns those of a job, which end with the test.
func ranks(t *testing.T, n int, set func(*job.Config)) (all []*rank) {
	config, err := job.FromEnv(func(c *job.Config) { c.Log = slog.New(slog.DiscardHandler) }, set)
	settings, prepareErr := Prepare(&config)
	if err = errors.Join(err, prepareErr); err != nil {
		t.Fatal(err)
	}
	jobs, err := job.Local(t.Context(), n, config)
	if err != nil {
		t.Fatal(err)
	}
	for _, j := range jobs {
		r := &rank{channels: make([]Channel, n), gone: make(chan error, n)}
		e, err := progress.New(progress.Policy{})
		if err == nil {
			r.Worker, err = NewWorker(e, j, settings, machine.Load{Ranks: n, CacheShare: 1 << 20}, r)
		}
		if err != nil {
			t.Fatal(err)
		}
		for peer := range n {
			r.Init(&r.channels[peer], testContext, peer, r)
		}
		j.Start(r)
		t.Cleanup(func() {
			r.Stop()
			if err := errors.Join(j.Close(), r.Close(), e.Close()); err != nil {
				t.Error(err)
			}
		})
		all = append(all, r)
	}
	return all
}

func over(transports ...string) func(*job.Config) {
	return func(c *job.Config) { c.Transports = transports }
}

// link passes a message from one rank to another, which opens their link.
func link(from, to *rank) {
	var t *Transfer
	from.locked(func() { from.channels[to.job.Rank()].Send(new(Envelope), nil, 0, nil) })
	to.locked(func() { t = to.channels[from.job.Rank()].Recv(new(Envelope), nil, 0, 0, nil) })
	for done := false; !done; time.Sleep(time.Millisecond) {
		from.locked(func() { from.Drain(to.job.Rank()) })
		to.locked(func() { to.Drain(from.job.Rank()); done = t.Done() })
	}
}

// The sender sees only its link close, and of two ranks with like news the lower one is believed.
func TestWhatBreaksALinkIsNamedOnBothRanks(t *testing.T) {
	for sender := range 2 {
		for _, cause := range []error{errProtocol, transport.ErrCorrupt} {
			pair := ranks(t, 2, over("shm", "tcp"))
			a, b := pair[sender], pair[1-sender]
			if link(a, b); cause == errProtocol {
				a.locked(func() { a.endpoints[1-sender].signal(frameControl+1, 0, 0, 0, nil) })
			} else {
				b.locked(func() { b.endpoints[sender].Fail(cause) })
			}
			for ; len(b.gone) == 0; time.Sleep(time.Millisecond) {
				b.locked(b.Inspect)
			}
			for _, r := range pair {
				if err := <-r.gone; !strings.Contains(err.Error(), cause.Error()) {
					t.Errorf("after %q from rank %d, rank %d is told %q", cause, sender, r.job.Rank(), err)
				}
			}
		}
	}
}

// script is a link that delivers given bytes, and swallows what it is sent.
type script struct{ loopback }

func (*script) Send(head, body []byte) (int, error) { return len(head) + len(body), nil }

func (s *script) Peek(least, _ int) ([]byte, error) {
	if len(s.bytes)-s.read < least {
		return nil, nil
	}
	return s.bytes[s.read:], nil
}

// FuzzFrames feeds a rank that awaits a message, an operand and the answer to an RTS. Whatever it is fed, it must not
// crash, or write outside its buffer.
func FuzzFrames(f *testing.F) {
	frame := func(kind frameKind, tag, size uint64, rest int) []byte {
		h := header{context: testContext, tag: tag, size: size, tail: tail(kind, 0)}
		return append(h.bytes()[:], make([]byte, rest)...)
	}
	f.Add(slices.Concat(frame(frameEager, 0, 64, 64), frame(frameEager, 1, 64, 64)))
	f.Add(slices.Concat(frame(frameRTS, 0, 64, rendezvousSize), frame(frameData, 0, 64, 64)))
	f.Add(slices.Concat(frame(frameRTS, 0, 64, rendezvousSize), frame(frameData, 0, 65, 65)))
	f.Add(frame(frameEager, 0, 1<<62, 0))
	f.Add(append(frame(frameCTS, 1, 0, 0), slices.Repeat([]byte{1}, rendezvousSize)...))
	for kind := range frameControl + 2 {
		f.Add(frame(kind, 1, 0, 64))
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		r, room := ranks(t, 2, over("tcp"))[0], slices.Repeat([]byte{0xAA}, 3*64)
		r.locked(func() {
			ch, ep := &r.channels[1], r.endpoints[1]
			ep.state, ep.link, ep.credit = linked, &script{loopback{bytes: input}}, 0
			ch.Recv(new(Envelope), room[64:128], 64, 0, nil)
			operand := ch.Recv(&Envelope{Tag: 1}, nil, 64, Operand, nil)
			ch.Send(new(Envelope), make([]byte, 64), 0, nil)
			for moved := true; moved; {
				moved, _ = ep.Poll(true)
				if b := operand.Available(1); len(b) > 0 {
					operand.Consume(len(b))
				}
			}
			ch.Purge()
		})
		if slices.ContainsFunc(slices.Concat(room[:64], room[128:]), func(b byte) bool { return b != 0xAA }) {
			t.Errorf("memory beside the buffer has changed: %v", room)
		}
	})
}

func TestALostLinkMakesRoomForStripes(t *testing.T) {
	const last = maxStriped + 1
	all := ranks(t, last+1, func(c *job.Config) { c.Transports, c.Streams = []string{"tcp"}, 2 })
	r := all[0]
	// load makes the link to a rank look busy, and returns how many connections that gets it.
	load := func(peer int) int {
		r.engine.Lock()
		defer r.engine.Unlock()
		ep := r.endpoints[peer]
		ep.carried = stripeAfter
		for ep.considerStriping(); ep.striping.dialling; r.engine.Lock() {
			r.engine.Unlock()
			time.Sleep(time.Millisecond)
		}
		return ep.striping.Connections()
	}
	for peer := 1; peer <= last; peer++ {
		for linked := false; !linked; time.Sleep(time.Millisecond) {
			r.locked(func() { linked = r.channels[peer].Connect() })
		}
		link(r, all[peer])
		if got, want := load(peer), 2-peer/last; got != want {
			t.Fatalf("link %d has %d connections, want %d", peer, got, want)
		}
	}
	r.locked(func() { r.HangUp(1, false) })
	if got := load(last); got != 2 {
		t.Errorf("with one link gone, the next has %d connections", got)
	}
}

// exhausted is a link in a process that has no descriptor left.
type exhausted struct{ transport.Striper }

func (exhausted) Add(net.Conn) (int, error) { return 0, syscall.EMFILE }

func TestARankWithNoDescriptorForAStripeBlamesNoPeer(t *testing.T) {
	pair := ranks(t, 2, over("tcp"))
	link(pair[0], pair[1])
	near, far := net.Pipe()
	defer near.Close()
	go func() { _, _ = io.Copy(io.Discard, far) }()
	r := pair[0]
	r.locked(func() {
		ep := r.endpoints[1]
		ep.striping.Striper = exhausted{ep.striping.Striper}
		if added := ep.acceptStripe(near); added || !errors.Is(r.exhausted, syscall.EMFILE) {
			t.Errorf("added: %t; the error is %v", added, r.exhausted)
		}
	})
}

func TestWithdrawnReceivesLeaveTheirMessagesInOrder(t *testing.T) {
	pair := ranks(t, 2, over("tcp"))
	from, to := pair[0], pair[1]
	link(from, to)
	buf := make([]byte, 8<<20)
	from.locked(func() {
		from.channels[1].Send(new(Envelope), buf, 0, nil)
		from.channels[1].Send(new(Envelope), buf, 0, nil)
	})
	for arrived := 0; arrived < 2; time.Sleep(time.Millisecond) {
		to.locked(func() { to.Drain(0); arrived = to.endpoints[0].unexpected.count })
	}
	to.locked(func() {
		recv := func() *Transfer { return to.channels[0].Recv(new(Envelope), buf, len(buf), 0, nil) }
		first, second := recv(), recv()
		if !first.Withdraw() || !second.Withdraw() || recv() != first || recv() != second {
			t.Error("the messages have changed places")
		}
	})
}
