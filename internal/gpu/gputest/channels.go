//go:build linux && !tutti_static

package gputest

import (
	"time"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/gpu/driver"
)

// channels is a tutti::Channels.
type channels struct {
	producer
	window, peers, mailboxes uintptr
	rank, size               uint32
}

// A channel is both of the channels to one peer.
type channel struct {
	channels
	*Fake
	peer uint64
}

// The words of a tutti::detail::Peer.
const (
	peerWindow = iota
	peerRemote
	peerArrived
	peerAwaitedOnPort
	peerAwaitedOnMemory
)

const overdue, stranded, unmapped = 0, 1, 2

func (c channel) state(word int) driver.Ptr { return c.peers + uintptr(40*c.peer) + uintptr(8*word) }
func (c channel) load(p driver.Ptr) uint64  { return c.Word(p).Load() }

func (c channel) request(kind, dst, src, size uint64) uint64 {
	const most = 1<<36 - 1
	size = min(size, most)
	return c.push(c.Fake, min(dst, most)|size>>9<<36, min(src, most)|size&511<<36|kind<<45|min(c.peer, 0x7FFF)<<48)
}

func (c channel) fail(why uint64) bool { return c.wait(c.Fake, c.request(0, why, 0, 0)) }

func (c channel) spin(done func() bool) bool {
	start, due := time.Now(), time.Duration(1<<27)
	for i := 0; !done(); i++ {
		if c.load(c.done) >= released || c.Err() != nil {
			return false
		} else if c.load(c.mailboxes+uintptr(16*c.peer+8)) == 1 {
			return done() || c.fail(stranded)
		} else if time.Since(start)*time.Duration(max(c.ClockRate, 1)) >= due {
			c.request(0, overdue, uint64(due.Milliseconds()), 0)
			due *= 2
		}
		pause(i)
	}
	return true
}

// follow does a step, and reports whether the kernel goes on.
func (c channel) follow(s Step) bool {
	dst, src := uintptr(s.Dst), uintptr(s.Src)
	switch s.Op {
	case Put, Signal, PutWithSignal:
		c.request(s.Op+1, s.Dst, s.Src, s.Size)
	case Flush:
		return c.wait(c.Fake, c.request(4, 0, 0, 0))
	case Wait:
		target, signals := c.Word(c.state(peerAwaitedOnPort)).Add(1), c.mailboxes+uintptr(16*c.peer)
		return c.spin(func() bool { return c.load(signals) >= target }) && c.load(signals) < released
	case Set:
		c.Word(c.window + dst).Store(s.Size)
	case Move:
		c.Word(c.window + dst).Store(c.load(c.window + src))
	default:
		return (c.load(c.state(peerWindow)) != 0 || c.fail(unmapped)) && c.followOnMemory(s.Op, dst, src, s.Size)
	}
	return true
}

func (c channel) followOnMemory(op uint64, dst, src uintptr, flag uint64) bool {
	theirs := uintptr(c.load(c.state(peerWindow)))
	switch op {
	case Store:
		c.Word(theirs + dst).Store(c.load(c.window + src))
	case MemorySignal:
		c.Word(uintptr(c.load(c.state(peerRemote)))).Add(1)
	case MemoryWait:
		target := c.Word(c.state(peerAwaitedOnMemory)).Add(1)
		return c.spin(func() bool { return c.load(c.state(peerArrived)) >= target })
	case PutPacket:
		data := c.load(c.window + src)
		c.Word(theirs + dst).Store(flag<<32 | data<<32>>32)
		c.Word(theirs + dst + 8).Store(flag<<32 | data>>32)
	case WaitPacket:
		low, high := c.Word(c.window+src), c.Word(c.window+src+8)
		if !c.spin(func() bool { return low.Load()>>32 == flag && high.Load()>>32 == flag }) {
			return false
		}
		c.Word(c.window + dst).Store(high.Load()<<32 | low.Load()<<32>>32)
	}
	return true
}

func script(f *Fake, _ string, _ driver.Grid, params []byte) {
	p := buffer.As[struct {
		channels
		steps uintptr
		count int
	}](params)[0]
	if p.count == 0 {
		return
	}
	for _, s := range buffer.As[Step](f.Bytes(p.steps, p.count*40)) {
		if !(channel{p.channels, f, s.Peer}).follow(s) {
			return
		}
	}
}
