package server

import (
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/tutti/tutti/internal/remotegpu/protocol"
)

// maxBacklog is how much may wait in a guest's streams before its next call is left unread.
const maxBacklog = 256 << 20

// beat gives signs of life and looks for the guest's, until it has gone. The reader cannot: it may be in the driver,
// behind a kernel without end.
func (g *guest) beat() {
	tick := time.NewTicker(protocol.BeatPeriod(g.timeout))
	defer tick.Stop()
	for heard, since := int64(0), time.Now(); ; {
		select {
		case <-tick.C:
		case <-g.conn.Closed():
			return
		}
		var silent bool
		if arrived, known := g.conn.Arrived(); arrived != heard {
			heard, since = arrived, time.Now()
		} else if known {
			silent = g.overdue(since)
		} else if g.overdue(since) {
			silent = g.stoppedReading()
			since = time.Now()
		}
		if silent {
			g.dismiss("it gave no sign of life for %v; to stop a program, as a debugger does, set TUTTI_TIMEOUT=off", g.timeout)
		}
		for _, m := range keys(&g.mu, g.memberships) {
			m.tellLate()
		}
		g.conn.Add(0, &protocol.Beat{}, nil)
		g.conn.Nudge()
	}
}

// stoppedReading tests a guest whose signs of life may be stuck behind its unread calls. A live client always reads, so
// it is sent more filler than sockets hold. If theirs are larger, later tests fill them.
func (g *guest) stoppedReading() bool {
	const fillerBytes = 16 << 20
	filler := make([]byte, protocol.MaxPayload)
	for range fillerBytes / len(filler) {
		start, impatient := time.Now(), time.AfterFunc(g.timeout, g.conn.Close)
		g.conn.Send(0, &protocol.Data{}, filler)
		if !impatient.Stop() || g.overdue(start) {
			return true
		}
	}
	return false
}

func (g *guest) overdue(since time.Time) bool { return g.timeout > 0 && time.Since(since) >= g.timeout }

// awaitRoom waits until the guest's next call may be read, and reports whether the guest is still there. A stream that
// waits for a Release would wait for ever, since that lies unread.
func (g *guest) awaitRoom() bool {
	var last int64
	var since time.Time
	for kept := g.backlog.Load(); kept > maxBacklog; kept = g.backlog.Load() {
		if kept != last {
			last, since = kept, time.Now()
		} else if g.overdue(since) && slices.ContainsFunc(keys(&g.mu, g.streams), func(s *stream) bool { return s.fenced.Load() }) {
			g.dismiss("it queued more than %d MiB of calls on streams that wait for its host; wait for them sooner", maxBacklog>>20)
		}
		select {
		case <-g.conn.Closed():
			return false
		case <-time.After(time.Millisecond):
		}
	}
	return true
}

// warnOfStall tells the guest of a wait for a chunk, unless the timer is stopped in time. The kernel that keeps the
// chunks may be waiting for a call that lies unread, or may only be slow.
func (g *guest) warnOfStall() *time.Timer {
	long := 15 * time.Second
	if g.timeout > 0 {
		long = min(long, g.timeout/2)
	}
	return time.AfterFunc(long, func() { g.conn.Send(0, &protocol.Stalled{}, nil) })
}

// dismiss hangs up, and tells the guest and the server's log why.
func (g *guest) dismiss(format string, args ...any) {
	why := fmt.Sprintf(format, args...)
	fmt.Fprintf(os.Stderr, "tutti: worker %d has dropped a client: %s\n", os.Getpid(), why)
	refusal := protocol.Error{Code: protocol.Unavailable, Text: "the GPU server has dropped this process: " + why}
	g.conn.Send(0, &protocol.Answer{Error: refusal, Fatal: true}, nil)
	g.conn.Close()
}
