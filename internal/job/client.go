package job

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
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

// firstAnswerTime is how long a member has to answer. Each one that does not gives the next as much more.
const firstAnswerTime = 20 * time.Millisecond

// searchJob looks for a member of the running job or, with forJoin, for that or the rendezvous.
func (j *Job) searchJob(p bootstrap, why purpose) *address.Search {
	greeting := hello{version: wireVersion, from: j.Rank(), purpose: why, session: j.session}.encode()
	var unanswered atomic.Int64
	toMembers := why == forEntry || j.cfg.Elastic > 0
	return &address.Search{Targets: p.targets, ManyHosts: toMembers, Shake: func(raw net.Conn) (net.Conn, []byte, error) {
		if toMembers { // the members of a host share the port, and this one may be frozen
			raw.SetDeadline(time.Now().Add(min(firstAnswerTime*time.Duration(1+unanswered.Load()), handshake.Timeout)))
		}
		conn, reply, err := j.key.Client(raw, greeting)
		if errors.Is(err, os.ErrDeadlineExceeded) {
			unanswered.Add(1)
		}
		if reply == nil && err != nil {
			return nil, nil, err
		}
		answer, bad := parseHello(reply)
		if bad != nil || answer.purpose != why && answer.purpose != forEntry && answer.version == wireVersion {
			return nil, nil, errNotIt
		}
		if mismatch := j.disagreement(answer, err); mismatch != nil {
			err = mismatch
		}
		return conn, reply, err
	}}
}

// findJob runs searchJob until it succeeds, is refused, or ctx ends. The log and the error call what it looks for whom.
func (j *Job) findJob(ctx context.Context, p bootstrap, why purpose, who, whom string) (address.Found, error) {
	search := j.searchJob(p, why)
	search.Unlikely = p.unlikely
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
	defer j.waitInJoin(func() string { return whom + " at " + search.Tried() })()
	found, err := search.Run(ctx)
	switch {
	case err == handshake.ErrToken && p.fromHome:
		err = fmt.Errorf("%s was refused at %s; if the hosts share no home folder, set TUTTI_TOKEN to one secret for all ranks", who, search.Tried())
	case err == handshake.ErrToken:
		err = fmt.Errorf("%s was refused at %s; set TUTTI_TOKEN to one secret for all ranks", who, search.Tried())
	case err != nil && ctx.Err() != nil:
		err = fmt.Errorf("%s gave up waiting for %s at %s: %w", who, whom, search.Tried(), ctx.Err())
	}
	return found, err
}

// joinOther finds the rendezvous, and joins through it.
func (j *Job) joinOther(ctx context.Context, p bootstrap) (port int, err error) {
	found, err := j.findJob(ctx, p, forJoin, fmt.Sprint("rank ", j.Rank()), "rank 0")
	if err != nil {
		return 0, err
	}
	answer, _ := parseHello(found.Greeting)
	if answer.purpose == forEntry {
		found.Socket.Close()
		return 0, errRunning
	}
	j.session = answer.session
	return int(address.Of(found.Socket.RemoteAddr()).Port()), j.runClient(ctx, found.Conn)
}

// A client is a rank's end of its connection to the rendezvous.
type client struct {
	*Job
	frames  *wire.Conn
	steps   chan []byte // rank 0's messages that move Join on
	joining context.Context
	first   atomic.Pointer[entry]  // rank 0, once it has said who it is
	missing atomic.Pointer[string] // whom rank 0 waits for
	silence atomic.Int64           // ticks
}

// runClient takes this rank through Join. If it fails, all ranks get the cause that rank 0 heard first.
func (j *Job) runClient(ctx context.Context, conn net.Conn) error {
	joining, end := context.WithCancelCause(ctx)
	c := &client{Job: j, frames: wire.NewConn(conn), steps: make(chan []byte, 3), joining: joining}
	c.first.Store(&entry{Member: Member{Host: conn.RemoteAddr().String()}})
	c.missing.Store(new("the other ranks"))
	var running sync.WaitGroup
	defer running.Wait()
	defer c.frames.Close()
	defer end(nil)
	running.Go(func() { end(c.read()) })
	running.Go(func() { end(c.heartbeat()) })
	defer j.waitInJoin(func() string { return *c.missing.Load() })()

	err := c.run(conn)
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		err = fmt.Errorf("rank %d gave up waiting for %s to join: %w", j.Rank(), *c.missing.Load(), ctx.Err())
		c.frames.Send(encodeFailure(err))
		return err
	case joining.Err() == nil:
		c.frames.Send(encodeFailure(err))
		select {
		case <-joining.Done():
		case <-time.After(lingerTime):
		}
		if joining.Err() == nil || ctx.Err() != nil {
			return err
		}
	}
	return context.Cause(joining)
}

func (c *client) run(conn net.Conn) error {
	proven, machine := address.Of(conn.LocalAddr()).Addr(), c.Rank()
	if abstractSockets {
		machine = c.findMachine(c.joining)
	} else if proven == address.Of(conn.RemoteAddr()).Addr() {
		machine = 0
	}
	c.frames.Send(c.registration(machine).encode())

	msg, err := c.next(msgListen)
	if err != nil {
		return err
	}
	r := wire.NewReader(msg[1:])
	oneHost, seenAt := r.Bool(), readAddrs(r)
	if len(seenAt) > 0 {
		proven = seenAt[0].Addr()
	}
	addrs, err := c.listen(oneHost, proven)
	if err = errors.Join(err, r.End()); err != nil {
		return c.ownEntry(machine).lost(c.Rank(), fmt.Errorf("cannot listen: %w", err))
	}
	c.frames.Send(appendAddrs(wire.Message{msgAddrs}, addrs))

	if msg, err = c.next(msgTable, msgParent); err == nil && msg[0] == msgParent {
		msg, err = c.fetchTable(msg)
	}
	if err == nil {
		err = c.installTable(msg)
	}
	if err != nil {
		return err
	}
	c.frames.Send([]byte{msgReady})
	_, err = c.next(msgGo)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.joined = true
	return err
}

// next waits for rank 0's next step, which must be of one of those kinds.
func (c *client) next(kinds ...byte) ([]byte, error) {
	var msg []byte
	select {
	case msg = <-c.steps:
	case <-c.joining.Done():
		if len(c.steps) == 0 {
			return nil, context.Cause(c.joining)
		}
		msg = <-c.steps
	}
	if !slices.Contains(kinds, msg[0]) {
		return nil, fmt.Errorf("rank 0 sent rank %d a %w", c.Rank(), wire.ErrMalformed)
	}
	return msg, nil
}

func (c *client) tableLimit() int { return maxFrame + c.Size()*maxEntry }

// read reads until the connection ends, and returns why Join has failed if it has not succeeded by then.
func (c *client) read() error {
	for {
		msg, err := c.frames.Receive(c.tableLimit())
		if err != nil {
			return c.first.Load().lost(0, ErrExited)
		}
		c.silence.Store(0)
		switch msg[0] {
		case msgFailed:
			return parseFailure(msg)
		case msgWaiting:
			r := wire.NewReader(msg[1:])
			missing, first := r.Text(maxText), entry{Member: Member{Host: r.Text(maxName), Pid: r.Int(1 << 31)}}
			if r.End() == nil {
				c.missing.Store(&missing)
				c.first.Store(&first)
			}
		default:
			select {
			case c.steps <- msg:
			case <-c.joining.Done():
				return nil
			}
		}
	}
}

// heartbeat shows rank 0 that this rank lives, until rank 0 falls silent or Join ends.
func (c *client) heartbeat() error {
	ticker := time.NewTicker(c.joinTick())
	defer ticker.Stop()
	var ran time.Duration
	for stuck := false; ; {
		select {
		case <-c.joining.Done():
			return nil
		case <-ticker.C:
		}
		c.frames.Send([]byte{msgWaiting})
		silence, first := c.silence.Add(1), c.first.Load()
		if stuck = silence > 1 && (stuck || backingOff(c.frames.Socket())); silence == 1 {
			ran = 0
		}
		if first.Host == hostname() && silence > 8 && starving(first.Pid, &ran, c.cfg.Timeout) {
			c.silence.CompareAndSwap(silence, silence-1)
		} else if c.Rank() != 0 && c.silentInJoin(silence, c.frames, stuck) {
			return c.first.Load().lost(0, errors.New(c.silent()))
		}
	}
}

// fetchTime is how long a rank waits for its parent before it turns to rank 0.
const fetchTime = 2 * time.Second

// fetchTable gets the table from this rank's parent in the tree or, if that cannot be dialled or is slow, from rank 0.
func (c *client) fetchTable(msg []byte) ([]byte, error) {
	r := wire.NewReader(msg[1:])
	parent, to, from := (c.Rank()-1)/fanOut, readEntry(r, c.Size()), readEntry(r, c.Size())
	if err := r.End(); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(c.joining, fetchTime)
	defer cancel()
	if found, err := c.searchFor(parent, to, from, forTable).Run(ctx); err == nil {
		_, _ = wire.Write(found.Conn, confirmation) // a failure shows in Receive
		frames := wire.NewConn(found.Conn)
		defer frames.Close()
		defer after.Done(ctx, frames.Close)()
		if msg, err = frames.Receive(c.tableLimit()); err == nil {
			return msg, nil
		}
	}
	c.frames.Send([]byte{msgTable})
	return c.next(msgTable)
}

// installTable starts the job with the table in msg, and waits until this rank has reached its neighbours.
func (c *client) installTable(msg []byte) error {
	t, err := parseTable(msg, c.Size())
	if err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.table = t
	if c.Rank() != 0 && c.Rank()*fanOut+1 < c.Size() {
		c.tableBytes = msg
	}
	close(c.haveTable)
	c.startHeartbeats()
	c.watchNeighbours()
	neighbours := c.neighbours(1)
	reached := c.await(c.joining, func() bool {
		if err = c.excluded; err == nil && len(c.departures) > 0 {
			n := c.departures[0]
			err = c.entries[n.rank].lost(n.rank, n.cause())
		}
		return err != nil || !slices.ContainsFunc(neighbours, func(rank int) bool {
			return len(c.peer(rank).links) == 0 || !c.sameMachine(rank) && !c.peer(rank).secured
		})
	})
	if !reached {
		return context.Cause(c.joining)
	}
	return err
}
