package job

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tutti/tutti/internal/after"
	"github.com/tutti/tutti/internal/fault"
	"github.com/tutti/tutti/internal/job/address"
	"github.com/tutti/tutti/internal/job/handshake"
	"github.com/tutti/tutti/internal/job/wire"
)

// disagreement returns the mismatch, if any, that a handshake with the rendezvous has shown. peer is the
// other end's hello, and err the handshake's.
func (j *Job) disagreement(peer hello, err error) *fault.MismatchError {
	switch {
	case peer.version != wireVersion:
		return fault.Mismatch("tutti's wire version", j.Rank(), fmt.Sprint(wireVersion), peer.from, fmt.Sprint(peer.version))
	case err == handshake.ErrEncryption:
		return fault.Mismatch("TUTTI_TLS", j.Rank(), onOff(j.cfg.TLS), peer.from, onOff(!j.cfg.TLS))
	}
	return nil
}

func (j *Job) searchRendezvous(p place) *address.Search {
	greeting := hello{version: wireVersion, from: j.Rank(), purpose: forJoin, session: j.session}.encode()
	return &address.Search{Targets: p.targets, Shake: func(raw net.Conn) (net.Conn, []byte, error) {
		conn, reply, err := j.key.Client(raw, greeting)
		if reply == nil && err != nil {
			return nil, nil, err
		}
		answer, bad := parseHello(reply)
		if bad != nil || answer.purpose != forJoin {
			return nil, nil, errNotIt
		}
		if mismatch := j.disagreement(answer, err); mismatch != nil {
			err = mismatch
		}
		return conn, reply, err
	}}
}

// joinOther finds the rendezvous, and attends it.
func (j *Job) joinOther(ctx context.Context, p place) error {
	search := j.searchRendezvous(p)
	var refusedSince time.Time
	search.GiveUp = func(errs []error) error {
		if mismatch, ok := errors.AsType[*fault.MismatchError](errors.Join(errs...)); ok {
			return mismatch
		}
		switch {
		case !slices.Contains(errs, handshake.ErrToken):
			refusedSince = time.Time{}
		case refusedSince.IsZero():
			refusedSince = time.Now()
		case time.Since(refusedSince) > bindTime/2: // it was not just the last of an earlier job
			return handshake.ErrToken
		}
		return nil
	}
	stop := j.waitInJoin(func() string { return "rank 0 at " + search.Tried() })
	found, err := search.Run(ctx)
	stop()
	switch {
	case err == nil:
		answer, _ := parseHello(found.Greeting)
		j.session = answer.session
		return j.attend(ctx, found.Conn)
	case err == handshake.ErrToken && p.fromHome:
		return fmt.Errorf("rank %d was refused at %s; if the hosts share no home folder, set TUTTI_TOKEN to one secret for all ranks", j.Rank(), search.Tried())
	case err == handshake.ErrToken:
		return fmt.Errorf("rank %d was refused at %s; set TUTTI_TOKEN to one secret for all ranks", j.Rank(), search.Tried())
	case ctx.Err() != nil:
		return fmt.Errorf("rank %d gave up waiting for rank 0 at %s: %w", j.Rank(), search.Tried(), ctx.Err())
	}
	return err
}

// A guest is a rank's end of its connection to the rendezvous.
type guest struct {
	*Job
	frames  *wire.Conn
	steps   chan []byte // rank 0's messages that move Join on
	verdict context.Context
	first   atomic.Pointer[seat]   // rank 0, once it has said who it is
	missing atomic.Pointer[string] // whom rank 0 waits for
	silence atomic.Int64           // ticks
}

// attend takes this rank through Join. If it fails, all ranks get the cause that rank 0 heard first.
func (j *Job) attend(ctx context.Context, conn net.Conn) error {
	verdict, pass := context.WithCancelCause(ctx)
	g := &guest{Job: j, frames: wire.NewConn(conn), steps: make(chan []byte, 3), verdict: verdict}
	g.first.Store(&seat{Member: Member{Host: conn.RemoteAddr().String()}})
	g.missing.Store(new("the other ranks"))
	var running sync.WaitGroup
	defer running.Wait()
	defer g.frames.Close()
	defer pass(nil)
	running.Go(func() { pass(g.read()) })
	running.Go(func() { pass(g.beat()) })
	defer j.waitInJoin(func() string { return *g.missing.Load() })()

	err := g.run(conn)
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		err = fmt.Errorf("rank %d gave up waiting for %s to join: %w", j.Rank(), *g.missing.Load(), ctx.Err())
		g.frames.Send(encodeFailure(err))
		return err
	case verdict.Err() == nil:
		g.frames.Send(encodeFailure(err))
		select {
		case <-verdict.Done():
		case <-time.After(lingerTime):
		}
		if verdict.Err() == nil || ctx.Err() != nil {
			return err
		}
	}
	return context.Cause(verdict)
}

func (g *guest) run(conn net.Conn) error {
	proven, machine := address.Of(conn.LocalAddr()).Addr(), g.Rank()
	if abstractSockets {
		machine = g.findMachine(g.verdict)
	} else if proven == address.Of(conn.RemoteAddr()).Addr() {
		machine = 0
	}
	g.frames.Send(g.registration(machine).encode())

	msg, err := g.next(msgListen)
	if err != nil {
		return err
	}
	r := wire.NewReader(msg[1:])
	oneHost, seenAt := r.Bool(), readAddrs(r)
	if len(seenAt) > 0 {
		proven = seenAt[0].Addr()
	}
	addrs, err := g.listen(oneHost, proven)
	if err = errors.Join(err, r.End()); err != nil {
		return g.ownSeat(machine).lost(g.Rank(), fmt.Errorf("cannot listen: %w", err))
	}
	g.frames.Send(appendAddrs(wire.Message{msgAddrs}, addrs))

	if msg, err = g.next(msgTable, msgParent); err == nil && msg[0] == msgParent {
		msg, err = g.fetchTable(msg)
	}
	if err == nil {
		err = g.takeSeat(msg)
	}
	if err != nil {
		return err
	}
	g.frames.Send([]byte{msgReady})
	_, err = g.next(msgGo)
	return err
}

// next waits for rank 0's next step, which must be of one of those kinds.
func (g *guest) next(kinds ...byte) ([]byte, error) {
	var msg []byte
	select {
	case msg = <-g.steps:
	case <-g.verdict.Done():
		if len(g.steps) == 0 {
			return nil, context.Cause(g.verdict)
		}
		msg = <-g.steps
	}
	if !slices.Contains(kinds, msg[0]) {
		return nil, fmt.Errorf("rank 0 sent rank %d a %w", g.Rank(), wire.ErrMalformed)
	}
	return msg, nil
}

func (g *guest) tableLimit() int { return maxFrame + g.Size()*maxSeat }

// read reads until the connection ends, and returns why Join has failed if it has not succeeded by then.
func (g *guest) read() error {
	for {
		msg, err := g.frames.Receive(g.tableLimit())
		if err != nil {
			return g.first.Load().lost(0, ErrExited)
		}
		g.silence.Store(0)
		switch msg[0] {
		case msgFailed:
			return parseFailure(msg)
		case msgWaiting:
			r := wire.NewReader(msg[1:])
			missing, first := r.Text(maxText), seat{Member: Member{Host: r.Text(maxName), Pid: r.Int(1 << 31)}}
			if r.End() == nil {
				g.missing.Store(&missing)
				g.first.Store(&first)
			}
		default:
			select {
			case g.steps <- msg:
			case <-g.verdict.Done():
				return nil
			}
		}
	}
}

// beat shows rank 0 that this rank lives, until rank 0 falls silent or Join ends.
func (g *guest) beat() error {
	ticker := time.NewTicker(g.joinTick())
	defer ticker.Stop()
	for {
		select {
		case <-g.verdict.Done():
			return nil
		case <-ticker.C:
		}
		g.frames.Send([]byte{msgWaiting})
		if g.Rank() != 0 && g.silentInJoin(g.silence.Add(1), g.frames) {
			return g.first.Load().lost(0, errors.New(g.silent()))
		}
	}
}

// fetchTable gets the table from this rank's parent in the tree.
func (g *guest) fetchTable(msg []byte) ([]byte, error) {
	r := wire.NewReader(msg[1:])
	parent, to, from := (g.Rank()-1)/fanOut, readSeat(r, g.Size()), readSeat(r, g.Size())
	if err := r.End(); err != nil {
		return nil, err
	}
	ctx, cancel := g.withTimeout(g.verdict)
	defer cancel()
	search := g.searchFor(parent, to, from, forTable)
	search.GiveUp = onRefusal(refusalGrace, false)
	found, err := search.Run(ctx)
	if err != nil {
		return nil, to.lost(parent, errors.New(g.unreachable(search)))
	}
	found.Conn.Write(confirmation)
	frames := wire.NewConn(found.Conn)
	defer frames.Close()
	defer after.Done(g.verdict, frames.Close)()
	if msg, err = frames.Receive(g.tableLimit()); err != nil {
		return nil, to.lost(parent, ErrExited)
	}
	return msg, nil
}

// takeSeat starts the job with the table in msg, and waits until this rank has reached its neighbours.
func (g *guest) takeSeat(msg []byte) error {
	t, err := parseTable(msg, g.Size())
	if err != nil {
		return err
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.table = t
	if g.Rank() != 0 && g.Rank()*fanOut+1 < g.Size() {
		g.tableBytes = msg
	}
	close(g.seated)
	g.startPulse()
	neighbours := g.neighbours()
	for _, rank := range neighbours {
		g.watch(rank)
	}
	reached := g.await(g.verdict, func() bool {
		if err = g.excluded; err == nil && len(g.news) > 0 {
			n := g.news[0]
			err = g.seats[n.rank].lost(n.rank, n.cause())
		}
		return err != nil || !slices.ContainsFunc(neighbours, func(rank int) bool { return len(g.peer(rank).links) == 0 })
	})
	if !reached {
		return context.Cause(g.verdict)
	}
	return err
}
