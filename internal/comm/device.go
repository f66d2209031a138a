package comm

import (
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/tutti/tutti/internal/progress"
)

// A Signature is the arguments on which all ranks must agree in a call of a [Device]. It holds no pointer.
type Signature struct{ words signature }

// Signature returns that of a call which a Device has been given.
func (call *Call) Signature() Signature { return Signature{call.signed} }

func (s Signature) String() string { return s.words.String() }

// watchers are what the watchdog calls for an instance's devices.
type watchers struct {
	sync.Mutex
	ticks map[*Comm]func()
}

// Watch has the watchdog call tick at each of its own, without the engine's lock, until stop. tick must not wait.
func (c *Comm) Watch(tick func()) (stop func()) {
	w := &c.instance.watchers
	w.Lock()
	defer w.Unlock()
	if w.ticks == nil {
		w.ticks = map[*Comm]func(){}
	}
	w.ticks[c] = tick
	return func() {
		w.Lock()
		defer w.Unlock()
		delete(w.ticks, c)
	}
}

func (in *instance) afterTick() {
	in.flushRecorder()
	in.watchers.Lock()
	defer in.watchers.Unlock()
	for _, tick := range in.watchers.ticks {
		tick()
	}
}

// Overdue does for a Device's calls, which have stood still for so many ticks, what the watchdog does for a request.
// The late ranks have yet to make their part of some call.
func (c *Comm) Overdue(ticks int, late []int) {
	c.engine.Lock()
	defer c.engine.Unlock()
	g, size := c.group, c.Size()
	ask, warn := g.due(ticks)
	if ask { // if any two ranks differ, two neighbours do
		for _, rank := range append(slices.Clone(late), (g.rank+1)%size, (g.rank+size-1)%size) {
			c.askOnce(g.members[rank])
		}
		for _, rank := range late {
			if k := c.peerOf(g.members[rank]); k.PeerClosed() {
				k.failClosed()
			}
		}
	}
	if warn && len(late) > 0 {
		g.warnOfWait(ticks, "a GPU call", late)
	} else if warn {
		g.instance.log.Warn(fmt.Sprintf("tutti: a GPU stream of rank %d has not passed a call for %v; "+
			"it waits for earlier work on that stream or on a peer's, or for another host", g.rank, time.Duration(ticks)*progress.Tick))
	}
}

// IsPeer reports whether o is another rank's end of the same communicator.
func (c *Comm) IsPeer(o *Comm) bool {
	mine, theirs := c.Config(), o.Config()
	return c.Rank() != o.Rank() && c.id == o.id && slices.Equal(c.group.members, o.group.members) && mine.Addr == theirs.Addr && mine.Token == theirs.Token
}

// A process is blocked while it can make no call until its GPU's streams move. It then sends a token to the ranks whose
// calls those wait for. Only blocked processes pass tokens on, so one that returns proves a deadlock.
var tokens = struct {
	sync.Mutex
	heard map[uint64]time.Time
}{heard: map[uint64]time.Time{}}

// tokenLife outlasts some rounds of questions.
const tokenLife = 4 * askEvery * progress.Tick

// Blocked must be called at each tick while this process is blocked, with one random token and the late ranks that the
// Device knows of. It reports whether the token has returned.
func (c *Comm) Blocked(token uint64, late []int) (deadlock bool) {
	tokens.Lock()
	maps.DeleteFunc(tokens.heard, func(_ uint64, at time.Time) bool { return time.Since(at) > tokenLife })
	_, deadlock = tokens.heard[token]
	all := append(slices.Collect(maps.Keys(tokens.heard)), token)
	tokens.Unlock()
	slices.Sort(all) // of very many, the lowest go round

	c.engine.Lock()
	defer c.engine.Unlock()
	if c.engine.Ticks()%askEvery != 0 {
		return deadlock
	}
	late = slices.Clone(late)
	for _, t := range c.markers.transfers {
		if !t.Matched() {
			if c.instance.worker.Drain(c.group.members[t.Rank()]); !t.Matched() && !slices.Contains(late, t.Rank()) {
				late = append(late, t.Rank())
			}
		}
	}
	me := c.Member(c.Rank())
	for _, rank := range late {
		if m := c.Member(rank); m.Pid != me.Pid || m.Host != me.Host {
			c.instance.job.Send(c.group.members[rank], control{Comm: c.id, Blocked: all[:min(len(all), maxAsked)]}.encode())
		}
	}
	return deadlock
}

func hearTokens(list []uint64) {
	tokens.Lock()
	defer tokens.Unlock()
	for _, token := range list {
		tokens.heard[token] = time.Now()
	}
}
