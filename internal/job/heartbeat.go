package job

import (
	"fmt"
	"net"
	"slices"
	"time"
)

// Silence is counted in ticks that this process has lived through, so that one that was frozen excludes
// nobody when it wakes. Each tick sends a heartbeat. The lower rank of a pair gives up first, by more
// than the two ticks that their counts can differ, so that a cut link excludes only one end.
const (
	ticksPerTimeout = 25
	lowerRankLimit  = 0.78 // of the timeout
	higherRankLimit = 0.92
)

type heartbeats struct {
	tick      time.Duration // 0 if no rank has a timeout
	lastTick  time.Time
	lastStall time.Time // when this process last woke from a long stop
}

// A dataSocket is a TCP socket of the engine's link to a peer.
type dataSocket struct {
	fd    int
	ticks int // for which it has been sending the same data again
}

func (j *Job) startHeartbeats() {
	if j.shortest == 0 {
		return
	}
	j.tick, j.lastTick = min(j.shortest/ticksPerTimeout, time.Second), time.Now()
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
	j.lastTick = now
	j.eachLink(func(_ *peer, l *link) {
		if !l.Backlogged() {
			l.Send([]byte{msgHeartbeat})
		}
	})
	for _, p := range j.peers {
		if j.states[p.rank] == nil {
			j.examine(p)
		}
	}
}

func (j *Job) examine(p *peer) {
	if len(p.links) > 0 {
		p.silence++
	}
	// With all cores busy, the goroutine that reads may run much later than this one.
	if j.overdue(p.silence, p.rank) && !slices.ContainsFunc(p.links, (*link).Unread) {
		j.exclude(p.rank, j.silent())
	}
	for _, d := range p.dials {
		if d.ticks++; !d.spare && j.overdue(d.ticks, p.rank) {
			j.exclude(p.rank, j.unreachable(d.search))
		}
	}
	for i := range p.data {
		j.examineData(p, &p.data[i])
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

// keepAlive makes an idle data connection fail if it is cut while the control connection is spared.
func (j *Job) keepAlive(socket net.Conn) {
	if tcp, ok := socket.(*net.TCPConn); ok && j.cfg.Timeout != 0 {
		step := min(max(j.cfg.Timeout/8, time.Second), time.Hour).Truncate(time.Second)
		tcp.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: 2 * step, Interval: step, Count: 5})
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

func (j *Job) examineData(p *peer, s *dataSocket) {
	if s.ticks++; !retransmitting(s.fd, j.tick) {
		s.ticks = 0
	}
	if j.overdue(s.ticks, p.rank) && !j.overdue(p.silence*2, p.rank) {
		j.exclude(p.rank, fmt.Sprintf("has acknowledged no data from rank %d for %v, though its heartbeats arrive; "+
			"check firewalls and the MTU between their hosts", j.Rank(), j.cfg.Timeout))
	}
}
