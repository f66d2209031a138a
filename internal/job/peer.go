package job

import (
	"context"
	"fmt"
	"net"
	"slices"

	"github.com/tutti/tutti/internal/after"
	"github.com/tutti/tutti/internal/job/wire"
)

// The first byte of each message on a control connection.
const (
	msgHeartbeat   byte = iota + 32
	msgDirect           // from Send
	msgBroadcast        // from Broadcast
	msgDepartures       // of ranks that are gone
	msgAgree            // from Agree
	msgStatusQuery      // a query for all ranks
	msgStatusReply      // one rank's answer to it
	msgClose            // from Close
)

// A peer is a rank that this one has had to do with.
//
// Two ranks that dial each other at once keep both connections. Each sends its messages on the first
// that it got, which keeps them in order. A connection is closed on purpose only after a close message, so
// the end of any other means that the peer has exited.
type peer struct {
	rank     int
	links    []*link
	arriving int      // control connections from it that are accepted, but not yet confirmed
	watched  bool     // there is, has been or will be a link
	unsent   [][]byte // what waits for the first link
	dials    []*dial
	data     []dataSocket
	silence  int // ticks since it was last heard
}

// A link is a control connection.
type link struct {
	*wire.Conn
	heard bool // the other end has taken it up
	told  int  // how much of the job's news it has been sent
}

func (p *peer) delivered() bool {
	return len(p.unsent) == 0 && !slices.ContainsFunc(p.links, (*link).Backlogged)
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
		d := j.newDial(j.ctx, p, forControl)
		j.spawn(func() { j.dialControl(d) })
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
	if p := j.peers[rank]; len(p.links) > 0 {
		p.links[0].Send(frame)
	} else {
		p.unsent = append(p.unsent, frame)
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
		l.Send([]byte{msgHeartbeat})
	}
	p.links, p.watched, p.silence = append(p.links, l), true, 0
	for _, d := range p.dials {
		if d.purpose == forControl {
			d.stop(context.Canceled)
		}
	}
	j.tell(l)
	for _, frame := range slices.Concat(j.recentBroadcasts, p.unsent) {
		l.Send(frame)
	}
	p.unsent = nil
	if j.leaving {
		j.sendClose(l)
	}
	j.spawn(func() { j.listenTo(p, l) })
	j.signal()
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
			p.silence, l.heard = 0, true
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
		return nil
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
		return j.receiveVote(p.rank, msg)
	}
	return wire.ErrMalformed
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
// the next that is not gone. The first of them joins the survivors in a ring.
func (j *Job) neighbours() []int {
	var ranks []int
	for step := 1; step < j.Size(); step *= 2 {
		for distance := step; distance < min(2*step, j.Size()); distance++ {
			if rank := (j.Rank() + distance) % j.Size(); !j.isGone(rank) {
				ranks = append(ranks, rank)
				break
			}
		}
	}
	return ranks
}
