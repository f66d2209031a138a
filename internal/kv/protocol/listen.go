package protocol

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"sync"
	"time"

	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/job/handshake"
	"github.com/tutti/tutti/internal/machine"
)

// An Acceptor is told, each time on a goroutine of its own, who has come to a server.
type Acceptor interface {
	// Accept takes a Conn, which it must Start.
	Accept(*Conn)

	// Attended adds to the number of workers whose job is still on.
	Attended(change int)
}

type listener struct {
	*Network
	ctx      context.Context
	acceptor Acceptor
	socket   string
	host     Host
	forming  sync.Map // of the names of Conns, each with a channel for each of its link's connections
}

// Serve accepts clients until ctx ends, and closes inner.
func (n *Network) Serve(ctx context.Context, inner net.Listener, a Acceptor) {
	l := &listener{Network: n, ctx: ctx, acceptor: a}
	name, _ := os.Hostname()
	namespace, _ := os.Readlink("/proc/self/ns/net")
	l.host = Host{machine.Describe().Boot, name + namespace}
	sockets := []net.Listener{inner}
	if runtime.GOOS == "linux" {
		if near, err := net.Listen("unix", "@tutti/kv/"+rand.Text()); err == nil {
			l.socket, sockets = near.Addr().String(), append(sockets, near)
		}
	}
	for _, socket := range sockets {
		handshakes := handshake.NewListener(socket, n.key, l.admit)
		defer handshakes.Wait()
		defer handshakes.Close()
	}
	<-ctx.Done()
}

// Alert tells all workers that this server is a candidate for a shard. Each gets its number, in two bytes.
func (n *Network) Alert(shard int) {
	for conn := range n.present.Range {
		go conn.(net.Conn).Write(binary.LittleEndian.AppendUint16(nil, uint16(shard)))
	}
}

func (l *listener) admit(v *handshake.Incoming) {
	var h hello
	w := welcome{Version: version, Name: rand.Text(), Socket: l.socket, Host: l.host}
	stripes := new([job.MaxStreams]chan net.Conn)
	ctx, cancel := context.WithTimeout(l.ctx, openTime)
	defer cancel()
	defer l.forming.Delete(w.Name)
	conn, err := v.Shake(func(greeting []byte) []byte {
		if json.Unmarshal(greeting, &h) != nil || h.Version != version || max(h.Streams-1, h.Stripe) >= job.MaxStreams || h.Stripe < 0 {
			w.Refusal = fmt.Sprintf("the server speaks version %d of the protocol and the worker %d; use one release of tutti for both", version, h.Version)
		} else if h.Purpose == forControl {
			for i := range stripes {
				stripes[i] = make(chan net.Conn)
			}
			l.forming.Store(w.Name, stripes)
			w.RDMA = h.RDMA && l.noRDMA() == nil
		}
		text, _ := json.Marshal(w) // it has nothing that could fail
		return text
	})
	if errors.Is(err, handshake.ErrToken) {
		l.log.Warn("tutti: refused a process with another token", "from", v.Socket.RemoteAddr())
	}
	if err != nil || w.Refusal != "" {
		v.Socket.Close()
		return
	}
	switch keepAlive(v.Socket, h.Timeout); h.Purpose {
	case forPresence:
		l.acceptor.Attended(+1)
		defer l.acceptor.Attended(-1)
		defer context.AfterFunc(l.ctx, func() { conn.Close() })()
		l.present.Store(conn, nil)
		defer l.present.Delete(conn)
		_, err := conn.Read(make([]byte, 1))
		if conn.Close(); err != io.EOF { // the worker may be alive, and on its way back
			select {
			case <-time.After(h.Timeout):
			case <-l.ctx.Done():
			}
		}
	case forLink:
		if stripes, found := l.forming.Load(h.Name); found {
			select {
			case stripes.(*[job.MaxStreams]chan net.Conn)[h.Stripe] <- conn:
				return
			case <-ctx.Done():
			}
		}
		conn.Close()
	default:
		c, err := l.open(h.Route, w.RDMA, false, conn, func(stripe int) (net.Conn, error) {
			select {
			case conn := <-stripes[stripe]:
				return conn, nil
			case <-ctx.Done():
				return nil, ctx.Err()
			}
		})
		if err == nil {
			l.acceptor.Accept(c)
		} else {
			l.log.Info("tutti: cannot link to a client", "from", v.Socket.RemoteAddr(), "cause", err)
		}
	}
}
