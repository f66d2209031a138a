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
// The late ranks have yet to make their part of some call. The stalling ones hold up the calls that are running.
func (c *Comm) Overdue(ticks int, late, stalling []int) {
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
		c.passBlockedOn(stalling, 0)
	}
	if warn && len(late) > 0 {
		g.warnOfWait(ticks, "a GPU call", late)
	} else if warn {
		g.instance.log.Warn(fmt.Sprintf("tutti: a GPU stream of rank %d has not passed a call for %v; "+
			"it waits for earlier work on that stream or on a peer's, or for another host", g.rank, time.Duration(ticks)*progress.Tick))
	}
}

// A process is blocked while it can make no call until its GPU's streams move. It then sends a token to the ranks that it
// waits for, and they to those that they wait for. If the token returns, the wait is a deadlock and no slow peer's.
var blocked = struct {
	sync.Mutex
	own, heard map[uint64]time.Time
}{own: map[uint64]time.Time{}, heard: map[uint64]time.Time{}}

// tokenLife outlasts some rounds of questions.
const tokenLife = 4 * askEvery * progress.Tick

// A blockedControl carries tokens.
type blockedControl struct {
	Tokens []uint64
	Call   uint64 // the collective that the sender waits in, if any; a rank that has come to it does not hold it up
}

// NoteBlocked must be called at each tick while this process is blocked, with one random token. It reports whether that
// has returned.
func NoteBlocked(token uint64) (deadlock bool) {
	blocked.Lock()
	defer blocked.Unlock()
	blocked.own[token] = time.Now()
	return time.Since(blocked.heard[token]) < tokenLife
}

func (c *Comm) passBlockedOn(ranks []int, call uint64) {
	var tokens []uint64
	blocked.Lock()
	for _, known := range []map[uint64]time.Time{blocked.own, blocked.heard} {
		maps.DeleteFunc(known, func(_ uint64, at time.Time) bool { return time.Since(at) > tokenLife })
		tokens = slices.AppendSeq(tokens, maps.Keys(known))
	}
	blocked.Unlock()
	slices.Sort(tokens) // of very many, the lowest go round
	tokens = slices.Compact(tokens)
	me := c.Member(c.Rank())
	for i := 0; len(tokens) > 0 && i < len(ranks); i++ {
		if m := c.Member(ranks[i]); m.Pid != me.Pid || m.Host != me.Host {
			c.instance.job.Send(c.group.members[ranks[i]], control{Comm: c.id, Blocked: &blockedControl{tokens[:min(len(tokens), maxAsked)], call}}.encode())
		}
	}
}

func (c *Comm) hearBlocked(b *blockedControl) {
	blocked.Lock()
	defer blocked.Unlock()
	for i := 0; i < len(b.Tokens) && (b.Call == 0 || b.Call > c.history.calls); i++ {
		blocked.heard[b.Tokens[i]] = time.Now()
	}
}
