package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/tutti/tutti/internal/fault"
	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/shared"
	"github.com/tutti/tutti/internal/transport"
)

// ErrClosed is the error of a call on a communicator that has been closed.
var ErrClosed = errors.New("the communicator is closed")

var errConcurrent = errors.New("another collective is running on this communicator; order them with Go, or give each goroutine its own with Split")

// explainTime is how long a rank that knows only that something is wrong waits for a peer to say what.
const explainTime = 400 * time.Millisecond

// callError says in which call err came up. number is 0 for one that has none.
func callError(name string, number uint64, err error) error {
	if number > 0 {
		name += " #" + strconv.FormatUint(number, 10)
	}
	if p, ok := errors.AsType[*fault.PeerError](err); ok && name != "Close" && errors.As(p.Err, new(lostError)) {
		return fmt.Errorf("tutti: %s: %w; call Shrink to go on without it", name, err)
	}
	return fmt.Errorf("tutti: %s: %w", name, err)
}

// lostError is why the job lost a rank.
type lostError struct{ error }

func (e lostError) Unwrap() error { return e.error }

// cancellation is the cause of a call whose context has ended while it waited for some ranks.
func cancellation(ctx context.Context, awaited []int) error {
	err := ctx.Err()
	if cause := context.Cause(ctx); !errors.Is(cause, err) {
		err = fmt.Errorf("%w (%w)", err, cause)
	} else {
		err = cause
	}
	if len(awaited) > 0 {
		err = fmt.Errorf("%w while waiting for %s", err, fault.NameRanks(awaited))
	}
	return err
}

func callMismatch(number uint64, rankA int, a signature, rankB int, b signature) *fault.MismatchError {
	return fault.Mismatch(fmt.Sprintf("call #%d", number), rankA, a.String(), rankB, b.String())
}

func (g *group) peerError(jobRank int, cause error) *fault.PeerError {
	m := g.engine.job.Member(jobRank)
	return &fault.PeerError{Rank: g.rankOf(jobRank), Host: m.Host, Pid: m.Pid, Err: cause}
}

func (g *group) err() error {
	if cause := g.cause.Load(); cause != nil {
		return *cause
	}
	return nil
}

// fail marks g as failed on this rank, and reports whether this is the first cause.
func (g *group) fail(cause error) bool {
	if g.err() != nil {
		return false
	}
	g.express = false
	g.cause.Store(&cause)
	close(g.failed)
	g.engine.doomed = append(g.engine.doomed, g)
	g.engine.log.Debug("communicator failed", "cause", cause)
	return true
}

// announce fails g on all ranks, with a *fault.PeerError or a *fault.MismatchError.
func (g *group) announce(cause error) {
	if g.fail(cause) {
		g.engine.job.Broadcast(g.failureNotice().encode())
	}
}

// abort fails g on all ranks, for a reason that lies with this one.
func (g *group) abort(cause error) { g.announce(ownError{cause}) }

// An ownError is a failure that other ranks see as a *fault.PeerError for this rank.
type ownError struct{ error }

func (e ownError) Unwrap() error { return e.error }

// failSoon fails g unless a better cause arrives shortly.
func (g *group) failSoon(cause error) {
	if g.suspicion == nil {
		g.suspicion, g.suspected = cause, time.Now()
	}
}

// lose tells g that a rank of the job is gone. The job tells all ranks, so g need not.
func (g *group) lose(jobRank int, cause error) {
	switch e := g.engine; {
	case jobRank == e.job.Rank():
		g.fail(fmt.Errorf("this rank is no longer part of the job: %w", cause))
	case g.rankOf(jobRank) < 0:
	case errors.Is(cause, job.ErrLeft) || g.lanes[0].contactOf(e.peer(jobRank)).bye: // it was done with g
		g.noteLeft(e.peer(jobRank))
	case e.exited(jobRank):
		if g.watched.Load() {
			g.need(jobRank)
		}
	default:
		g.fail(g.peerError(jobRank, lostError{cause}))
	}
}

// reap ends the requests of the communicators that have failed.
func (e *Engine) reap() {
	if len(e.doomed) > 0 {
		e.reapDoomed()
	}
}

func (e *Engine) reapDoomed() {
	for len(e.doomed) > 0 {
		g := e.doomed[0]
		e.doomed = e.doomed[1:]
		for _, p := range e.known {
			p.purge(g)
		}
		e.requests = slices.DeleteFunc(e.requests, func(r *request) bool {
			if r.comm.group != g {
				return false
			}
			r.task.abandon()
			r.finish(g.err())
			return true
		})
	}
	e.doomed = nil
}

// An exposure is memory that a peer was allowed to write when a call failed.
type exposure struct {
	segment *shared.Segment
	rank    int // in the job
}

// noteExposed remembers that p, which was given w, may still write to dst.
func (g *group) noteExposed(p *peer, dst []byte, w transport.Window) {
	x := exposure{shared.Find(dst), p.rank}
	if x.segment != nil && w != (transport.Window{}) && !slices.Contains(g.exposed, x) {
		g.exposed = append(g.exposed, x)
	}
}

// atRisk returns the segments that a peer may yet write: one that has neither ended nor come to Shrink.
func (g *group) atRisk() (segments []*shared.Segment) {
	e := g.engine
	next := e.groups[g.successorID()]
	for _, x := range g.exposed {
		cause := e.gone[x.rank]
		stopped := errors.Is(cause, job.ErrExited) || errors.Is(cause, job.ErrLeft) || next != nil && next.rankOf(x.rank) >= 0
		if !stopped && !slices.Contains(segments, x.segment) {
			segments = append(segments, x.segment)
		}
	}
	return segments
}

// Pause is part of shared.User.
func (e handler) Pause(s *shared.Segment) {
	e.lock()
	e.upsets++
	for _, p := range e.known {
		// A network card writes to the pages that it was given. The copy goes on from the bytes that have been counted.
		if job := p.copies.first; job != nil && job.in != nil && p.direct != nil && shared.Find(job.in.dst) == s {
			p.direct.Abandon()
		}
	}
}

// Resume is part of shared.User.
func (e handler) Resume() { e.unlock() }

// Err returns why c failed, or nil.
func (c *Comm) Err() error {
	if err := c.group.err(); err != nil {
		return fmt.Errorf("tutti: %w", err)
	}
	return nil
}

// Usable returns why no call can begin on c, or nil.
func (c *Comm) Usable() error {
	c.engine.lock()
	defer c.engine.unlock()
	return c.usable()
}

// Fail fails c on all ranks, unless it has failed or closed before. They see a *fault.MismatchError as it
// is, and anything else as a *fault.PeerError for this rank.
func (c *Comm) Fail(cause error) {
	c.engine.lock()
	defer c.engine.unlock()
	if m, ok := errors.AsType[*fault.MismatchError](cause); ok && c.engine.find(c.id) != nil {
		c.group.announce(m)
	} else if c.engine.find(c.id) != nil {
		c.group.abort(cause)
	}
}

// Abort is Fail for a caller who needs not be told of it again by Close.
func (c *Comm) Abort(cause error) {
	c.Fail(cause)
	c.engine.lock()
	defer c.engine.unlock()
	c.group.reported = true
}

// Mismatch fails c because two ranks have made different calls.
func (c *Comm) Mismatch(rankA int, a string, rankB int, b string) {
	c.Fail(fault.Mismatch("a call", rankA, a, rankB, b))
}
