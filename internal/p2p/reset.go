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
	Blame      blame
}

// A blame says how much the sender of a Reset knows of its cause. The end that knows more has its say.
type blame uint8

const (
	blameHearsay blame = iota // it has only seen the link close
	blameNetwork
	blameSender // its own hardware has failed
)

// sendReset does so once for each generation.
func (ep *endpoint) sendReset(cause error) {
	if ep.reset.Cause != "" {
		return
	}
	w, known := ep.worker, blameNetwork
	if cause == errClosedLink {
		known = blameHearsay
	}
	if link, ok := ep.link.(transport.Diagnoser); ok && link.Diagnose() != nil {
		cause, known = cmp.Or(link.Diagnose(), cause), blameSender
	}
	ep.reset = Reset{ep.generation, fmt.Sprintf("on host %s: %v", w.job.Member(w.job.Rank()).Host, cause), known}
	w.handler.SendReset(ep.rank, ep.reset)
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
		ep.sendReset(cmp.Or(errors.Unwrap(err), err))
	}
}

// ReceiveReset takes what a rank has given to its Handler's SendReset. It must not be called in the middle of a turn.
func (w *Worker) ReceiveReset(rank int, r Reset) {
	ep := w.endpoint(rank)
	if r.Generation != ep.generation || ep.gone || w.life.Err() != nil {
		return
	}
	ep.sendReset(errClosedLink)
	ep.hangUp()
	culprit := rank
	if r.Blame < ep.reset.Blame || r.Blame == ep.reset.Blame && (r.Cause == "" || w.job.Rank() < rank) {
		if r = ep.reset; r.Blame == blameSender {
			culprit = w.job.Rank()
		}
	}
	w.log.Info("tutti: a link was reset", "peer", rank, "cause", r.Cause)
	w.handler.LinkLost(rank, culprit, fmt.Errorf("lives, but a connection to it broke (%s)", r.Cause))
	for !ep.out.queue.Empty() {
		ep.dequeue(ep.out.queue.First())
	}
	ep.in, ep.out.mute, ep.credit, ep.owed = input{}, false, ep.window, 0
	ep.state, ep.reset = unlinked, Reset{}
	ep.generation++
}
