package channels

import (
	"fmt"
	"time"

	"github.com/tutti/tutti/internal/gpu/mem"
	"github.com/tutti/tutti/internal/gpu/stream"
)

// The fields of a channel's trigger, as tutti.cuh packs them. One of no kind is a report.
const (
	kindPut, kindSignal, kindFlush = 1, 2, 4

	offsetBits      = 36
	maxWindow       = 1<<offsetBits - 2 // the next value stands for all that are too large
	maxChannelRanks = 1<<15 - 1
)

// What a report says, in place of dst.
const (
	reportOverdue  = iota // a wait has lasted src milliseconds
	reportStranded        // a wait cannot end, since the peer has closed
	reportUnmapped        // a memory channel was used that reaches no window
)

// handle carries out a kernel's trigger, on the proxy's goroutine.
func (ch *Channels) handle(t stream.Trigger) (err error) {
	const mask = 1<<offsetBits - 1
	dst, src, size := int(t.A&mask), int(t.B&mask), int(t.A>>offsetBits<<9|t.B>>offsetBits&511)
	kind, peer := t.B>>45&7, int(t.B>>48)
	if peer >= len(ch.ports) {
		return fmt.Errorf("a kernel of rank %d used the channel to rank %d, but there are %d ranks", ch.net.Rank(), peer, len(ch.ports))
	}
	if kind == 0 {
		return ch.handleReport(peer, dst, time.Duration(src)*time.Millisecond)
	}
	if kind&kindPut != 0 {
		if src+size > ch.window.Bytes || dst+size > ch.sizes[peer] {
			return fmt.Errorf("a kernel put %d bytes from offset %d of rank %d's window of %d bytes to offset %d of rank %d's window of %d bytes",
				size, src, ch.net.Rank(), ch.window.Bytes, dst, peer, ch.sizes[peer])
		} else if peer == ch.net.Rank() && src < dst+size && dst < src+size { // the driver leaves the result undefined
			return fmt.Errorf("a kernel of rank %d put %d bytes from offset %d to offset %d of its own window, which overlap", peer, size, src, dst)
		}
		err = ch.ports[peer].put(dst, src, size)
	}
	if err == nil && kind&kindSignal != 0 {
		err = ch.ports[peer].signal()
	}
	if err == nil && kind&kindFlush != 0 {
		err = ch.settle()
	}
	return err
}

func (ch *Channels) handleReport(peer, report int, waited time.Duration) error {
	me := ch.net.Rank()
	switch report {
	case reportStranded:
		return fmt.Errorf("a kernel of rank %d waits for rank %d, which has closed its channels", me, peer)
	case reportUnmapped:
		return fmt.Errorf("a kernel of rank %d used the memory channel to rank %d, whose window it has not mapped; ask mapped() first, or use the port channel", me, peer)
	}
	ch.ports[peer].watch()
	if waited >= warnAfter && time.Since(ch.warned[peer]) >= warnAfter/2 { // many threads may be waiting
		ch.warned[peer] = time.Now()
		m := ch.net.Member(peer)
		ch.net.Config().Log.Warn(fmt.Sprintf("tutti: a kernel of rank %d has waited %v for rank %d (pid %d on host %s)",
			me, waited.Round(time.Second), peer, m.Pid, m.Host))
	}
	return nil
}

func (ch *Channels) settle() error { return ch.copies.sync() }

func (ch *Channels) release(cause error) {
	ch.session.Comm.Fail(cause)
	ch.net.Fail(cause)
	for rank := range ch.ports {
		mailboxes(ch.inbox)[rank].signals.Store(mem.Released)
	}
}
