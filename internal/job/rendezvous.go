package job

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tutti/tutti/internal/after"
	"github.com/tutti/tutti/internal/fault"
	"github.com/tutti/tutti/internal/job/address"
	"github.com/tutti/tutti/internal/job/handshake"
	"github.com/tutti/tutti/internal/job/wire"
)

// lingerTime is how long rank 0 waits for the others to take its last word, and for latecomers to hear
// of a mismatch.
const lingerTime = time.Second

// joinTick is the time between heartbeats at the rendezvous, where rank 0 has all ranks to serve.
func (j *Job) joinTick() time.Duration {
	return max(100*time.Millisecond, time.Duration(j.Size())*time.Millisecond/4)
}

// silentInJoin reports whether that many ticks without a word on frames are too many. After an outage, TCP may wait as
// long again before it tries, and this connection cannot be replaced.
func (j *Job) silentInJoin(ticks int64, frames *wire.Conn, stuck bool) bool {
	limit := j.cfg.Timeout
	if stuck {
		limit *= 2
	}
	return limit != 0 && ticks > 8 && time.Duration(ticks+1)*j.joinTick() > limit && !frames.Unread()
}

// A rendezvous is rank 0's side of Join. One goroutine runs it, and alone touches its fields below
// events. Each connection has a reader that turns what comes into events.
type rendezvous struct {
	*Job
	listener *handshake.Listener
	over     context.Context // ends when all connections are to be closed
	running  sync.WaitGroup
	refused  atomic.Pointer[string] // whence a wrong token last came
	events   chan event

	clients   []*clientConn // by rank
	step      byte          // the message that is awaited from each
	awaited   int           // how many have not sent it
	connected int
	expected  int          // the largest size that anybody named
	told      map[int]bool // ranks that have had the failure
	failure   error

	tableMessage []byte
}

type clientConn struct {
	registration
	rank    int
	frames  *wire.Conn
	seenAt  netip.AddrPort // the address at which it found the rendezvous
	last    byte           // the latest step that it has taken
	silence int64
	stuck   bool          // TCP has backed off during that silence
	ran     time.Duration // as in a peer
}

// An event is a message from a client or, with neither msg nor err, the end of its connection.
type event struct {
	from *clientConn
	msg  []byte
	err  error
}

// openRendezvous serves listener, and rank 0's own connection.
func openRendezvous(ctx context.Context, j *Job, listener net.Listener, own net.Conn) *rendezvous {
	over, end := context.WithCancel(context.Background())
	r := &rendezvous{Job: j, over: over, events: make(chan event), clients: make([]*clientConn, j.Size()), expected: j.Size(), told: map[int]bool{}}
	r.listener = handshake.NewListener(listener, j.key, r.admit)
	r.running.Go(func() { r.read(0, own) })
	r.running.Go(func() {
		defer end()
		defer r.listener.Close()
		r.run()
		r.linger(ctx)
	})
	return r
}

// fail ends Join on all ranks, unless it has ended.
func (r *rendezvous) fail(err error) { r.enqueue(event{err: err}) }

// close waits for the end of the rendezvous. err is how rank 0's own Join ended.
func (r *rendezvous) close(err error) {
	if err != nil {
		r.fail(err)
	}
	r.running.Wait()
	r.listener.Wait()
}

func (r *rendezvous) enqueue(e event) {
	select {
	case r.events <- e:
	case <-r.over.Done():
	}
}

func (r *rendezvous) admit(v *handshake.Incoming) {
	var caller hello
	admitted := false
	conn, err := v.Shake(func(greeting []byte) []byte {
		answer := hello{version: wireVersion, purpose: notMe, session: r.session}
		var bad error
		if caller, bad = parseHello(greeting); bad == nil && caller.purpose == forJoin && caller.session != r.session {
			answer.purpose, admitted = forJoin, true
		}
		return answer.encode()
	})
	if err == handshake.ErrToken {
		if host := address.Of(v.Socket.RemoteAddr()).Addr().String(); r.refused.Swap(&host) == nil {
			r.cfg.Log.Warn("tutti: refused a process with another token; if it belongs to this job, set TUTTI_TOKEN to one secret for all ranks", "from", host)
		}
	}
	if mismatch := r.disagreement(caller, err); admitted && mismatch != nil {
		r.enqueue(event{from: &clientConn{rank: caller.from}, err: mismatch})
	} else if admitted && err == nil {
		r.read(caller.from, conn)
	}
	v.Socket.Close()
}

// read reads a rank's connection. One that ends before its registration was only a try.
func (r *rendezvous) read(rank int, conn net.Conn) {
	a := &clientConn{rank: rank, frames: wire.NewConn(conn), seenAt: address.Of(conn.LocalAddr())}
	defer a.frames.Close()
	defer after.Done(r.over, a.frames.Close)()
	for registered := false; ; {
		msg, err := a.frames.Receive(maxFrame)
		if err != nil {
			if registered {
				r.enqueue(event{from: a})
			}
			return
		}
		if registered = registered || msg[0] == msgRegister; registered {
			r.enqueue(event{from: a, msg: msg})
		}
	}
}

func (r *rendezvous) run() {
	ticker := time.NewTicker(r.joinTick())
	defer ticker.Stop()
	for _, step := range []struct {
		awaited byte
		then    func()
	}{{msgRegister, r.sendListen}, {msgAddrs, r.sendTable}, {msgReady, r.sendGo}} {
		for r.step, r.awaited = step.awaited, r.Size(); r.awaited > 0 && r.failure == nil; {
			select {
			case e := <-r.events:
				r.handle(e)
			case <-ticker.C:
				r.heartbeat()
			}
		}
		if r.failure != nil {
			return
		}
		step.then()
	}
}

// linger waits until all have hung up, so that no reset destroys the last message. After a mismatch it
// also waits for ranks that have yet to come, which would otherwise never learn of it.
func (r *rendezvous) linger(ctx context.Context) {
	_, mismatch := errors.AsType[*fault.MismatchError](r.failure)
	if !mismatch {
		r.listener.Close()
	}
	r.step = msgGo
	limit := time.After(lingerTime)
	if r.failure != nil && !mismatch {
		limit = time.After(closeTime) // one of them may be frozen
	}
	for r.connected > 0 || mismatch && len(r.told) < r.expected {
		select {
		case e := <-r.events:
			r.handle(e)
		case <-limit:
			return
		case <-ctx.Done():
			return
		}
	}
}

func (r *rendezvous) handle(e event) {
	a := e.from
	switch {
	case e.err != nil:
		if a != nil {
			r.told[a.rank] = true
		}
		r.abort(e.err)
	case e.msg == nil:
		r.connected--
		if a != r.clients[0] { // rank 0 gives its reason to close
			r.abort(a.lost(a.rank, ErrExited))
		}
	case e.msg[0] == msgWaiting:
		a.silence, a.ran = 0, 0
	case e.msg[0] == msgFailed:
		r.abort(parseFailure(e.msg))
	case a.last == 0:
		r.connected++
		a.last = msgRegister
		err := r.register(a, e.msg)
		if r.abort(err); err != nil || r.failure != nil { // it may be too late to stop the others
			r.tellFailure(a, cmp.Or(r.failure, err))
		}
	case e.msg[0] == msgTable && r.step == msgReady:
		a.frames.Send(r.tableMessage)
	case e.msg[0] != r.step || a.last == r.step:
		r.abort(a.lost(a.rank, fmt.Errorf("sent rank 0 a %w", wire.ErrMalformed)))
	default:
		if r.step == msgAddrs {
			reader := wire.NewReader(e.msg[1:])
			a.addrs = readAddrs(reader)
			r.abort(reader.End())
		}
		a.last = r.step
		r.awaited--
	}
}

// register admits a, if it agrees with rank 0 and its rank is free.
func (r *rendezvous) register(a *clientConn, msg []byte) (err error) {
	own := r.cfg.settings()
	if a.registration, err = parseRegistration(msg, len(own)); err != nil {
		return fmt.Errorf("rank %d sent rank 0 a %w", a.rank, err)
	}
	size, _ := strconv.Atoi(a.settings[0])
	r.expected = max(r.expected, size)
	if err := compareSettings(0, own, a.rank, a.settings); err != nil {
		return err
	}
	if a.rank >= r.Size() {
		return fmt.Errorf("rank %d is not in a job of size %d", a.rank, r.Size())
	}
	if duplicate := r.clients[a.rank]; duplicate != nil {
		return fault.Mismatch(fault.Process, a.rank, duplicate.String(), a.rank, a.String())
	}
	r.clients[a.rank] = a
	if r.awaited--; r.awaited > 0 && r.Size() <= fanOut {
		r.broadcast(r.waiting()) // a larger job makes do with the heartbeats
	}
	return nil
}

// abort tells all ranks of the first failure, unless they have been told to go.
func (r *rendezvous) abort(err error) {
	if err == nil || r.failure != nil || r.step == msgGo {
		return
	}
	r.failure = err
	for _, a := range r.clients {
		if a != nil {
			r.tellFailure(a, err)
		}
	}
}

func (r *rendezvous) tellFailure(a *clientConn, err error) {
	r.told[a.rank] = true
	a.frames.Send(encodeFailure(err))
}

func (r *rendezvous) broadcast(msg []byte) {
	for _, a := range r.clients {
		if a != nil {
			a.frames.Send(msg)
		}
	}
}

// waiting returns the message that names the ranks that hold the others up.
func (r *rendezvous) waiting() []byte {
	var missing []int
	for rank, a := range r.clients {
		if a == nil || a.last != r.step {
			missing = append(missing, rank)
		}
	}
	text := fault.NameRanks(missing)
	if host := r.refused.Load(); host != nil && r.step == msgRegister {
		text += fmt.Sprintf(" (a process at %s was refused, as its TUTTI_TOKEN differs)", *host)
	}
	own := r.ownEntry(0)
	return wire.Message{msgWaiting}.Text(text, maxText).Text(own.Host, maxName).Int(own.Pid)
}

// ownMachine is rank 0's, or -1 before it has registered.
func (r *rendezvous) ownMachine() int {
	if r.clients[0] == nil {
		return -1
	}
	return r.clients[0].machine
}

func (r *rendezvous) heartbeat() {
	r.broadcast(r.waiting())
	for _, a := range r.clients[1:] {
		if a == nil {
			continue
		}
		a.silence++
		a.stuck = a.silence > 1 && (a.stuck || backingOff(a.frames.Socket()))
		if a.machine == r.ownMachine() && a.Host == hostname() && a.silence > 8 && starving(a.Pid, &a.ran, r.cfg.Timeout) {
			a.silence--
		} else if r.silentInJoin(a.silence, a.frames, a.stuck) {
			r.abort(a.lost(a.rank, errors.New(r.silent())))
		}
	}
}
