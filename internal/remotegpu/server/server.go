// Package server lends a host's GPUs over TCP, to the clients of package remotegpu.
//
// A [Server] only admits clients. It passes each one's socket to a worker process that it keeps for the client's job,
// and which runs [Work]. A GPU keeps processes apart, so a fault, a stray pointer or a crash ends only that job. The
// server kills a worker once its last client has gone, which frees all, also what a kernel without end holds.
package server

import (
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"sync"
	"time"

	"github.com/tutti/tutti/internal/job/handshake"
	"github.com/tutti/tutti/internal/remotegpu/protocol"
)

// Config says what a server lends, and to whom.
type Config struct {
	Token   string
	TLS     bool
	Quota   int      // bytes of GPU memory for each job; 0 is no limit
	MaxJobs int      // at a time
	GPUs    []string // their names, for the status
	Worker  []string // a command that calls Work
	Log     *slog.Logger

	Libraries []string // where to look for NVIDIA's, before the system's folders
}

// maxClients is the most processes of one job. Each takes pinned memory of the host.
const maxClients = 256

// A Server admits clients until it is closed.
type Server struct {
	config   Config
	key      *handshake.Key
	listener *handshake.Listener
	modules  *os.File // of the workers' cache
	running  sync.WaitGroup

	mu     sync.Mutex
	jobs   map[string]*process // by their secrets
	ending map[*process]bool   // killed, and not yet gone
	count  int                 // of all jobs so far
	closed bool
}

// Serve starts a server on listener, which it takes over.
func Serve(listener net.Listener, config Config) (*Server, error) {
	key, err := protocol.ServerKey(config.Token, config.TLS)
	if err != nil {
		listener.Close()
		return nil, err
	}
	s := &Server{config: config, key: key, jobs: map[string]*process{}, ending: map[*process]bool{}}
	if s.modules, err = createCacheFile(); err != nil {
		config.Log.Warn("modules will not be cached; name a folder that can be written to in TMPDIR", "why", err)
		s.modules, _ = os.Open(os.DevNull) // so that no other file gets its number in a worker
	}
	s.listener = handshake.NewListener(listener, key, func(v *handshake.Incoming) {
		defer v.Socket.Close()
		if err := s.accept(v); err != nil {
			config.Log.Info("turned a client away", "from", v.Socket.RemoteAddr(), "why", err)
		}
	})
	return s, nil
}

// Close ends all jobs, and waits until their workers are gone.
func (s *Server) Close() {
	s.listener.Close()
	s.mu.Lock()
	s.closed = true
	for _, p := range s.jobs {
		s.end(p)
	}
	s.mu.Unlock()
	s.listener.Wait()
	s.running.Wait()
	s.modules.Close()
}

func (s *Server) accept(v *handshake.Incoming) error {
	var version string
	stream, err := v.Shake(func(greeting []byte) []byte {
		version = string(greeting)
		v.Socket.SetDeadline(time.Now().Add(handshake.Timeout))
		return []byte(protocol.Version)
	})
	if err != nil {
		return err
	} else if version != protocol.Version {
		return fmt.Errorf("it speaks %.40q", version)
	}
	hello, err := protocol.Read[*protocol.Hello](stream)
	if err != nil {
		return err
	} else if len(hello.Job) == 0 {
		return protocol.Write(stream, &protocol.Admission{Status: s.status()})
	}
	p, err := s.admit(hello)
	if err != nil {
		_ = protocol.Write(stream, &protocol.Admission{Refusal: err.Error()}) // it is turned away in any case
		return err
	}
	if err = protocol.Write(stream, &protocol.Admission{}); err == nil {
		_, err = io.ReadFull(v.Socket, make([]byte, 1))
	}
	if err == nil {
		err = p.handOver(v.Socket)
	}
	if err != nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		p.admitted--
		s.endIfEmpty(p)
	}
	return err
}

// admit counts a client in with its job, whose worker it starts if need be.
func (s *Server) admit(hello *protocol.Hello) (*process, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	secret := string(hello.Job)
	s.awaitEnding(secret)
	p := s.jobs[secret]
	switch {
	case s.closed:
		return nil, fmt.Errorf("it is shutting down")
	case p == nil && len(s.jobs)+len(s.ending) >= s.config.MaxJobs:
		return nil, fmt.Errorf("it has as many jobs as it takes (%d); see tutti gpu status, or raise its --jobs", s.config.MaxJobs)
	case p == nil:
		var err error
		if p, err = s.start(hello); err != nil {
			return nil, fmt.Errorf("it cannot start a worker: %w", err)
		}
	case p.admitted-p.report.Left >= maxClients:
		return nil, fmt.Errorf("this job has %d processes on it, which is the limit", maxClients)
	}
	p.admitted++
	p.noteHost(hello.Host)
	return p, nil
}

// awaitEnding gives the workers of ended jobs a while to go, if a new job needs the place of one. It drops the lock.
func (s *Server) awaitEnding(secret string) {
	const patience = 5 * time.Second
	for start := time.Now(); time.Since(start) < patience; {
		if s.jobs[secret] != nil || len(s.ending) == 0 || len(s.jobs)+len(s.ending) < s.config.MaxJobs {
			return
		}
		s.mu.Unlock()
		time.Sleep(5 * time.Millisecond)
		s.mu.Lock()
	}
}

func (s *Server) endIfEmpty(p *process) {
	if p.report.Left >= p.admitted {
		s.end(p)
	}
}

// end kills a job's worker.
func (s *Server) end(p *process) {
	if s.jobs[p.secret] == p {
		delete(s.jobs, p.secret)
		s.ending[p] = true
		_ = p.command.Process.Kill() // it may have died
	}
}
