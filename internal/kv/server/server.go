// Package server is the parameter server: it holds a shard of each store that a job's workers open.
package server

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/job/address"
	"github.com/tutti/tutti/internal/job/handshake"
	"github.com/tutti/tutti/internal/kv/protocol"
)

// Config says how to serve.
type Config struct {
	Job  job.Config    // for its token, TLS, interfaces and log; each worker brings its transports and timeout
	Wait time.Duration // for the first worker; 0 is for ever
	Stay bool          // serve until ctx ends, since a launcher knows better when the job does
}

var errEnded = errors.New("the job has ended")

type server struct {
	Config
	key   *handshake.Key
	ports address.Ports
	ctx   context.Context
	stop  context.CancelCauseFunc

	mu       sync.Mutex
	doors    int  // that are open
	visited  bool // a worker has come
	sessions map[sessionID]*session
}

type sessionID struct {
	name   string
	server int
}

// Serve serves one job's workers, and closes listener. It returns nil once all that have come have left their
// job, and an error if ctx ends first.
func Serve(ctx context.Context, listener net.Listener, config Config) (err error) {
	defer listener.Close()
	s := &server{Config: config, sessions: map[sessionID]*session{}}
	if s.key, err = protocol.NewKey(config.Job.Token, config.Job.TLS); err != nil {
		return err
	}
	if s.ports, err = address.PortsFromEnv(); err != nil {
		return err
	}
	s.ctx, s.stop = context.WithCancelCause(ctx)
	if config.Wait > 0 {
		defer time.AfterFunc(config.Wait, s.giveUp).Stop()
	}
	gate := handshake.NewListener(listener, s.key, s.receive)
	<-s.ctx.Done()
	gate.Close()
	gate.Wait()
	for _, store := range s.sessions {
		store.free()
	}
	if cause := context.Cause(s.ctx); cause != errEnded {
		return cause
	}
	return nil
}

func (s *server) giveUp() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.visited {
		s.stop(fmt.Errorf("no worker has come in %v; name this server in their TUTTI_SERVERS", s.Wait))
	}
}

// receive serves one visitor, from its handshake until it has left its job.
func (s *server) receive(v *handshake.Incoming) {
	from := v.Socket.RemoteAddr()
	guest, err := protocol.Admit(v, s.key, s.Job, s.ports)
	if errors.Is(err, handshake.ErrToken) {
		s.Job.Log.Warn("tutti: refused a process with another token", "from", from)
	}
	if err != nil {
		return
	}
	s.count(+1)
	defer s.count(-1)
	present, leave := context.WithCancel(s.ctx)
	defer leave()
	context.AfterFunc(present, func() { guest.Door.Close() })
	var serving sync.WaitGroup
	serving.Go(func() {
		if pair, err := guest.Pair(present); err == nil {
			s.serve(pair)
		} else if present.Err() == nil {
			s.Job.Log.Warn("tutti: cannot link to a worker", "from", from, "cause", err)
		}
	})
	_, _ = guest.Door.Read(make([]byte, 1))
	leave()
	serving.Wait()
}

func (s *server) count(change int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.doors, s.visited = s.doors+change, true; s.doors == 0 && !s.Stay {
		s.stop(errEnded)
	}
}

// enter returns the session that o names, which it makes if need be. exit must follow.
func (s *server) enter(o protocol.Opening) *session {
	s.mu.Lock()
	defer s.mu.Unlock()
	id := sessionID{o.Session, o.Server}
	if s.sessions[id] == nil {
		s.sessions[id] = newSession(o, s.Job.Log)
	}
	s.sessions[id].users++
	return s.sessions[id]
}

// exit frees a session when its last worker goes, unless more are to come.
func (s *server) exit(store *session) {
	expecting := store.expecting()
	s.mu.Lock()
	store.users--
	idle := store.users == 0
	last := idle && !expecting
	if last {
		delete(s.sessions, sessionID{store.Session, store.Server})
	}
	s.mu.Unlock()
	if idle {
		store.letGo()
	}
	if last {
		store.free()
	}
}
