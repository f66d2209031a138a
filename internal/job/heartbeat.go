package job

import (
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/tutti/tutti/internal/job/wire"
)

// Silence is counted in ticks that this process has lived through, so that one that was frozen excludes
// nobody when it wakes. The lower rank of a pair gives up first, by more than their counts can differ, so
// that a cut link excludes only one end. An outage of three quarters of the timeout, 60 ticks, leaves that rank
// four in which to get through.
const (
	ticksPerTimeout = 80
	lowerRankLimit  = 67.5 / ticksPerTimeout
	higherRankLimit = 74.5 / ticksPerTimeout

	beatTicks  = 2 // between heartbeats
	stuckTicks = 8 // of silence, which no healthy link has
)

// TCP doubles its pauses during an outage, and may sleep through the rest of the timeout once that is over. So a link
// that is stuck is dialled afresh at each tick, and a try gets at least probeTime.
const probeTime = time.Second

// A rank that has waited for a processor for a third of the timeout says so for starvedTimeouts timeouts. To other hosts,
// the silence of its host's ranks then counts starvedPatience times less.
const (
	starvedTimeouts = 2
	starvedPatience = 4
)

type heartbeats struct {
	tick      time.Duration // 0 if no rank has a timeout
	ticks     int
	lastTick  time.Time
	lastStall time.Time   // when this process last woke from a long stop
	starved   map[int]int // by machine: the tick until which it counts as starved
	joined    bool        // all ranks have the table, and so send heartbeats
}

// A dataSocket is a TCP socket of the engine's link to a peer.
type dataSocket struct {
	fd    int
	ticks int // for which it has been sending the same data again, while the peer could be heard
	tries int // its retransmissions before those ticks
}

func (j *Job) startHeartbeats() {
	j.starved = map[int]int{}
	if j.shortest == 0 {
		return
	}
	j.tick, j.lastTick = min(j.shortest/ticksPerTimeout, time.Second/beatTicks), time.Now()
	j.spawn(func() {
		ticker := time.NewTicker(j.tick)
		defer ticker.Stop()
		for {
			select {
			case <-j.ctx.Done():
				return
			case <-ticker.C:
				j.heartbeat()
			}
		}
	})
}

func (j *Job) heartbeat() {
	j.mu.Lock()
	defer j.mu.Unlock()
	if !j.active() {
		return
	}
	now := time.Now()
	if now.Sub(j.lastTick) > j.shortest/2 {
		j.lastStall = now
	}
	if now.Sub(j.lastTick) > j.shortest/3 {
		j.noteStarved(j.Rank())
	}
	j.lastTick = now
	j.ticks++
	j.eachLink(func(p *peer, l *link) {
		if l.silence++; j.ticks%beatTicks == 0 && !l.Backlogged() {
			l.Send(j.heartbeatFor(p))
		}
	})
	for _, p := range j.peers {
		if p.watched && j.states[p.rank] == nil {
			j.examine(p)
		}
	}
}

func (j *Job) heartbeatFor(p *peer) []byte {
	return wire.Message{msgHeartbeat}.Uint64(p.received).Bool(j.isStarved(j.Rank()))
}

func (j *Job) receiveHeartbeat(p *peer, msg []byte) error {
	r := wire.NewReader(msg[1:])
	p.acknowledge(r.Uint64())
	if r.Bool() && !j.sameMachine(p.rank) {
		j.noteStarved(p.rank)
	}
	return r.End()
}

func (j *Job) noteStarved(rank int) {
	if j.tick != 0 {
		j.starved[j.entries[rank].machine] = j.ticks + starvedTimeouts*int(j.shortest/j.tick)
	}
}

func (j *Job) isStarved(rank int) bool { return j.ticks < j.starved[j.entries[rank].machine] }

// skipsTick reports whether this tick is not to be held against p, since it is short of processors.
func (j *Job) skipsTick(p *peer) bool {
	if !j.sameMachine(p.rank) {
		return j.isStarved(p.rank) && j.ticks%starvedPatience != 0
	}
	waited := p.silence
	for _, d := range p.dials {
		waited = max(waited, d.ticks)
	}
	if !j.overdue(3*waited, p.rank) || !starving(j.pidOf(p), &p.ran, j.cfg.Timeout) {
		return false
	}
	j.noteStarved(p.rank)
	return true
}

// pidOf returns the process of a rank of this host. In another container, only a Unix socket knows that.
func (j *Job) pidOf(p *peer) int {
	if p.pid == 0 && j.entries[p.rank].Host == hostname() {
		return j.entries[p.rank].Pid
	}
	return p.pid
}

func (j *Job) examine(p *peer) {
	stuck := !j.sameMachine(p.rank) && len(p.links) > 0 && !slices.ContainsFunc(p.links, func(l *link) bool { return !backingOff(l.Socket()) })
	skipsTick := j.skipsTick(p)
	if stuck || !j.sameMachine(p.rank) && !skipsTick && j.overdue(p.silence*3/2, p.rank) {
		j.startDial(p, true)
	}
	// Until all have joined, a rank may lack the table. The rendezvous watches it then.
	if skipsTick || !j.joined && len(p.links) > 0 {
		return
	}
	// With all cores busy, the goroutine that reads may run much later than this one.
	if p.silence++; p.attached > 0 && j.overdue(p.silence, p.rank) && !slices.ContainsFunc(p.links, (*link).Unread) {
		j.exclude(p.rank, j.silent())
	}
	cutOff := p.attached > 0 && (stuck || p.silence > stuckTicks) // which is for its silence to judge
	for _, d := range p.dials {
		if d.ticks++; cutOff {
			d.ticks = 0
		}
		if !d.spare && j.overdue(d.ticks, p.rank) {
			j.exclude(p.rank, j.unreachable(d.search))
		}
	}
	for i := range p.data {
		j.examineData(p, &p.data[i], cutOff)
	}
}

func (j *Job) silent() string { return fmt.Sprintf("gave no sign of life for %v", j.cfg.Timeout) }

func (j *Job) silenceLimit(rank int) time.Duration {
	if rank < j.Rank() {
		return time.Duration(higherRankLimit * float64(j.cfg.Timeout))
	}
	return time.Duration(lowerRankLimit * float64(j.cfg.Timeout))
}

// overdue reports whether that many ticks are too long to wait for rank.
func (j *Job) overdue(ticks, rank int) bool {
	return j.cfg.Timeout != 0 && time.Duration(ticks+1)*j.tick > j.silenceLimit(rank)
}

// stalledLately reports whether this process has just been stopped for long enough to be excluded.
func (j *Job) stalledLately() bool {
	return j.tick != 0 && (time.Since(j.lastTick) > j.shortest/2 || time.Since(j.lastStall) < j.shortest)
}

// keepAlive keeps NAT and firewalls from forgetting an idle connection. It judges nothing: the count outlasts any outage.
func (j *Job) keepAlive(socket net.Conn) {
	if tcp, ok := socket.(*net.TCPConn); ok {
		_ = tcp.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: time.Minute, Interval: time.Minute, Count: 127})
		retransmitEachSecond(tcp)
	}
}

// WatchSocket has rank declared gone if what is sent on fd, a TCP socket of its data link, goes unacknowledged
// while its heartbeats still come. TCP_USER_TIMEOUT would do that too, but also drops a peer that is merely
// slow to read. Call UnwatchSocket before closing fd.
func (j *Job) WatchSocket(rank, fd int) {
	j.mu.Lock()
	defer j.mu.Unlock()
	p := j.peer(rank)
	p.data = append(p.data, dataSocket{fd: fd})
}

// UnwatchSocket ends what WatchSocket began, if anything.
func (j *Job) UnwatchSocket(rank int) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if p := j.peers[rank]; p != nil {
		p.data = nil
	}
}

// examineData needs a retransmission that has failed while the network was up.
func (j *Job) examineData(p *peer, s *dataSocket, cutOff bool) {
	tries := retransmissions(s.fd, j.tick)
	if s.ticks++; tries == 0 || cutOff {
		s.ticks, s.tries = 0, tries
	}
	if j.overdue(s.ticks, p.rank) && tries > s.tries+1 {
		j.exclude(p.rank, fmt.Sprintf("has acknowledged no data from rank %d for %v, though its heartbeats arrive; "+
			"check firewalls and the MTU between their hosts", j.Rank(), j.cfg.Timeout))
	}
}
