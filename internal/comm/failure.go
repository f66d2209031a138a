package comm

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/tutti/tutti/internal/fault"
	"github.com/tutti/tutti/internal/job"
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
	m := g.instance.job.Member(jobRank)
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
	g.cause.Store(&cause)
	close(g.failed)
	g.instance.engine.Defer(g.abortRequests)
	g.instance.log.Debug("communicator failed", "cause", cause)
	return true
}

// announce fails g on all ranks, with a *fault.PeerError or a *fault.MismatchError.
func (g *group) announce(cause error) {
	if g.fail(cause) {
		g.instance.job.Broadcast(g.failureControl().encode())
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

// abortRequests ends the requests of a group that has failed.
func (g *group) abortRequests() {
	g.purge()
	for _, r := range g.scope.Requests() {
		r.Finish(g.err())
	}
}

// lose tells g that a rank of the job is gone. The job tells all ranks, so g need not.
//
// A rank that exits without Close may have finished its calls. So its exit fails no group by itself: what it has sent
// is set aside, and a group fails when a transfer is found to need more. Only the rank with that transfer can know, so
// it tells the others.
func (g *group) lose(jobRank int, cause error) {
	k := g.contexts[0].peers[jobRank]
	switch {
	case jobRank == g.instance.job.Rank():
		g.fail(fmt.Errorf("this rank is no longer part of the job: %w", cause))
	case g.rankOf(jobRank) < 0:
	case errors.Is(cause, job.ErrLeft) || k != nil && k.bye: // it was done with g
		g.noteLeft(jobRank)
	case cause != job.ErrExited:
		g.fail(g.peerError(jobRank, lostError{cause}))
	default:
		for _, c := range g.contexts {
			if c.closer.Wake(); g.watched.Load() || c.peerOf(jobRank).ClosedByPeer(true) {
				g.need(jobRank)
			}
		}
	}
}

// need fails g on all ranks if a rank has exited.
func (g *group) need(jobRank int) {
	if g.instance.gone[jobRank] == job.ErrExited {
		g.announce(g.peerError(jobRank, lostError{job.ErrExited}))
	}
}

// needAll does so for each member that has not closed g.
func (g *group) needAll() {
	for _, rank := range g.members {
		if k := g.contexts[0].peers[rank]; k == nil || !k.bye && !k.left {
			g.need(rank)
		}
	}
}

// Failed returns a channel that is closed when c fails. Whoever asks for it waits for peers in ways that no transfer
// shows, so from then on any rank's exit fails c, also an earlier one.
func (c *Comm) Failed() <-chan struct{} {
	if g := c.group; !g.watched.Load() {
		c.engine.Lock()
		defer c.engine.Unlock()
		if g.watched.Store(true); !g.closing {
			g.needAll()
		}
	}
	return c.group.failed
}

// Err returns why c failed, or nil.
func (c *Comm) Err() error {
	if err := c.group.err(); err != nil {
		return fmt.Errorf("tutti: %w", err)
	}
	return nil
}

// Fail fails c on all ranks, unless it has failed or closed before. They see a *fault.MismatchError as it
// is, and anything else as a *fault.PeerError for this rank.
func (c *Comm) Fail(cause error) {
	c.engine.Lock()
	defer c.engine.Unlock()
	if m, ok := errors.AsType[*fault.MismatchError](cause); ok && c.instance.find(c.id) != nil {
		c.group.announce(m)
	} else if c.instance.find(c.id) != nil {
		c.group.abort(cause)
	}
}

// Abort is Fail for a caller who needs not be told of it again by Close.
func (c *Comm) Abort(cause error) {
	c.Fail(cause)
	c.engine.Lock()
	defer c.engine.Unlock()
	c.group.reported = true
}

// Mismatch fails c because two ranks have made different calls.
func (c *Comm) Mismatch(rankA int, a string, rankB int, b string) {
	c.Fail(fault.Mismatch("a call", rankA, a, rankB, b))
}
