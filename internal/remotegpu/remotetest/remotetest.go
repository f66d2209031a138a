// Package remotetest gives tests a GPU server on loopback, whose workers are the test's own program. Only tests import it.
package remotetest

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"log/slog"
	"net"
	"os"
	"testing"
	"time"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/remotegpu"
	"github.com/tutti/tutti/internal/remotegpu/server"
)

const workerWord = "be-a-gpu-worker"

// Work comes first in TestMain. In a process that a Server has started, it works on host and does not return.
func Work(host driver.Host) {
	if len(os.Args) != 2 || os.Args[1] != workerWord {
		return
	}
	if err := server.Work(host); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

// A Server runs until its test ends.
type Server struct {
	*server.Server
	Config remotegpu.Config // for a client, but for its Job
}

// Serve starts a server. Of config it takes TLS, Quota, MaxJobs and Libraries.
func Serve(t testing.TB, config server.Config) *Server {
	t.Helper()
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	config.Token, config.Worker, config.MaxJobs = rand.Text(), []string{self, workerWord}, cmp.Or(config.MaxJobs, 16)
	config.Log = slog.New(slog.DiscardHandler)
	s := &Server{Config: remotegpu.Config{Addr: listener.Addr().String(), Token: config.Token, TLS: config.TLS, Timeout: time.Minute}}
	if s.Server, err = server.Serve(listener, config); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(s.Close)
	return s
}

// Env returns the variables with which a process uses the server.
func (s *Server) Env() []string {
	return []string{"TUTTI_GPU=" + s.Config.Addr, "TUTTI_GPU_TOKEN=" + s.Config.Token}
}

// Await asks for the server's status until it is as wanted, and returns it.
func (s *Server) Await(t testing.TB, what string, wanted func(server.Status) bool) server.Status {
	t.Helper()
	for start := time.Now(); ; time.Sleep(20 * time.Millisecond) {
		var status server.Status
		text, err := remotegpu.Status(s.Config)
		if err == nil {
			err = json.Unmarshal(text, &status)
		}
		if err == nil && wanted(status) {
			return status
		} else if err != nil || time.Since(start) > time.Minute {
			t.Fatalf("waiting for %s: the status is %s (%v)", what, text, err)
		}
	}
}
