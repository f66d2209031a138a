package job

import (
	"context"
	"encoding/binary"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/tutti/tutti/internal/after"
	"github.com/tutti/tutti/internal/job/wire"
)

// The first byte of each message on a control connection.
const (
	msgHeartbeat   byte = iota + 32
	msgNumbered         // wraps one of the next four, which must not be lost
	msgDirect           // from Send
	msgAgree            // from Agree
	msgStatusReply      // one rank's answer to a query
	msgBroadcast        // from Broadcast
	msgDepartures       // of ranks that are gone
	msgStatusQuery      // a query for all ranks
	msgCallBack         // asks a rank to dial
	msgClose            // from Close
)

// A peer is a rank that this one has had to do with.
//
// It may have any number of links: two ranks may dial each other at once, and one that is reset or stuck is replaced.
// Messages are numbered, go out on all links, and are kept until a heartbeat acknowledges them. So each arrives once,
// and in order. A link is closed in good order only after a close message; any other such end is the peer's exit.
type peer struct {
	rank      int
	links     []*link
	attached  int  // how many links there have been
	heard     bool // on one of them
	arriving  int  // control connections from it that are accepted, but not yet confirmed
	watched   bool // there is, has been or will be a link
	lifelines int  // open, or being dialled
	secured   bool // one has been open
	dials     []*dial
	data      []dataSocket

	unacked  [][]byte // the numbered messages after
	acked    uint64   // so many
	received uint64

	silence int           // ticks since it was last heard, or first dialled
	pid     int           // its process as this one would name it, if they share a Unix socket
	ran     time.Duration // for starving
}

// A link is a control connection.
type link struct {
	*wire.Conn
	heard   bool // the other end has taken it up
	told    int  // how much of the job's news it has been sent
	silence int  // ticks
}

func (p *peer) delivered() bool {
	return len(p.unacked) == 0 || slices.ContainsFunc(p.links, func(l *link) bool { return !l.Backlogged() })
}

func (p *peer) disconnected() bool { return len(p.links)+p.arriving == 0 }

func (j *Job) peer(rank int) *peer {
	p := j.peers[rank]
	if p == nil {
		p = &peer{rank: rank}
		j.peers[rank] = p
	}
	return p
}

// Watch makes sure that there is a control connection to rank, with heartbeats. It never blocks.
func (j *Job) Watch(rank int) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.watch(rank)
}

func (j *Job) watch(rank int) {
	if rank == j.Rank() || !j.active() || j.states[rank] != nil {
		return
	}
	if p := j.peer(rank); !p.watched {
		p.watched = true
		j.startDial(p, false)
	}
}

// Send sends msg, of up to MaxMessage bytes, to rank's Handler, and watches rank. Messages to one rank
// stay in order. It never blocks, and does not keep msg.
func (j *Job) Send(rank int, msg []byte) {
	checkLength(msg)
	frame := append([]byte{msgDirect}, msg...)
	j.mu.Lock()
	defer j.mu.Unlock()
	if rank == j.Rank() {
		j.deliver(func() { j.handler.Message(rank, frame[1:]) })
		return
	}
	j.send(rank, frame)
}

func checkLength(msg []byte) {
	if len(msg) > MaxMessage {
		panic(fmt.Sprintf("job: a control message of %d bytes is over the limit of %d", len(msg), MaxMessage))
	}
}

func (j *Job) send(rank int, frame []byte) {
	if !j.active() || j.states[rank] != nil {
		return
	}
	j.watch(rank)
	j.peers[rank].enqueue(frame)
}

// enqueue numbers a message, and sends it on all links that there are or will be.
func (p *peer) enqueue(frame []byte) {
	frame = append(wire.Message{msgNumbered}.Uint64(p.acked+uint64(len(p.unacked))), frame...)
	p.unacked = append(p.unacked, frame)
	for _, l := range p.links {
		l.Send(frame)
	}
}

// acknowledge forgets the messages that the peer has.
func (p *peer) acknowledge(received uint64) {
	if received > p.acked {
		n := min(int(received-p.acked), len(p.unacked))
		p.unacked, p.acked = slices.Delete(p.unacked, 0, n), p.acked+uint64(n)
	}
}

// attach makes conn a link to p, and brings p up to date.
func (j *Job) attach(p *peer, conn net.Conn, dialled bool) {
	if j.closed {
		conn.Close()
		return
	}
	l := &link{Conn: wire.NewConn(conn), heard: !dialled}
	if !dialled {
		l.Send(j.heartbeatFor(p))
	}
	for _, old := range p.links {
		if old.silence > stuckTicks || backingOff(old.Socket()) {
			reset(old.Socket())
		}
	}
	p.links, p.watched, p.silence, p.pid = append(p.links, l), true, 0, peerPid(l.Socket())
	for _, d := range p.dials {
		if d.purpose == forControl {
			d.stop(context.Canceled)
		}
	}
	j.tell(l)
	for _, frame := range p.unacked {
		l.Send(frame)
	}
	if p.attached++; p.attached == 1 {
		for _, frame := range j.recentBroadcasts {
			p.enqueue(frame)
		}
	}
	if j.leaving {
		j.sendClose(l)
	}
	j.spawn(func() { j.listenTo(p, l) })
	j.signal()
}

// reset closes a socket in a way that its other end cannot take for an exit.
func reset(socket net.Conn) {
	if tcp, ok := socket.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0) // fails only if it is closed already
		tcp.Close()
	}
}

func (j *Job) sendClose(l *link) {
	j.tell(l)
	l.Send([]byte{msgClose})
}

// listenTo reads l until it ends.
func (j *Job) listenTo(p *peer, l *link) {
	defer l.Close()
	defer after.Done(j.ctx, l.Close)()
	for open := true; open; {
		msg, err := l.Receive(maxFrame)
		j.mu.Lock()
		if err == nil {
			p.silence, p.ran, p.heard, l.silence, l.heard = 0, 0, true, 0, true
			err = j.receive(p, msg)
		}
		if open = err == nil; !open {
			p.links = slices.DeleteFunc(p.links, func(other *link) bool { return other == l })
			j.linkEnded(p, l, err)
			j.signal()
		}
		j.mu.Unlock()
	}
}

// receive acts on a message from p. An error ends the link.
func (j *Job) receive(p *peer, msg []byte) error {
	if msg[0] == msgClose {
		return ErrLeft
	}
	if !j.active() || j.ignores(p.rank) {
		return nil
	}
	switch msg[0] {
	case msgHeartbeat:
		return j.receiveHeartbeat(p, msg)
	case msgNumbered:
		return j.receiveNumbered(p, msg)
	case msgCallBack:
		return j.receiveCallBack(msg)
	case msgDirect:
		j.deliver(func() { j.handler.Message(p.rank, msg[1:]) })
		return nil
	case msgBroadcast:
		return j.receiveBroadcast(p, msg)
	case msgDepartures:
		return j.receiveDepartures(msg)
	case msgStatusQuery:
		return j.receiveStatusQuery(p, msg)
	case msgStatusReply:
		return j.receiveStatusReply(msg)
	case msgAgree:
		return j.receiveConsensus(p.rank, msg)
	}
	return wire.ErrMalformed
}

// ackBatch is after how many messages a heartbeat goes out early, so that the sender need not keep them.
const ackBatch = 64

func (j *Job) receiveNumbered(p *peer, msg []byte) error {
	number, n := binary.Uvarint(msg[1:])
	head := 1 + n
	if n <= 0 || len(msg) == head || msg[head] == msgNumbered || number > p.received {
		return wire.ErrMalformed
	} else if number < p.received {
		return nil
	}
	if p.received++; p.received%ackBatch == 0 {
		p.links[0].Send(j.heartbeatFor(p))
	}
	return j.receive(p, msg[head:])
}

// eachLink calls fn for the links to ranks that are still heard.
func (j *Job) eachLink(fn func(*peer, *link)) {
	for _, p := range j.peers {
		if !j.ignores(p.rank) {
			for _, l := range p.links {
				fn(p, l)
			}
		}
	}
}

// neighbours returns the ranks that this one keeps watch on: from each distance 1, 2, 4 and so on,
// the next that is not gone. The first of them joins the survivors in a ring. With the direction -1,
// it returns those that keep watch on this one.
func (j *Job) neighbours(direction int) []int {
	var ranks []int
	for step := 1; step < j.Size(); step *= 2 {
		for distance := step; distance < min(2*step, j.Size()); distance++ {
			if rank := (j.Rank() + j.Size() + direction*distance) % j.Size(); !j.isGone(rank) {
				ranks = append(ranks, rank)
				break
			}
		}
	}
	return ranks
}
