package engine

import (
	"math/bits"
	"time"

	"github.com/tutti/tutti/internal/contest"
	"github.com/tutti/tutti/internal/transport"
)

// A habit is what a receiver has learned of how to copy one peer's messages of about one size. The best way
// depends on whose cache holds the data, which only the clock can tell.
type habit struct {
	// Between two ordinary buffers. Cores that share a cache stage fresh data up to twice as fast as the
	// kernel copies it. With data that the receiver has read before, it can be the other way round.
	contest contest.Contest
	kernel  bool // the next message is to take that route
	untimed int  // messages until the clock is read again

	// Between two mapped buffers, of which each end copies a part.
	shift int8 // the sixteenths that the receiver has beyond a half: none, or fewer
	lead  int8 // how much more often it was done first than last, since that changed
}

// sizeClasses has a bit for each power of two.
type sizeClasses uint64

func classOf(size int) sizeClasses { return 1 << bits.Len(uint(size)) }

func (p *peer) habit(size int) *habit {
	if p.habits == nil {
		p.habits = new([bits.UintSize]habit)
	}
	return &p.habits[bits.Len(uint(size))]
}

func (h *habit) route() route {
	if h.kernel {
		return routeKernel
	}
	return routeStaged
}

// A timing is of a message between ordinary buffers. The zero timing is none.
type timing struct {
	route route
	began time.Duration
}

// Reading the clock adds a twentieth to a message of 64 KiB, and a trial of the slower route costs as much as five
// messages. So each comes only once in so many bytes.
const (
	timeEvery = 1 << 20
	tryEvery  = 256 << 20
)

// time starts the timing of a message, if one is due.
func (h *habit) time(r route) timing {
	if h.untimed > 0 {
		h.untimed--
		return timing{}
	}
	return timing{r, contest.Now()}
}

// learn ends the timing of a message, if there is one, and chooses the route of the next.
func (p *peer) learn(t timing, size int) {
	if t == (timing{}) {
		return
	}
	h, took := p.habit(size), contest.Now()-t.began
	if t.route == routeStaged {
		took += took / 8 // the first chunk was written before the clock began
	}
	h.contest.Record(int(t.route-routeStaged), took, size)
	if t.route == h.route() { // or else it was sent before the peer had the advice
		next := h.contest.Next(max(tryEvery/max(size, timeEvery), 64))
		if h.kernel = next == 1; next == h.contest.Leader() && t.route == h.route() {
			h.untimed = (timeEvery - 1) / size
		}
	}
	p.advise(size, h.kernel)
}

// advise tells the peer whether to offer ordinary memory of a size. An offer that ends in staging
// has cost a round trip for nothing.
func (p *peer) advise(size int, offer bool) {
	if class := classOf(size); offer == (p.stagedIn&class != 0) {
		p.stagedIn ^= class
		p.sendCredit()
	}
}

// onUnoffered is for a message to dst that a peer with no other work has sent at once, perhaps on this rank's advice.
func (p *peer) onUnoffered(dst []byte, large bool) timing {
	switch {
	case p.stagedIn&classOf(len(dst)) == 0:
	case large || p.writable(dst):
		p.advise(len(dst), true)
	default:
		return p.habit(len(dst)).time(routeStaged)
	}
	return timing{}
}

// relieve sets aside the messages that were offered only because that might be quicker, and that nobody has come for.
// Otherwise whether two ranks can both send first would depend on the clock. It reports whether there were any.
func (p *peer) relieve() (moved bool) {
	if p.mapper == nil || p.engine.copying.route != routeAny {
		return false
	}
	room := p.window * creditUnit // as much as could have come at once
	for in := p.early.first; in != nil; in = in.next {
		if in.head.kind != frameOffer {
			room -= int(in.head.size)
		}
	}
	for in := p.early.first; in != nil && room > 0; in = in.next {
		h := &in.head
		if h.kind == frameOffer && h.sig.kind == callMessage && h.size <= uint64(min(room, p.window/2*creditUnit)) && p.setAside(in, int(h.size)) {
			room, moved = room-int(h.size), true
		}
	}
	return moved
}

// setAside has the kernel read an offer, which from then on is like an eager message that came early.
func (p *peer) setAside(in *inbound, size int) bool {
	if in.window == (transport.Window{}) || in.window.Mappable() {
		return false
	}
	stash := p.engine.stashes.get(size)
	if n, _ := p.mapper.Get(stash, in.window, 0, false); n < size { // an error is left for Recv to meet
		p.engine.stashes.put(stash)
		return false
	}
	in.head.kind, in.window, in.stash, in.got = frameEager, transport.Window{}, stash, size
	if h := p.habit(size); !in.head.busy {
		h.contest.Record(int(routeKernel-routeStaged), yieldTime, size) // about what the sender has waited
		h.kernel = false
		p.advise(size, false)
	}
	p.signal(&header{kind: frameTaken, comm: in.head.comm, key: in.id}, nil) // last, so that the next message has the advice
	return true
}

// receiverPart returns how much of a message its receiver copies on routeBoth.
func (h *habit) receiverPart(size int) int {
	return size / 16 * (8 + int(h.shift)) &^ (transport.Grain - 1)
}

// balance moves the parts toward where both ends are done at once. It is slow to, since the lines between the
// old cut and the new have to change caches. The receiver's part never passes a half: it is often done first only
// because it starts first, and each byte of fresh data costs it more than it costs the sender.
func (h *habit) balance(receiverFirst bool) {
	const patience, maxShift = 32, 5
	step := int8(-1)
	if receiverFirst {
		step = 1
	}
	if h.lead += step; h.lead == step*patience {
		h.shift, h.lead = min(max(h.shift+step, -maxShift), 0), 0
	}
}

// quiet reports whether no frame is waiting in the link.
func (p *peer) quiet() bool {
	if p.express == nil || p.left > 0 || p.attached {
		return false
	}
	head, _ := p.express.Await(0)
	return head == nil
}
