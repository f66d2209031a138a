package server

import (
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/tutti/tutti/internal/remotegpu/protocol"
)

// maxBacklog is how much may wait in a client's streams before its next call is left unread.
const maxBacklog = 256 << 20

// heartbeat gives signs of life and looks for the client's, until it has gone. The reader cannot: it may be in the driver,
// behind a kernel without end.
func (c *client) heartbeat() {
	tick := time.NewTicker(protocol.HeartbeatPeriod(c.timeout))
	defer tick.Stop()
	for heard, since := int64(0), time.Now(); ; {
		select {
		case <-tick.C:
		case <-c.conn.Closed():
			return
		}
		var silent bool
		if arrived, known := c.conn.Arrived(); arrived != heard {
			heard, since = arrived, time.Now()
		} else if known {
			silent = c.overdue(since)
		} else if c.overdue(since) {
			silent = c.stoppedReading()
			since = time.Now()
		}
		if silent {
			c.disconnect("it gave no sign of life for %v; to stop a program, as a debugger does, set TUTTI_TIMEOUT=off", c.timeout)
		}
		for _, m := range keys(&c.mu, c.memberships) {
			m.tellLate()
		}
		c.conn.Add(0, &protocol.Heartbeat{}, nil)
		c.conn.Nudge()
	}
}

// stoppedReading tests a client whose signs of life may be stuck behind its unread calls. A live client always reads, so
// it is sent more filler than sockets hold. If theirs are larger, later tests fill them.
func (c *client) stoppedReading() bool {
	const fillerBytes = 16 << 20
	filler := make([]byte, protocol.MaxPayload)
	for range fillerBytes / len(filler) {
		start, impatient := time.Now(), time.AfterFunc(c.timeout, c.conn.Close)
		c.conn.Send(0, &protocol.Data{}, filler)
		if !impatient.Stop() || c.overdue(start) {
			return true
		}
	}
	return false
}

func (c *client) overdue(since time.Time) bool {
	return c.timeout > 0 && time.Since(since) >= c.timeout
}

// awaitRoom waits until the client's next call may be read, and reports whether the client is still there. A stream that
// waits for a Release would wait for ever, since that lies unread.
func (c *client) awaitRoom() bool {
	var last int64
	var since time.Time
	for kept := c.backlog.Load(); kept > maxBacklog; kept = c.backlog.Load() {
		if kept != last {
			last, since = kept, time.Now()
		} else if c.overdue(since) && slices.ContainsFunc(keys(&c.mu, c.streams), func(s *stream) bool { return s.fenced.Load() }) {
			c.disconnect("it queued more than %d MiB of calls on streams that wait for its host; wait for them sooner", maxBacklog>>20)
		}
		select {
		case <-c.conn.Closed():
			return false
		case <-time.After(time.Millisecond):
		}
	}
	return true
}

// disconnect hangs up, and tells the client and the server's log why.
func (c *client) disconnect(format string, args ...any) {
	why := fmt.Sprintf(format, args...)
	fmt.Fprintf(os.Stderr, "tutti: worker %d has dropped a client: %s\n", os.Getpid(), why)
	refusal := protocol.Error{Code: protocol.Unavailable, Text: "the GPU server has dropped this process: " + why}
	c.conn.Send(0, &protocol.Answer{Error: refusal, Fatal: true}, nil)
	c.conn.Close()
}
