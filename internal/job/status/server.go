package status

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"time"

	"github.com/tutti/tutti/internal/after"
	"github.com/tutti/tutti/internal/job/wire"
)

// prefix starts the name of a server's abstract Unix socket. The user, the process and some noise follow.
const prefix = "@tutti-status/"

// A client sends one of these bytes, and gets a Job as JSON.
const (
	askName = 'n' // with its ranks only while it is joining, or if it is elastic
	askAll  = 'a'
)

// A Server answers for one rank. It needs no token: the kernel vouches that the asker is the rank's own
// user or root, either of whom could read the token from the process anyway.
type Server struct {
	listener net.Listener
	stop     context.CancelFunc
	running  sync.WaitGroup
}

// Open opens a server that answers with what report returns.
func Open(report func(all bool) Job) (*Server, error) {
	listener, err := net.Listen("unix", fmt.Sprintf("%s%d/%d/%s", prefix, os.Geteuid(), os.Getpid(), rand.Text()))
	if err != nil {
		return nil, err
	}
	wire.CloseOnFork(listener)
	ctx, stop := context.WithCancel(context.Background())
	s := &Server{listener: listener, stop: stop}
	s.running.Go(func() {
		for {
			conn, err := listener.Accept()
			switch {
			case errors.Is(err, net.ErrClosed):
				return
			case err != nil:
				time.Sleep(10 * time.Millisecond)
			case userOf(conn) != os.Geteuid() && userOf(conn) != 0:
				conn.Close()
			default:
				s.running.Go(func() { answer(ctx, conn, report) })
			}
		}
	})
	return s, nil
}

func answer(ctx context.Context, conn net.Conn, report func(all bool) Job) {
	defer conn.Close()
	defer after.Done(ctx, func() { conn.Close() })()
	conn.SetDeadline(time.Now().Add(10 * Timeout))
	var request [1]byte
	if _, err := io.ReadFull(conn, request[:]); err == nil && (request[0] == askName || request[0] == askAll) {
		json.NewEncoder(conn).Encode(report(request[0] == askAll))
	}
}

// Close closes the server, and waits for calls of report.
func (s *Server) Close() {
	s.stop()
	s.listener.Close()
	s.running.Wait()
}
