package channels

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/tutti/tutti/internal/fault"
	"github.com/tutti/tutti/internal/gpu/mem"
	"github.com/tutti/tutti/internal/gpu/stream"
)

// Channels end in two steps. A rank leaves, when it closes or fails: once its kernels and copies are over, it says so
// in its peers' mailboxes. That fails a kernel which still waits for it, and tells a peer that has failed when its
// window is safe. Close then waits for all peers to have left.

// warnAfter is how long a wait lasts before it is logged.
const warnAfter = 30 * time.Second

// longestLinger is how long a living peer may take to leave after a failure.
const longestLinger = 3 * stream.Grace

func (ch *Channels) leave() error {
	ch.leaving.Do(func() {
		if ch.proxy != nil {
			ch.outcome = cmp.Or(ch.proxy.stop(), ch.settle())
		}
		how := uint64(leftByClosing)
		if ch.session.Cause() != nil {
			how = leftByFailing
		}
		for _, p := range ch.ports {
			p.leave(how)
		}
		close(ch.left)
	})
	return ch.outcome
}

// leaveOnFailure ends the waits of kernels before it calls the driver, which may be locked until they end.
func (ch *Channels) leaveOnFailure() {
	select {
	case <-ch.done:
	case <-ch.session.Comm.Failed():
		ch.proxy.Fail(ch.session.Cause())
		ch.net.Fail(ch.session.Cause())
		_ = ch.leave() // Close reports it
	}
}

// Close waits for this rank's kernels and for all peers to close, after which nobody touches the window.
func (ch *Channels) Close() error {
	if ch.closed.Swap(true) {
		return nil
	}
	s := ch.session
	err := cmp.Or(ch.leave(), ch.awaitPeers())
	close(ch.done)
	ch.running.Wait()
	if ch.net != nil {
		_ = ch.net.Close() // the barrier has reported its failure
	}
	ch.protected.Close()
	ch.detach()
	writers := ch.lingering()
	if writers == nil {
		return cmp.Or(err, ch.free())
	}
	go func() {
		for ch.lingering() != nil {
		}
		_ = ch.free() // nobody is left to tell
	}()
	warning := fmt.Sprintf("a kernel of %s has not ended, and may still write to the window of rank %d; do not use that memory again",
		fault.NameRanks(writers), s.Comm.Rank())
	s.Comm.Config().Log.Warn("tutti: " + warning)
	return fmt.Errorf("%w; %s", cmp.Or(s.Cause(), err), warning)
}

func (ch *Channels) awaitPeers() error {
	if ch.net == nil {
		return nil
	}
	defer time.AfterFunc(warnAfter, func() {
		ch.net.Config().Log.Warn(fmt.Sprintf("tutti: rank %d has waited %v for the other ranks to close their channels", ch.net.Rank(), warnAfter))
	}).Stop()
	if ch.relays != nil {
		ch.relays.awaitEnds()
	}
	if err := ch.barrier(context.Background()); err != nil {
		return ch.session.Explain(err)
	}
	return nil
}

// lingering waits for the peers that have the window mapped, and returns those that have neither left nor died. A
// mapping cannot be revoked.
func (ch *Channels) lingering() (ranks []int) {
	start := time.Now()
	for rank, p := range ch.ports {
		m, mapped := p.(*mappedPort)
		for wait := (mem.Poller{}); ch.live && mapped && mailboxes(ch.inbox)[rank].left.Load() == 0; wait.Pause() {
			if waited := time.Since(start); waited > stream.Grace && !m.name.Held() {
				break
			} else if waited > longestLinger {
				ranks = append(ranks, rank)
				break
			}
		}
	}
	return ranks
}

func (ch *Channels) free() (err error) {
	d := ch.session.Device
	if ch.proxy != nil {
		err = ch.proxy.Close()
	}
	for _, p := range ch.ports {
		if m, ok := p.(*mappedPort); ok {
			err = cmp.Or(err, m.close())
		}
	}
	for _, p := range ch.held {
		err = cmp.Or(err, d.Imports.Drop(p))
	}
	if ch.relays != nil {
		err = cmp.Or(err, ch.relays.close())
	}
	if ch.copies != nil {
		err = cmp.Or(err, ch.copies.close())
	}
	if ch.inbox != nil {
		err = cmp.Or(err, ch.inbox.Close())
	}
	if ch.table.Addr != 0 {
		err = cmp.Or(err, d.Driver.Free(ch.table.Addr))
	}
	return cmp.Or(err, ch.protected.Release())
}
