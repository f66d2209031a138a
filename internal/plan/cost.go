package plan

import "time"

// Picoseconds is a duration in the cost model, which counts in integers: floating point differs
// between processors in the last bit, and all ranks must choose alike.
type Picoseconds int

const (
	nanosecond  Picoseconds = 1000
	microsecond             = 1000 * nanosecond
)

// Duration rounds p down to nanoseconds.
func (p Picoseconds) Duration() time.Duration { return time.Duration(p / nanosecond) }

// A Link is what a transport costs.
type Link struct {
	Latency Picoseconds // from the end of sending to the start of receiving
	Message Picoseconds // of a core at each end, for a message
	Byte    Picoseconds // of a core at each end, for a byte
	Wire    Picoseconds // of the host's network port in each direction, for a byte
	Peer    Picoseconds // for each peer that a call keeps a connection to and polls
}

func (l Link) hop() Picoseconds     { return l.Latency + 2*l.Message }
func (l Link) perByte() Picoseconds { return max(l.Byte, l.Wire) }

const (
	// CopyByte is what it takes a core to copy or to fold a byte: 10 GB/s.
	CopyByte Picoseconds = 100

	// turnOnCore is the wait for a rank that must first be scheduled.
	turnOnCore = 5 * microsecond
)

var (
	sharedMemory = Link{Latency: 150 * nanosecond, Message: 50 * nanosecond, Byte: CopyByte}

	networks = [...]Link{
		TCP:  {Latency: 15 * microsecond, Message: 3 * microsecond, Byte: 250, Wire: 800, Peer: microsecond},          // 10 Gbit/s
		RDMA: {Latency: 2 * microsecond, Message: 300 * nanosecond, Byte: CopyByte, Wire: 80, Peer: 100 * nanosecond}, // 100 Gbit/s
	}
)

// conditions are what the costs depend on besides the call and the layout of ranks. They may differ
// between two runs of a job, so they must not change the bits of a result.
type conditions struct {
	network        Network
	oversubscribed bool
}

// reference are the conditions under which everything is decided that fixes the order of a sum. A wrong
// choice costs most on the slower network.
var reference = conditions{network: TCP}

func (c conditions) links() (near, far Link) {
	near, far = sharedMemory, networks[c.network]
	if c.oversubscribed {
		near.Latency += turnOnCore
		far.Latency += turnOnCore
	}
	return near, far
}

// Links returns the costs within a host and between hosts.
func (l *Layout) Links(oversubscribed bool) (near, far Link) {
	return conditions{l.network, oversubscribed}.links()
}

// slowest returns the link that sets the pace between teams.
func (l *Layout) slowest(under conditions) Link {
	near, far := under.links()
	if l.Hosts() == 1 {
		return near
	}
	return far
}

// A load is what an algorithm asks of its busiest team, in closed form.
type load struct {
	hops     int // messages that wait for one another
	inner    int // those of them that stay within a host
	messages int // sent and received
	peers    int
	moved    int // bytes sent and received
	copied   int // bytes copied or folded besides
	atRoot   int // bytes sent or received by a root, while the others have little to do
	wire     int // bytes through its host's port, in the busier direction
	fill     int // bytes that hop, one after another, before all links are busy

	rails int // ranks of the team that share this work
	turns int // how often the leader hears from its team, or tells it something
	trips int // how often the data passes between the leader and its team
}

// then returns the load of l followed by next.
func (l load) then(next load) load {
	return load{
		hops: l.hops + next.hops, inner: l.inner + next.inner,
		messages: l.messages + next.messages, peers: max(l.peers, next.peers),
		moved: l.moved + next.moved, copied: l.copied + next.copied, atRoot: l.atRoot + next.atRoot,
		wire: l.wire + next.wire, fill: l.fill + next.fill,
		rails: max(l.rails, next.rails), turns: l.turns + next.turns, trips: l.trips + next.trips,
	}
}

// predict returns how long l takes. Cores and wires move bytes side by side. Latency and arithmetic
// come on top.
func (s shape) predict(l load, under conditions) Picoseconds {
	link := s.layout.slowest(under)
	near, _ := under.links()
	rails := max(l.rails, 1)
	if under.oversubscribed && s.layout.Hosts() == 1 { // a rank that is busy shares its core with another such
		l.moved, l.copied = 2*l.moved, 2*l.copied
	}
	waiting := Picoseconds(l.hops-l.inner)*link.hop() + Picoseconds(l.inner)*near.hop() +
		Picoseconds(l.peers)*link.Peer + Picoseconds(l.fill)*link.perByte() + Picoseconds(l.copied/rails)*CopyByte
	working := Picoseconds(max(l.messages/rails-2*(l.hops-l.inner), 0))*link.Message + Picoseconds(l.moved/rails+l.atRoot)*link.Byte
	if s.largest > 1 {
		waiting += Picoseconds(l.trips) * near.hop()
		messages := l.turns * (s.largest + rails - 2) / rails
		bytes := l.trips * s.bytes() * (s.largest + rails - 2) / rails
		inTeam := Picoseconds(messages)*near.Message + Picoseconds(bytes)*near.Byte
		if l.turns > l.trips {
			working += inTeam
		} else {
			waiting += inTeam
		}
	}
	return waiting + max(working, Picoseconds(l.wire)*link.Wire)
}
