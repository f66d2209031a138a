package comm

import (
	"errors"
	"maps"
	"sync"
	"time"

	"github.com/tutti/tutti/internal/fault"
)

// An origin is where a failure comes from: another process, or else one communicator of one job. A death fails all
// the communicators of a process, and the program hears of it from whichever it calls next.
type origin struct {
	host        string
	pid         int
	addr, token string
	group       uint64
}

// acknowledgements has when the program was last told of a failure from each origin.
var acknowledgements = struct {
	sync.Mutex
	at map[origin]time.Time
}{at: map[origin]time.Time{}}

func (c *Comm) origin() origin {
	me := c.Member(c.Rank())
	if peer, ok := errors.AsType[*fault.PeerError](c.group.err()); ok && (peer.Pid != me.Pid || peer.Host != me.Host) {
		return origin{host: peer.Host, pid: peer.Pid}
	}
	return origin{addr: c.Config().Addr, token: c.Config().Token, group: c.group.id}
}

// Acknowledge notes that the program knows of c's failure, if there is one. A [Device] holds undefined results back
// until then, so only what returns to the program may call it.
func (c *Comm) Acknowledge() {
	if c.group.err() == nil {
		return
	}
	c.group.acknowledged.Store(true)
	from, a := c.origin(), &acknowledgements
	a.Lock()
	defer a.Unlock()
	maps.DeleteFunc(a.at, func(_ origin, at time.Time) bool { return time.Since(at) > time.Minute })
	a.at[from] = time.Now()
}

// Acknowledged reports whether the program knows of c's failure: from c, or since a time from another communicator.
func (c *Comm) Acknowledged(since time.Time) bool {
	from, a := c.origin(), &acknowledgements
	a.Lock()
	defer a.Unlock()
	return c.group.acknowledged.Load() || a.at[from].After(since)
}
