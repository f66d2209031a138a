package p2p

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/tutti/tutti/internal/list"
	"github.com/tutti/tutti/internal/progress"
	"github.com/tutti/tutti/internal/transport"
)

// An endpoint is the link to another rank, or to this one, and the traffic on it of all channels.
type endpoint struct {
	worker *Worker
	rank   int
	source progress.Source

	state      linkState
	abandon    context.CancelFunc // stops connecting
	transport  string
	link       transport.Link // nil unless state is linked; the others are what else it can do
	reader     transport.Reader
	direct     transport.Direct
	mapper     transport.Mapper
	prefetcher transport.Prefetcher
	striping   *striping
	copied     uint64 // bytes that the processor has copied into or out of the link
	carried    uint64 // bytes of messages since the last tick

	generation uint8 // counts the links that there have been
	reset      Reset // that has been sent for it, if it has a cause
	gone       bool  // there will be no other

	out    output
	in     input
	window int // the credit that each end starts with
	credit int
	owed   int // credit to return

	posted     table // receives that no message has matched
	unexpected table // messages that no receive has
	announced  table // sends that await the answer to their RTS
	cleared    table // receives that await the answer to their CTS
	lastNumber uint64
	arrivals   uint64
	controls   int                 // how many Expect calls stand
	copies     list.List[Transfer] // those that this end copies directly, one after another
}

type linkState uint8

const (
	unlinked linkState = iota
	dialling
	accepting
	linked
	closed // for good, or until a Reset is answered
)

func (w *Worker) endpoint(rank int) *endpoint {
	if ep := w.endpoints[rank]; ep != nil {
		return ep
	}
	ep := &endpoint{worker: w, rank: rank, window: networkCredit}
	if w.near(rank) {
		ep.window = sharedCredit
	}
	ep.credit = ep.window
	ep.source.Init(w.engine, ep)
	w.endpoints[rank], w.known = ep, append(w.known, ep)
	return ep
}

// expected returns how many frames are awaited that have not begun to arrive.
func (ep *endpoint) expected() int {
	return ep.posted.count + ep.announced.count + ep.cleared.count + ep.controls
}

// Poll is part of progress.Link.
func (ep *endpoint) Poll(drain bool) (moved, busy bool) {
	if f := ep.out.queue.First(); f != nil && ep.lacksCredit(f) {
		ep.collectCredit()
	}
	if ep.link != nil {
		moved = !ep.out.queue.Empty() && ep.flush()
		moved = ep.pump(drain) || moved
		moved = !ep.copies.Empty() && ep.copyDirectly() || moved
	}
	arriving := ep.in.current != nil && ep.in.current.state != unexpected
	return moved, ep.state != closed && (ep.expected() > 0 || arriving || !ep.out.queue.Empty() || !ep.copies.Empty())
}

func (ep *endpoint) wantsRoom() bool { return !ep.out.queue.Empty() && !ep.out.mute }

// Arm is part of progress.Link, as are the next three.
func (ep *endpoint) Arm() transport.Wakeup {
	ep.release()
	return ep.link.Arm(ep.wantsRoom())
}

func (ep *endpoint) Ready() bool       { return ep.link.Ready(ep.wantsRoom()) }
func (ep *endpoint) Disarm(fired bool) { ep.link.Disarm(fired) }

// Fail gives the link up. Requests end only when it is known what became of the peer: if it failed because of another
// rank, that is the news that they should end with.
func (ep *endpoint) Fail(err error) { ep.broken(linkError(err)) }

func linkError(err error) error {
	if err == io.EOF {
		return errClosedLink
	}
	return fmt.Errorf("lost its link: %w", err)
}

var errClosedLink = errors.New("closed its link")

func (ep *endpoint) broken(err error) {
	ep.report(err)
	ep.hangUp()
}

// exhausted gives the link up for an error that is this process's own fault.
func (ep *endpoint) exhausted(err error) {
	ep.hangUp()
	ep.worker.handler.Exhausted(ep.rank, err)
}

func (ep *endpoint) hangUp() {
	if ep.abandon != nil {
		ep.abandon()
	}
	if ep.link != nil {
		ep.source.Unwatch()
		ep.worker.job.UnwatchSocket(ep.rank)
		_ = ep.link.Close() // nothing could be done about it
	}
	ep.state, ep.link, ep.reader, ep.direct, ep.mapper, ep.prefetcher, ep.striping = closed, nil, nil, nil, nil, nil, nil
	ep.in.view, ep.in.used = nil, 0
	ep.worker.engine.WakeAll()
}

// drain takes all that has arrived from the link, within the bounds of credit.
func (ep *endpoint) drain() {
	for rounds := 2 * ep.window * creditUnit / Turn; rounds > 0 && ep.link != nil; rounds-- {
		flushed := ep.flush()
		if !ep.pump(true) && !flushed {
			return
		}
	}
}
