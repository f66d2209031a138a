package job

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"time"

	"github.com/tutti/tutti/internal/after"
	"github.com/tutti/tutti/internal/job/address"
	"github.com/tutti/tutti/internal/job/handshake"
	"github.com/tutti/tutti/internal/job/wire"
)

// socketName returns a name for an abstract Unix socket that nobody outside the job can foresee.
func (j *Job) socketName(role string) string {
	return fmt.Sprintf("@tutti/%x", j.key.Derive(string(j.session[:]) + role)[:16])
}

func (j *Job) serve(listener net.Listener) {
	j.listeners = append(j.listeners, handshake.NewListener(listener, j.key, j.admit))
}

// withTimeout limits ctx to the job's timeout, if there is one.
func (j *Job) withTimeout(ctx context.Context) (context.Context, context.CancelFunc) {
	if j.cfg.Timeout == 0 {
		return context.WithCancel(ctx)
	}
	return context.WithTimeout(ctx, j.cfg.Timeout)
}

// findMachine returns a rank that stands for all that share this one's network namespace: the one that
// wins the race for a Unix socket. Where that cannot be found out, this rank counts as alone.
func (j *Job) findMachine(ctx context.Context) int {
	name := j.socketName("machine")
	if listener, err := net.Listen("unix", name); err == nil {
		j.serve(listener)
		return j.Rank()
	}
	ctx, cancel := j.withTimeout(ctx)
	defer cancel()
	search := j.searchFor(j.Rank(), entry{}, entry{}, forNode)
	search.Targets, search.GiveUp = []string{name}, onRefusal(refusalGrace, true)
	found, err := search.Run(ctx)
	if err != nil {
		j.cfg.Log.Info("tutti: cannot find the other ranks of this host", "rank", j.Rank(), "tried", search.Tried())
		return j.Rank()
	}
	found.Conn.Close()
	winner, _ := parseHello(found.Greeting)
	return winner.from
}

// listen opens this rank's sockets, and returns their TCP addresses. proven is the address from which
// it reached the rendezvous.
func (j *Job) listen(oneHost bool, proven netip.Addr) ([]netip.AddrPort, error) {
	var ips []netip.Addr
	if !oneHost || !j.cfg.iface.All() { // a filter that matches nothing is an error even where it is of no use
		var err error
		if ips, err = address.Local(j.cfg.iface, proven); err != nil {
			return nil, err
		}
	}
	if abstractSockets && j.cfg.allows("shm") {
		listener, err := net.Listen("unix", j.socketName(fmt.Sprint(j.Rank())))
		if err != nil {
			return nil, fmt.Errorf("%w; to do without Unix sockets, set TUTTI_TRANSPORT=tcp", err)
		}
		j.serve(listener)
		if oneHost {
			return nil, nil
		}
	}
	if oneHost {
		return j.listenAt([]netip.Addr{address.Loopback()}, false)
	}
	return j.listenAt(ips, j.cfg.iface.All())
}

// listenAt listens at each of ips or, if everywhere is set, once for all addresses.
func (j *Job) listenAt(ips []netip.Addr, everywhere bool) ([]netip.AddrPort, error) {
	var addrs []netip.AddrPort
	var port uint16
	for i, ip := range ips {
		if i == 0 || !everywhere {
			at := ip
			if everywhere {
				at = netip.Addr{}
			}
			listener, err := j.cfg.ports.Listen(at)
			if err != nil {
				return nil, err
			}
			j.serve(listener)
			port = address.Of(listener.Addr()).Port()
		}
		addrs = append(addrs, netip.AddrPortFrom(ip, port))
	}
	return addrs, nil
}

// admit serves a connection to one of this rank's sockets.
func (j *Job) admit(v *handshake.Incoming) {
	caller := hello{purpose: notMe}
	conn, err := v.Shake(func(greeting []byte) []byte {
		caller = j.checkHello(greeting)
		return hello{wireVersion, j.Rank(), caller.from, caller.purpose, j.session}.encode()
	})
	switch {
	case caller.purpose == forControl:
		j.acceptControl(caller.from, v.Socket, conn)
	case err != nil:
		j.cfg.Log.Debug("tutti: turned a connection away", "rank", j.Rank(), "from", v.Socket.RemoteAddr(), "cause", err)
	case caller.purpose == forData:
		j.acceptData(caller.from, v.Socket, conn)
	case caller.purpose == forReturn:
		j.acceptReturn(caller.from, v.Socket, conn)
	case caller.purpose == forLifeline && j.confirmed(conn, j.haveTable):
		j.mu.Lock()
		defer j.mu.Unlock()
		j.holdLifeline(j.peer(caller.from), v.Socket)
	case caller.purpose == forLifeline:
		reset(v.Socket)
	case caller.purpose == forTable:
		j.shareTable(conn)
	default:
		v.Socket.Close()
	}
}

// checkHello returns the hello in greeting, with its purpose replaced if it is to be turned away.
func (j *Job) checkHello(greeting []byte) hello {
	h, err := parseHello(greeting)
	j.mu.Lock()
	defer j.mu.Unlock()
	switch {
	case err != nil || h.version != wireVersion || h.session != j.session:
		h.purpose = notMe
	case h.purpose == forNode:
	case h.to != j.Rank() || h.from == j.Rank() || h.from >= j.Size() || h.purpose < forTable || h.purpose > forReturn:
		h.purpose = notMe
	case j.ignores(h.from):
		h.purpose = youAreGone
	case j.leaving && j.excluded == nil:
		h.purpose = iHaveLeft
	case h.purpose == forControl:
		j.peer(h.from).arriving++
		j.peer(h.from).silence = 0 // after an outage, this is the first sign of life
	}
	return h
}

// confirmed waits until the dialler has picked conn, and then until ready is closed.
func (j *Job) confirmed(conn net.Conn, ready <-chan struct{}) bool {
	keep := after.Done(j.ctx, func() { conn.SetDeadline(time.Now()) })
	_, err := io.ReadFull(conn, make([]byte, len(confirmation)))
	if !keep() || err != nil {
		return false
	}
	select {
	case <-ready:
		return true
	case <-j.ctx.Done():
		return false
	}
}

// acceptControl ends an arrival that checkHello has counted. conn is nil if the handshake failed after that.
func (j *Job) acceptControl(rank int, raw, conn net.Conn) {
	ok := conn != nil && j.confirmed(conn, j.haveTable)
	j.mu.Lock()
	defer j.mu.Unlock()
	p := j.peers[rank]
	p.arriving--
	if ok {
		j.attach(p, conn, false)
	} else {
		raw.Close()
		j.settle()
		j.signal()
	}
}

func (j *Job) acceptData(rank int, raw, conn net.Conn) {
	if j.confirmed(conn, j.haveTable) {
		j.handOver(rank, raw, conn)
	} else {
		raw.Close()
	}
}

// handOver gives a data connection to the Handler, once there is one.
func (j *Job) handOver(rank int, raw, conn net.Conn) {
	select {
	case <-j.started:
	case <-j.ctx.Done():
	}
	j.mu.Lock()
	ok := j.unusable(rank) == nil && j.handler != nil
	j.mu.Unlock()
	if ok {
		j.keepAlive(raw)
		j.handler.Accept(rank, conn)
	} else {
		raw.Close()
	}
}

// shareTable sends the table, once this rank has it, to a rank below it in the tree.
func (j *Job) shareTable(conn net.Conn) {
	ok := j.confirmed(conn, j.haveTable)
	frames := wire.NewConn(conn)
	defer frames.Close()
	if ok {
		defer after.Done(j.ctx, frames.Close)()
		j.mu.Lock()
		msg := j.tableBytes
		j.mu.Unlock()
		frames.Send(msg)
		frames.Receive(1) // until the other end hangs up
	}
}
