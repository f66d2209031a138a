package launch

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"time"

	"github.com/tutti/tutti/internal/launch/agent"
)

// A lost host is tried again at once, then after firstBackOff and twice as long each time, up to maxHostBackOff. There is
// no last try: a machine may come back after hours.
const maxHostBackOff = 30 * time.Second

var errAgentEnded = errors.New("its agent was asked to end")

// A host is a place of an elastic job, which outlasts its nodes.
type host struct {
	*node   // the latest
	meeting rendezvous
	slots   []*slot
	listen  func(*node)

	down     bool
	upSince  time.Time     // zero for its first node
	backOff  time.Duration // before the next try
	polled   bool          // a report is due
	stale    bool          // a rank has ended since that was asked for
	polledAt time.Time
	view     *agent.View
}

// returned is the event of a lost host's new node, which is ready to start ranks.
type returned struct{}

// lose deals with a host whose agent is gone, and begins to try it again.
func (e *replacer) lose(h *host, cause error) {
	h.down, h.polled, h.view = true, false, nil
	over := e.shutDown || !e.stopped.IsZero()
	f := hostFailure(h.place, cause)
	if refusal, ok := cause.(agent.Failure); ok {
		f.what, f.status = e.onHost(h.node, refusal).Error(), refusal.Status
		e.refused = e.refused || !e.formed
	}
	for _, s := range h.slots {
		if !s.rank.ended {
			if e.noteExit(s, false); !over {
				e.record(s, f, true)
				s.failures, s.due = 0, time.Now() // the host has a back-off of its own
			}
		}
	}
	if over {
		return
	}
	if e.aborted = e.aborted || !e.formed; e.open() {
		e.console.say("%s; trying it again", f.what)
	}
	if time.Since(h.upSince) >= provenTime {
		h.backOff = 0
	}
	old, wait := h.node, h.backOff
	h.backOff = nextBackOff(wait)
	go func() {
		old.close()
		e.reconnect(old.place, wait)
	}()
}

func nextBackOff(last time.Duration) time.Duration {
	return min(max(2*last, firstBackOff), maxHostBackOff)
}

// reconnect tries a host until it is ready, or the job ends. It uses nothing of the replacer that changes.
func (e *replacer) reconnect(p place, wait time.Duration) {
	// ssh is killed when the thread that started it ends.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	for said := ""; ; wait = nextBackOff(wait) {
		select {
		case <-time.After(wait):
		case <-e.ctx.Done():
			return
		}
		n, err := e.tryHost(p)
		if err == nil {
			select {
			case e.events <- event{n, returned{}}:
				<-n.exited
			case <-e.ctx.Done():
				n.close()
			}
			return
		} else if err.Error() != said && e.ctx.Err() == nil {
			said = err.Error()
			e.console.say("cannot start on %s: %v; trying on", p.host.Name, err)
		}
	}
}

// tryHost starts an agent, and makes it ready.
func (e *replacer) tryHost(p place) (*node, error) {
	cmd, proxied, err := e.agentCommand(e.ctx, p)
	if err != nil {
		return nil, err
	}
	// A node that gets ready outlasts the tries, until the attempt hangs up on it.
	n, err := startNode(context.Background(), p, cmd, e.console.hostStream(p.host.Name))
	if err != nil {
		return nil, err
	}
	n.proxied, n.again = proxied, true
	defer context.AfterFunc(e.ctx, n.hangUp)()
	if n.ready, err = e.setUp(n); err != nil {
		err = n.explain(err)
		n.close()
	}
	return n, err
}

// reattach takes a host's new node into the job. Its ranks are due already.
func (e *replacer) reattach(h *host, n *node) {
	if e.ctx.Err() != nil {
		go n.close()
		return
	}
	h.node, e.nodes[slices.Index(e.nodes, h.node)], h.down, h.upSince = n, n, false, time.Now()
	e.console.say("host %s is back", h.host.Name)
	start := e.startOrder()
	start.Ranks, start.Later = make([]agent.Rank, len(h.slots)), true
	n.conn.Send(start)
	e.working++
	go h.listen(n)
}
