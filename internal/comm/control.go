package comm

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"

	"github.com/tutti/tutti/internal/fault"
	"github.com/tutti/tutti/internal/p2p"
)

// A control is a message about one communicator, on the job's own connections. It has one of the fields after Comm.
type control struct {
	Comm uint64

	Mismatch *fault.MismatchError `json:",omitempty"` // it has failed
	Peer     *peerControl         `json:",omitempty"` // likewise
	Closed   bool                 `json:",omitempty"` // the sender has closed it
	Finished bool                 `json:",omitempty"` // the sender is closing it, and waits for all to be
	Question *question            `json:",omitempty"`
	Blocked  *blockedControl      `json:",omitempty"`
	Reset    *p2p.Reset           `json:",omitempty"` // about the link to the sender, and no communicator
	Note     []byte               `json:",omitempty"` // for Posted
}

type peerControl struct {
	Rank, Pid   int
	Host, Cause string
	Lost        bool
}

// A question asks a peer to compare its calls with the sender's. There is no answer unless something
// is wrong.
type question struct {
	Calls  uint64
	Digest uint32
	Latest []p2p.Signature // signatures, the newest first
}

// maxCause bounds the text of a cause, which may come from the user.
const maxCause = 4 << 10

func (n control) encode() []byte {
	text, _ := json.Marshal(n) // it has nothing that could fail
	return text
}

func (g *group) failureControl() control {
	n := control{Comm: g.id}
	var peer *fault.PeerError
	switch cause := g.err().(type) {
	case *fault.MismatchError:
		n.Mismatch = cause
		return n
	case *fault.PeerError:
		peer = cause
	default:
		peer = g.peerError(g.instance.job.Rank(), fmt.Errorf("gave up: %w", cause))
	}
	text := peer.Err.Error()
	n.Peer = &peerControl{peer.Rank, peer.Pid, peer.Host, text[:min(len(text), maxCause)], errors.As(peer.Err, new(lostError))}
	return n
}

// jobEvents is an instance as its job sees it.
type jobEvents struct{ *instance }

// Accept takes a data connection.
func (in jobEvents) Accept(rank int, conn net.Conn) { in.worker.Accept(rank, conn) }

// Message handles a control message.
func (in jobEvents) Message(from int, text []byte) {
	var n control
	if json.Unmarshal(text, &n) != nil {
		return
	}
	in.engine.Lock()
	defer in.engine.Unlock()
	in.worker.Drain(from) // the message may be about frames that are waiting there
	in.engine.Hurry()
	c := in.find(n.Comm)
	switch {
	case n.Reset != nil:
		in.worker.ReceiveReset(from, *n.Reset)
	case c == nil && n.Question != nil:
		if shrunk, _ := in.job.Agreeing(n.Comm &^ contextMask); !shrunk { // else the asker will learn of the failure
			in.job.Send(from, control{Comm: n.Comm, Closed: true}.encode())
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
		c.group.notes.add(n.Note)
	case n.Blocked != nil:
		c.hearBlocked(n.Blocked)
	case n.Finished:
		c.group.noteLeft(from)
		c.group.noteFinished(from)
	case n.Closed:
		c.group.noteLeft(from)
		in.job.Absent(c.group.id, from)
	case n.Question != nil && c.group.err() != nil:
		in.job.Send(from, c.group.failureControl().encode())
	case n.Question != nil:
		c.compare(from, n.Question)
	}
}

// Gone handles the loss of a rank.
func (in jobEvents) Gone(rank int, cause error) {
	in.engine.Lock()
	defer in.engine.Unlock()
	in.gone[rank] = cause
	in.worker.HangUp(rank, ended(cause))
	for _, g := range in.groups {
		g.lose(rank, cause)
		g.finish.wake()
	}
}

func (c *Comm) ask(jobRank int) {
	if jobRank == c.instance.job.Rank() {
		return
	}
	q := &question{Calls: c.history.calls, Digest: c.history.latest().digest}
	for number := q.Calls; c.history.at(number) != nil; number-- {
		q.Latest = append(q.Latest, c.history.at(number).sig.wire())
	}
	c.instance.job.Send(jobRank, control{Comm: c.id, Question: q}.encode())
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

// stray fails the group because the peer has sent a message of a call that this rank has made differently.
func (k *peer) stray(number uint64, theirs signature) {
	c, g := k.comm, k.comm.group
	if mine := c.history.at(number); mine != nil && mine.sig != theirs.common() {
		g.announce(callMismatch(number, g.rankOf(k.jobRank), theirs.common(), g.rank, mine.sig))
	} else if g.suspicion == nil {
		c.ask(k.jobRank)
		g.failSoon(c.historyMismatch(k.jobRank, number))
	}
}
