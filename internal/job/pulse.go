package job

import (
	"fmt"
	"net"
	"slices"
	"syscall"
	"time"
)

// Silence is counted in ticks that this process has lived through, so that one that was frozen accuses
// nobody when it wakes. Each tick sends a heartbeat. The lower rank of a pair gives up first, by more
// than the two ticks that their counts can differ, so that a cut link excludes only one end.
const (
	ticksPerTimeout = 25
	lowerPatience   = 0.78 // of the timeout
	higherPatience  = 0.92
)

type pulse struct {
	tick      time.Duration // 0 if no rank has a timeout
	lastTick  time.Time
	lastStall time.Time // when this process last woke from a long stop
	sockets   []*dataSocket
}

// A dataSocket is a TCP connection that the engine has taken over.
type dataSocket struct {
	rank  int
	raw   syscall.RawConn
	ticks int // for which it has been sending the same data again
}

func (j *Job) startPulse() {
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
				j.beat()
			}
		}
	})
}

func (j *Job) beat() {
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
			l.Send([]byte{msgBeat})
		}
	})
	for _, p := range j.peers {
		if j.verdicts[p.rank] == nil {
			j.examine(p)
		}
	}
	j.sockets = slices.DeleteFunc(j.sockets, j.examineSocket)
}

func (j *Job) examine(p *peer) {
	if len(p.links) > 0 {
		p.silence++
	}
	// With all cores busy, the goroutine that reads may run much later than this one.
	if j.overdue(p.silence, p.rank) && !slices.ContainsFunc(p.links, (*link).Unread) {
		j.accuse(p.rank, j.silent())
	}
	for _, d := range p.dials {
		if d.ticks++; j.overdue(d.ticks, p.rank) {
			j.accuse(p.rank, j.unreachable(d.search))
		}
	}
}

func (j *Job) silent() string { return fmt.Sprintf("gave no sign of life for %v", j.cfg.Timeout) }

func (j *Job) patience(rank int) time.Duration {
	if rank < j.Rank() {
		return time.Duration(higherPatience * float64(j.cfg.Timeout))
	}
	return time.Duration(lowerPatience * float64(j.cfg.Timeout))
}

// overdue reports whether that many ticks are too long to wait for rank.
func (j *Job) overdue(ticks, rank int) bool {
	return j.cfg.Timeout != 0 && time.Duration(ticks+1)*j.tick > j.patience(rank)
}

// stalledLately reports whether this process has just been stopped for long enough to be excluded.
func (j *Job) stalledLately() bool {
	return j.tick != 0 && (time.Since(j.lastTick) > j.shortest/2 || time.Since(j.lastStall) < j.shortest)
}

// guard watches a data connection for a cut that spares the control connection. Keep-alives cover it
// while it is idle, and examineSocket while it sends. TCP_USER_TIMEOUT would do the latter too, but
// also drops a peer that is merely slow to read.
func (j *Job) guard(rank int, raw net.Conn) {
	tcp, ok := raw.(*net.TCPConn)
	if !ok || j.cfg.Timeout == 0 {
		return
	}
	step := min(max(j.cfg.Timeout/8, time.Second), time.Hour).Truncate(time.Second)
	tcp.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: 2 * step, Interval: step, Count: 5})
	if raw, err := tcp.SyscallConn(); err == nil {
		j.sockets = append(j.sockets, &dataSocket{rank: rank, raw: raw})
	}
}

// examineSocket accuses the rank of a socket whose data goes unacknowledged while its heartbeats still
// come, and reports whether the socket is closed.
func (j *Job) examineSocket(s *dataSocket) (closed bool) {
	stuck := false
	if err := s.raw.Control(func(fd uintptr) { stuck = retransmitting(int(fd), j.tick) }); err != nil {
		return true
	}
	if s.ticks++; !stuck {
		s.ticks = 0
	}
	if j.overdue(s.ticks, s.rank) && !j.overdue(j.peer(s.rank).silence*2, s.rank) {
		j.accuse(s.rank, fmt.Sprintf("has acknowledged no data from rank %d for %v, though its heartbeats arrive; "+
			"check firewalls and the MTU between their hosts", j.Rank(), j.cfg.Timeout))
	}
	return false
}
