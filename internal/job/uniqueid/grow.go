package uniqueid

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"github.com/tutti/tutti/internal/fault"
	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/job/address"
	"github.com/tutti/tutti/internal/job/wire"
)

// A grow id forms a job of the members of a communicator and some newcomers. Either may wait long for the others, so
// unlike with a plain id each stays connected to the root until all have joined. The root thus notices a rank that is
// lost before it has reached the rendezvous, and gives all ranks one outcome.

// A message passes between a rank and a [GrowRoot]. An empty one is a heartbeat.
type message struct {
	Hello      *process `json:",omitempty"` // a rank's first
	Rendezvous []string `json:",omitempty"` // from rank 0, and then to all
	Joined     bool     `json:",omitempty"` // a rank has; from the root, all have
	Failure    *failure `json:",omitempty"`
}

// A process is a rank, as it describes itself.
type process struct {
	Rank, Size int
	Member     bool
	Host       string
	Pid        int
}

func (p *process) String() string { return fmt.Sprintf("host %s, pid %d", p.Host, p.Pid) }

func (p *process) lost(cause error) error {
	return &fault.PeerError{Rank: p.Rank, Host: p.Host, Pid: p.Pid, Err: cause}
}

func thisProcess(rank, size int, member bool) *process {
	host, _ := os.Hostname()
	return &process{rank, size, member, host, os.Getpid()}
}

// A failure is a mismatch, or what became of one rank.
type failure struct {
	Mismatch *fault.MismatchError `json:",omitempty"`
	Peer     process
	Cause    string
}

// failureOf blames own for an error that names no other rank.
func failureOf(err error, own *process) *failure {
	if mismatch, ok := errors.AsType[*fault.MismatchError](err); ok {
		return &failure{Mismatch: mismatch}
	}
	if peer, ok := errors.AsType[*fault.PeerError](err); ok {
		return &failure{Peer: process{Rank: peer.Rank, Host: peer.Host, Pid: peer.Pid}, Cause: peer.Err.Error()}
	}
	return &failure{Peer: *own, Cause: "gave up growing: " + err.Error()}
}

func (f *failure) err() error {
	if f.Mismatch != nil {
		return f.Mismatch
	}
	return f.Peer.lost(errors.New(f.Cause))
}

// A link is either end of a rank's connection to the root.
type link struct{ *wire.Conn }

func (l link) send(m message) {
	text, _ := json.Marshal(m)
	l.Send(text)
}

// patience is how long a process may be silent; 0 is for ever. A busy host can delay heartbeats by most of a second.
func patience(timeout time.Duration) time.Duration {
	if timeout == 0 {
		return 0
	}
	return max(timeout, time.Second)
}

// serve exchanges heartbeats and hands over what comes, until the other end has gone. It returns what became of that.
func (l link) serve(timeout time.Duration, handle func(*message)) error {
	const beat, maxMessage = 200 * time.Millisecond, 64 << 10
	var silence atomic.Int64 // counted in beats, so that a pause of this process is not held against the other
	var silent atomic.Bool
	over := make(chan struct{})
	defer close(over)
	defer l.Close()
	go func() {
		for ticks := time.Tick(beat); ; {
			select {
			case <-over:
				return
			case <-ticks:
			}
			if l.send(message{}); timeout != 0 && time.Duration(silence.Add(1))*beat > timeout && !l.Unread() {
				silent.Store(true)
				l.Close()
			}
		}
	}()
	for {
		var m message
		text, err := l.Receive(maxMessage)
		switch {
		case silent.Load():
			return fmt.Errorf("gave no sign of life for %v", timeout)
		case err != nil:
			return job.ErrExited
		case json.Unmarshal(text, &m) != nil:
			return fmt.Errorf("sent a %w", wire.ErrMalformed)
		}
		silence.Store(0)
		handle(&m)
	}
}

// A GrowClient is a rank that the root watches. Either Join or Fail must end it.
type GrowClient struct {
	link
	own    *process
	config job.Config

	admitted   chan struct{}
	rendezvous chan []string
	outcome    context.Context // ends with errJoined, or the failure
}

var errJoined = errors.New("all ranks have joined")

// Connect reports to the root of a grow id. c has this rank's number, and the new size.
func (id *ID) Connect(ctx context.Context, c job.Config, member bool) (*GrowClient, error) {
	root := (*addrList)(id[tokenEnd:]).targets()
	if id.has(mark) || id.has(addressMark) {
		return nil, invalidError("the id is from ncclGetUniqueId; a communicator grows with one from ncclCommGetUniqueId")
	} else if !id.has(growMark) || len(root) == 0 {
		return nil, ErrInvalid
	}
	conn, err := id.dial(ctx, root, c)
	if err != nil {
		return nil, err
	}
	c.Token = id.token()
	g := &GrowClient{link: link{wire.NewConn(conn)}, own: thisProcess(c.Rank, c.Size, member), config: c,
		admitted: make(chan struct{}), rendezvous: make(chan []string, 1)}
	g.send(message{Hello: g.own})
	g.read()
	select {
	case <-g.admitted:
		return g, nil
	case <-g.outcome.Done():
		return nil, g.Fail(ctx, context.Cause(g.outcome))
	case <-ctx.Done():
		return nil, g.Fail(ctx, context.Cause(ctx))
	}
}

func (id *ID) dial(ctx context.Context, root []string, c job.Config) (net.Conn, error) {
	key, err := id.key()
	if err != nil {
		return nil, err
	}
	if limit := patience(c.Timeout); limit != 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, limit)
		defer cancel()
	}
	search := address.Search{Targets: root, GiveUp: closedForGood}
	search.Shake = func(raw net.Conn) (net.Conn, []byte, error) { return key.Client(raw, nil) }
	found, err := search.Run(ctx)
	if err != nil {
		return nil, fmt.Errorf("rank %d cannot reach the process that made the id, at %s: %w", c.Rank, search.Tried(), err)
	}
	return found.Conn, nil
}

// read starts to follow what the root says.
func (g *GrowClient) read() {
	var end context.CancelCauseFunc
	g.outcome, end = context.WithCancelCause(context.Background())
	go func() {
		var root *process
		cause := g.serve(patience(g.config.Timeout), func(m *message) {
			switch {
			case m.Failure != nil:
				end(m.Failure.err())
			case m.Joined:
				end(errJoined)
			case m.Hello != nil && root == nil:
				root = m.Hello
				close(g.admitted)
			case m.Rendezvous != nil && len(g.rendezvous) == 0:
				g.rendezvous <- m.Rendezvous
			}
		})
		if root == nil {
			end(fmt.Errorf("the process that made the id %w", cause))
		} else {
			end(root.lost(cause))
		}
	}()
}

// Join calls join once rank 0 has come, with the job's token and rendezvous, and then waits until all ranks have joined.
// If any fails or is lost, join's context ends, and all get the first cause. What join has made is then of no use.
func (g *GrowClient) Join(ctx context.Context, join func(context.Context, job.Config) error) error {
	joining, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(g.outcome, cancel)()
	if g.own.Rank == 0 {
		listener, at, err := listen()
		if err != nil {
			return g.Fail(ctx, err)
		}
		defer listener.Close()
		g.config.Listener = listener
		g.send(message{Rendezvous: at.targets()})
	}
	err := g.awaitRendezvous(joining)
	if err == nil {
		err = join(joining, g.config)
	}
	if err != nil {
		return g.Fail(ctx, err)
	}
	g.send(message{Joined: true})
	<-joining.Done()
	if context.Cause(g.outcome) == errJoined {
		g.Close()
		return nil
	}
	return g.Fail(ctx, cmp.Or(context.Cause(ctx), context.Cause(g.outcome)))
}

func (g *GrowClient) awaitRendezvous(ctx context.Context) error {
	for pause := 10 * time.Second; ; pause *= 2 {
		select {
		case targets := <-g.rendezvous:
			g.config.Addr = strings.Join(targets, ",")
			return nil
		case <-ctx.Done():
			return fmt.Errorf("%w while waiting for the members to call ncclCommGrow", context.Cause(ctx))
		case <-time.After(pause):
			g.config.Log.Warn("tutti: Grow is waiting for the members to call ncclCommGrow", "rank", g.own.Rank)
		}
	}
}

// Fail ends the growing on all ranks. It returns the first cause that the root has heard or, if ctx has ended, err.
func (g *GrowClient) Fail(ctx context.Context, err error) error {
	defer g.Close()
	g.send(message{Failure: failureOf(err, g.own)})
	select {
	case <-g.outcome.Done():
	case <-ctx.Done():
	}
	if cause := context.Cause(g.outcome); ctx.Err() == nil && cause != errJoined {
		return cause
	}
	return err
}
