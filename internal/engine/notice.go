package engine

import (
	"encoding/json"
	"errors"
	"fmt"

	"github.com/tutti/tutti/internal/fault"
	"github.com/tutti/tutti/internal/job"
)

// A notice is a control message about one communicator. It has one of the fields after Comm.
type notice struct {
	Comm uint64

	Mismatch *fault.MismatchError `json:",omitempty"` // it has failed
	Peer     *peerNotice          `json:",omitempty"` // likewise
	Closed   bool                 `json:",omitempty"` // the sender has closed it
	Question *question            `json:",omitempty"`
	Note     []byte               `json:",omitempty"` // for its bulletin
}

type peerNotice struct {
	Rank, Pid   int
	Host, Cause string
	Lost        bool
}

// A question asks a peer to compare its calls with the sender's. There is no answer unless something
// is wrong.
type question struct {
	Calls  uint64
	Digest uint32
	Latest [][2]uint64 // signatures, the newest first
}

// maxCause bounds the text of a cause, which may come from the user.
const maxCause = 4 << 10

func (n notice) encode() []byte {
	text, _ := json.Marshal(n) // it has nothing that could fail
	return text
}

func (g *group) failureNotice() notice {
	n := notice{Comm: g.id}
	var peer *fault.PeerError
	switch cause := g.err().(type) {
	case *fault.MismatchError:
		n.Mismatch = cause
		return n
	case *fault.PeerError:
		peer = cause
	default:
		peer = g.peerError(g.engine.job.Rank(), fmt.Errorf("gave up: %w", cause))
	}
	text := peer.Err.Error()
	n.Peer = &peerNotice{peer.Rank, peer.Pid, peer.Host, text[:min(len(text), maxCause)], errors.As(peer.Err, new(lostError))}
	return n
}

// handler is the engine as the job sees it.
type handler struct{ *Engine }

// Message handles a notice.
func (e handler) Message(from int, text []byte) {
	var n notice
	if json.Unmarshal(text, &n) != nil {
		return
	}
	e.lock()
	defer e.unlock()
	if p := e.peers[from]; p != nil {
		p.drain() // the notice may be about frames that are waiting there
	}
	c := e.find(n.Comm)
	switch {
	case c == nil && n.Question != nil:
		if shrunk, _ := e.job.Agreeing(n.Comm &^ laneMask); !shrunk { // else the asker will learn of the failure
			e.job.Send(from, notice{Comm: n.Comm, Closed: true}.encode())
		}
	case c == nil:
	case n.Mismatch != nil:
		c.group.fail(n.Mismatch)
	case n.Peer != nil:
		cause := errors.New(n.Peer.Cause)
		if n.Peer.Lost {
			cause = lostError{cause}
		}
		c.group.fail(&fault.PeerError{Rank: n.Peer.Rank, Host: n.Peer.Host, Pid: n.Peer.Pid, Err: cause})
	case n.Note != nil:
		c.group.bulletin.add(n.Note)
	case n.Closed:
		c.group.noteLeft(e.peer(from))
		e.job.Absent(c.group.id, from)
	case n.Question != nil && c.group.err() != nil:
		e.job.Send(from, c.group.failureNotice().encode())
	case n.Question != nil:
		c.compare(from, n.Question)
	}
}

// Gone handles the loss of a rank.
func (e handler) Gone(rank int, cause error) {
	e.lock()
	defer e.unlock()
	if e.gone[rank] = cause; cause == job.ErrExited {
		e.exits++
	}
	if p := e.peers[rank]; p != nil {
		if errors.Is(cause, job.ErrLeft) {
			p.drain()
		} else if e.exited(rank) {
			p.onExit()
		}
		p.hangUp()
	}
	for _, g := range e.groups {
		g.lose(rank, cause)
	}
}

// Ask has a rank that is long awaited compare its calls with this rank's. If the rank is needed, which
// is to say that it has yet to make its part of a call, c fails once it is known to have closed.
func (c *Comm) Ask(rank int, needed bool) {
	c.engine.lock()
	defer c.engine.unlock()
	c.ask(c.group.members[rank])
	if k := c.contactOf(c.engine.peer(c.group.members[rank])); needed && k.closed() {
		c.failClosed(k)
	}
}

func (c *Comm) ask(jobRank int) {
	if jobRank == c.engine.job.Rank() {
		return
	}
	q := &question{Calls: c.history.calls, Digest: c.history.latest().digest}
	for number := q.Calls; c.history.at(number) != nil; number-- {
		q.Latest = append(q.Latest, c.history.at(number).sig.words())
	}
	c.engine.job.Send(jobRank, notice{Comm: c.id, Question: q}.encode())
}

// compare fails c if a peer's calls differ from this rank's, naming the first that is known to.
func (c *Comm) compare(jobRank int, q *question) {
	g := c.group
	for age := len(q.Latest) - 1; age >= 0; age-- {
		number, theirs := q.Calls-uint64(age), signatureFrom(q.Latest[age])
		if mine := c.history.at(number); mine != nil && mine.sig != theirs {
			g.announce(callMismatch(number, g.rankOf(jobRank), theirs, g.rank, mine.sig))
			return
		}
	}
	if mine := c.history.at(q.Calls); mine != nil && mine.digest != q.Digest {
		g.announce(c.historyMismatch(jobRank, q.Calls))
	}
}

// historyMismatch is for a difference that is too old for both sides to remember.
func (c *Comm) historyMismatch(jobRank int, number uint64) error {
	what := fmt.Sprintf("the series of calls up to #%d", number)
	return fault.Mismatch(what, c.group.rankOf(jobRank), "one", c.group.rank, "another")
}

// stray fails c because a peer has sent a message that this rank's calls have no place for.
func (c *Comm) stray(p *peer, h *header) {
	g := c.group
	if mine := c.history.at(h.key); mine != nil && mine.sig != h.sig.common() {
		g.announce(callMismatch(h.key, g.rankOf(p.rank), h.sig.common(), g.rank, mine.sig))
	} else if g.suspicion == nil {
		c.ask(p.rank)
		g.failSoon(c.historyMismatch(p.rank, h.key))
	}
}
