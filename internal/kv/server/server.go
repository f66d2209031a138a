// Package server is the parameter server: it holds shards of each store that a job's workers open.
//
// One engine drives all connections, and its lock guards everything. A request for data is served where it arrives, and
// never blocks. Any other gets a goroutine, which lets go of the lock while it waits or uses the disk.
package server

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/kv/protocol"
	"github.com/tutti/tutti/internal/machine"
	"github.com/tutti/tutti/internal/progress"
)

// Config says how to serve.
type Config struct {
	Job  job.Config    // for its token, TLS and log; each worker brings its transports and timeout
	Wait time.Duration // for the first worker; 0 is for ever
	Stay bool          // serve until ctx ends, since a launcher knows better when the job does
}

var errEnded = errors.New("the job has ended")

type server struct {
	Config
	*progress.Engine
	network *protocol.Network
	ctx     context.Context
	stop    context.CancelCauseFunc
	running sync.WaitGroup

	present   int  // workers whose job is on
	visited   bool // one has come
	peers     map[*peer]bool
	colocated int // of those, over shared memory
	sessions  map[sessionID]*session
}

type sessionID struct {
	name  string
	shard int
}

// Serve serves one job's workers, and closes listener. It returns nil once all that have come have left their
// job, and an error if ctx ends first.
func Serve(ctx context.Context, listener net.Listener, config Config) (err error) {
	defer listener.Close()
	s := &server{Config: config, peers: map[*peer]bool{}, sessions: map[sessionID]*session{}}
	if s.network, err = protocol.NewNetwork(config.Job.Token, config.Job); err != nil {
		return err
	}
	defer s.network.Close()
	if s.Engine, err = progress.New(progress.Policy{Idle: true}); err != nil {
		return err
	}
	defer s.Engine.Close()
	s.ctx, s.stop = context.WithCancelCause(ctx)
	if config.Wait > 0 {
		defer time.AfterFunc(config.Wait, s.giveUp).Stop()
	}
	var serving progress.Request
	s.Lock()
	s.addColocated(0)
	s.NewScope(func(*progress.Request) {}).Start(context.Background(), &serving, forever{})
	s.Unlock()
	s.Watch(s.tick, func() {})
	s.network.Serve(s.ctx, listener, s)

	s.Lock()
	for p := range s.peers {
		p.conn.Close(errStopped)
	}
	for _, store := range s.sessions {
		store.free(errStopped)
	}
	serving.Finish(nil)
	s.Unlock()
	s.running.Wait()
	if cause := context.Cause(s.ctx); cause != errEnded {
		return cause
	}
	return nil
}

// forever is the task that keeps the engine driving.
type forever struct{}

func (forever) Advance() (moved, done bool) { return false, false }
func (forever) Awaited(ranks []int) []int   { return ranks }
func (forever) Cancel(context.Context)      {}
func (forever) Finish(cause error) error    { return cause }

// addColocated counts peers that come or go over shared memory, and may need this server's core.
func (s *server) addColocated(change int) {
	s.colocated += change
	cores := machine.Describe().Cores()
	s.SetPolicy(progress.Policy{Idle: true, Oversubscribed: float64(1+s.colocated) > cores, Throttled: cores < 1})
}

func (s *server) tick() {
	for _, store := range s.sessions {
		store.tick()
	}
}

func (s *server) giveUp() {
	s.Lock()
	defer s.Unlock()
	if !s.visited {
		s.stop(fmt.Errorf("no worker has come in %v; name this server in their TUTTI_SERVERS", s.Wait))
	}
}

// Attended is part of protocol.Acceptor, as is Accept.
func (s *server) Attended(change int) {
	s.Lock()
	defer s.Unlock()
	if s.present, s.visited = s.present+change, true; s.present == 0 && !s.Stay {
		s.stop(errEnded)
	}
}

func (s *server) Accept(conn *protocol.Conn) {
	s.Lock()
	defer s.Unlock()
	s.start(conn)
}

// unlocked runs fn without the lock.
func (s *server) unlocked(fn func()) {
	s.Unlock()
	defer s.Lock()
	fn()
}
