// Package kvtest gives tests parameter servers, on loopback.
package kvtest

import (
	"context"
	"crypto/rand"
	"log/slog"
	"net"
	"os"
	"os/exec"
	"testing"

	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/kv/server"
	"github.com/tutti/tutti/internal/testenv"
)

// Servers are the servers of one job. They end with the test.
type Servers struct {
	Addrs []string // not nil
	Token string
	Pids  []int // of those that are processes

	t       testing.TB
	sockets []*os.File // they stay open, so that no other test gets a dead server's port
	stops   []func()
	start   func(i int) (stop func())
}

// Start starts n servers in this process.
func Start(t testing.TB, n int) *Servers {
	s := &Servers{t: t}
	s.start = func(i int) func() {
		listener, err := net.FileListener(s.sockets[i])
		if err != nil {
			t.Error(err)
			return func() {}
		}
		ctx, stop := context.WithCancel(context.Background())
		done := make(chan struct{})
		go func() {
			defer close(done)
			config, err := job.FromEnv(func(c *job.Config) { c.Token, c.Log = s.Token, slog.New(slog.DiscardHandler) })
			if err == nil {
				err = server.Serve(ctx, listener, server.Config{Job: config})
			}
			if err != nil && ctx.Err() == nil {
				t.Errorf("a server has failed: %v", err)
			}
		}()
		return func() { stop(); <-done }
	}
	return s.open(n)
}

// Spawn starts n processes of tutti kv serve. It builds that command if program is empty.
func Spawn(t testing.TB, n int, program string) *Servers {
	s := &Servers{t: t, Pids: make([]int, n)}
	if program == "" {
		program = testenv.Build(t, "cmd/tutti")
	}
	s.start = func(i int) func() {
		cmd := exec.Command(program, "kv", "serve", "--inherit")
		cmd.Env, cmd.ExtraFiles, cmd.Stderr = append(os.Environ(), "TUTTI_TOKEN="+s.Token), s.sockets[i:i+1], os.Stderr
		if err := cmd.Start(); err != nil {
			t.Error(err)
			return func() {}
		}
		s.Pids[i] = cmd.Process.Pid
		return func() { _ = cmd.Process.Kill(); _ = cmd.Wait() }
	}
	return s.open(n)
}

func (s *Servers) open(n int) *Servers {
	s.Addrs, s.Token = []string{}, rand.Text()
	s.t.Cleanup(func() {
		for i, socket := range s.sockets {
			s.Kill(i)
			socket.Close()
		}
	})
	for i := range n {
		listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
		if err != nil {
			s.t.Fatal(err)
		}
		socket, err := listener.File()
		if listener.Close(); err != nil {
			s.t.Fatal(err)
		}
		s.Addrs, s.sockets = append(s.Addrs, listener.Addr().String()), append(s.sockets, socket)
		s.stops = append(s.stops, s.start(i))
	}
	return s
}

// Kill ends a server at once, and waits for that.
func (s *Servers) Kill(i int) {
	s.stops[i]()
	s.stops[i] = func() {}
}

// Restart kills a server, and starts another in its place.
func (s *Servers) Restart(i int) {
	s.Kill(i)
	s.stops[i] = s.start(i)
}
