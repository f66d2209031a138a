package simulate

import (
	"container/heap"
	"errors"

	"github.com/tutti/tutti/internal/plan"
)

// burst is the bytes of a message that must have left before its receiver can begin.
const burst = 32 << 10

// A world is the state of a simulation.
type world struct {
	Job
	image     func(host int) int
	near, far plan.Link

	cores    []core
	ports    []port
	channels []channel
	numbers  map[[2]int32]int32 // of the channels
	spare    []op

	agenda agenda
	result Result
}

type core struct {
	ops               []op
	started, complete int
	now               plan.Picoseconds
	asleepOn          *channel
}

// A port is a host's link. Each direction is taken until free, and has carried so many bytes.
type port struct {
	out, in struct {
		free  plan.Picoseconds
		bytes int
	}
}

type channel struct {
	from, to int32
	reader   int32 // to, or who stands for it
	queue    []arrival
}

// An arrival is when a message left, when its receiver can begin, and when all of it is there.
type arrival struct{ left, first, last plan.Picoseconds }

// An appointment is a core that can go on, or a message that has got through its sender's port.
type appointment struct {
	at      plan.Picoseconds
	rank    int32
	channel int32 // or local, for a core
	bytes   int
	left    plan.Picoseconds
}

type agenda []appointment

func (a agenda) Len() int { return len(a) }
func (a agenda) Less(i, j int) bool {
	return a[i].at < a[j].at || a[i].at == a[j].at && a[i].channel < a[j].channel
}
func (a agenda) Swap(i, j int) { a[i], a[j] = a[j], a[i] }
func (a *agenda) Push(x any)   { *a = append(*a, x.(appointment)) }
func (a *agenda) Pop() any     { *a = (*a)[:len(*a)-1]; return nil }

// add is heap.Push without its allocation.
func (a *agenda) add(next appointment) {
	*a = append(*a, next)
	heap.Fix(a, len(*a)-1)
}

func newWorld(j Job, ranks int, image func(int) int) *world {
	w := &world{
		Job: j, image: image, cores: make([]core, ranks), ports: make([]port, j.Layout.Hosts()),
		numbers: map[[2]int32]int32{}, result: Result{Symmetric: image != nil},
	}
	w.near, w.far = j.Layout.Links(j.Policy.Oversubscribed)
	return w
}

func (w *world) run() error {
	for rank := range w.cores {
		w.agenda.add(appointment{rank: int32(rank), channel: local})
	}
	for len(w.agenda) > 0 {
		next := w.agenda[0]
		heap.Pop(&w.agenda)
		if next.channel == local {
			w.work(int(next.rank))
		} else {
			w.enter(next)
		}
	}
	for _, c := range w.cores {
		if c.complete < len(c.ops) {
			return errors.New("a rank waits for a message that never comes")
		}
		w.result.Time = max(w.result.Time, c.now.Duration())
	}
	for _, c := range w.channels {
		if len(c.queue) > 0 {
			return errors.New("a message is never received")
		}
	}
	for _, p := range w.ports {
		w.result.Wire = max(w.result.Wire, p.out.bytes, p.in.bytes)
	}
	return nil
}

// work runs a core until it must wait for a message, or would use a port ahead of its time. It
// starts all that it may before it receives.
func (w *world) work(rank int) {
	c := &w.cores[rank]
	for c.complete < len(c.ops) {
		if c.started == len(c.ops) || c.complete < int(c.ops[c.started].after) {
			if !w.finish(rank, c.ops[c.complete]) {
				return
			}
			c.complete++
			continue
		}
		switch o := c.ops[c.started]; {
		case o.kind() == plan.Copy:
			w.spend(rank, o, plan.Picoseconds(o.size())*plan.CopyByte)
		case o.kind() != plan.Send:
		case w.crosses(&w.channels[o.channel]) && len(w.agenda) > 0 && w.agenda[0].at < c.now:
			w.agenda.add(appointment{at: c.now, rank: int32(rank), channel: local})
			return
		default:
			w.send(c, o)
		}
		c.started++
	}
}

func (w *world) crosses(ch *channel) bool {
	return w.Layout.Host(int(ch.from)) != w.Layout.Host(int(ch.to))
}

func (w *world) link(ch *channel) plan.Link {
	if w.crosses(ch) {
		return w.far
	}
	return w.near
}

func (w *world) send(c *core, o op) {
	ch, bytes, left := &w.channels[o.channel], plan.Picoseconds(o.size()), c.now
	link := w.link(ch)
	ready := c.now + link.Message
	c.now = ready + bytes*link.Byte
	if !w.crosses(ch) {
		w.deliver(ch, arrival{left, ready + min(bytes, burst)*link.Byte + link.Latency, c.now + link.Latency})
		return
	}
	out := &w.ports[w.Layout.Host(int(ch.from))].out
	start := max(ready, out.free)
	out.free, out.bytes = start+bytes*link.Wire, out.bytes+o.size()
	w.agenda.add(appointment{at: start, channel: o.channel, bytes: o.size(), left: left})
}

// enter takes a message through its receiver's port.
func (w *world) enter(m appointment) {
	ch, bytes := &w.channels[m.channel], plan.Picoseconds(m.bytes)
	in := &w.ports[w.Layout.Host(int(max(ch.reader, 0)))].in
	start := max(m.at, in.free)
	in.free, in.bytes = start+bytes*w.far.Wire, in.bytes+m.bytes
	pace := max(w.far.Wire, w.far.Byte)
	w.deliver(ch, arrival{m.left, start + min(bytes, burst)*pace + w.far.Latency, start + bytes*pace + w.far.Latency})
}

func (w *world) deliver(ch *channel, a arrival) {
	ch.queue = append(ch.queue, a)
	if ch.reader >= 0 && w.cores[ch.reader].asleepOn == ch {
		w.cores[ch.reader].asleepOn = nil
		w.agenda.add(appointment{at: a.first, rank: ch.reader, channel: local})
	}
}

// finish completes an op that has started, unless its message has not been sent yet.
func (w *world) finish(rank int, o op) bool {
	c := &w.cores[rank]
	switch {
	case o.kind() == plan.Send || o.kind() == plan.Copy:
	case o.channel == local:
		w.spend(rank, o, plan.Picoseconds(o.size())*plan.CopyByte)
	case len(w.channels[o.channel].queue) == 0:
		c.asleepOn = &w.channels[o.channel]
		return false
	default:
		ch := &w.channels[o.channel]
		a, link := ch.queue[0], w.link(ch)
		if ch.queue = ch.queue[1:]; len(ch.queue) == 0 {
			ch.queue = nil
		}
		c.now = max(max(c.now, a.first)+plan.Picoseconds(o.size())*link.Byte, a.last) + link.Message
		w.trace(Event{plan.Send, int(ch.from), int(ch.to), o.size(), a.left, c.now})
	}
	return true
}

func (w *world) spend(rank int, o op, cost plan.Picoseconds) {
	c := &w.cores[rank]
	if o.size() > 0 {
		w.trace(Event{o.kind(), rank, rank, o.size(), c.now, c.now + cost})
	}
	c.now += cost
}

func (w *world) trace(e Event) {
	if min(e.Rank, e.Peer) < w.Traced {
		w.result.Events = append(w.result.Events, e)
	}
}
