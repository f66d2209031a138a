package p2p

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/tutti/tutti/internal/transport"
	"github.com/tutti/tutti/internal/transport/rdma"
)

// A link to another host can fail while both its ranks live, as when a firewall resets it. What it was carrying is lost
// then, so the channels that use it fail, and the next message opens the link's next generation.
//
// The end that notices sends a [Reset] by way of the job, and does no more until that is answered in kind. A peer that
// has died never answers, and the job gives the better reason.

// A Reset says that one end has given a generation of a link up.
type Reset struct {
	Generation uint8
	Cause      string
}

// sendReset does so once for each generation.
func (ep *endpoint) sendReset(cause string) {
	if ep.resetCause == "" {
		ep.resetCause = cause
		ep.worker.handler.SendReset(ep.rank, Reset{ep.generation, cause})
	}
}

// report says that the link has failed, to the peer if it may be opened again, and otherwise to the job.
func (ep *endpoint) report(err error) {
	_, unusable := errors.AsType[*rdma.UnusableError](err)
	switch w := ep.worker; {
	case errors.Is(err, errProtocol) || errors.Is(err, transport.ErrCorrupt):
		w.job.Exclude(ep.rank, err)
	case unusable || w.near(ep.rank):
		w.job.Broken(ep.rank, err)
	default:
		ep.failure = cmp.Or(ep.failure, err)
		ep.sendReset(fmt.Sprintf("on host %s: %v", w.job.Member(w.job.Rank()).Host, cmp.Or(errors.Unwrap(err), err)))
	}
}

// ReceiveReset takes what a rank has given to its Handler's SendReset. It must not be called in the middle of a turn.
func (w *Worker) ReceiveReset(rank int, r Reset) {
	ep := w.endpoint(rank)
	if r.Generation != ep.generation || ep.gone || w.life.Err() != nil {
		return
	}
	if ep.failure == errClosedLink { // the peer has closed it, and knows why
		ep.resetCause = r.Cause
	}
	ep.sendReset(r.Cause)
	ep.hangUp()
	w.log.Info("tutti: a link was reset", "peer", rank, "cause", ep.resetCause)
	w.handler.LinkLost(rank, fmt.Errorf("lives, but a connection to it broke (%s)", ep.resetCause))
	for !ep.out.queue.Empty() {
		ep.dequeue(ep.out.queue.First())
	}
	ep.in, ep.out.mute, ep.credit, ep.owed = input{}, false, ep.window, 0
	ep.state, ep.resetCause, ep.failure = unlinked, "", nil
	ep.generation++
}
