package comm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/coll"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/p2p"
	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/progress"
	"github.com/tutti/tutti/internal/shared"
)

// A Call is a collective. Broadcast has only Dst. [Comm.Check] fills in what follows from the buffers.
type Call struct {
	plan.Request
	Dst, Src buffer.View
	Factor   *buffer.View // one element by which a Device multiplies Src first

	signed signature // of one that a Device is given
}

// A Device runs calls on memory that is not the host's. A buffer.Device implements it.
type Device interface {
	// Collective refuses the call, or else has [Comm.Admit] begin it. After that, an error must fail c.
	Collective(ctx context.Context, c *Comm, call Call) (admitted bool, err error)
	Exchange(ctx context.Context, c *Comm, recvs, sends []Message) error
}

// signature returns the call's, and gives an empty call a type: ranks may differ in the type of nothing, and their
// plans must not.
func (call *Call) signature() signature {
	sig := named(callKind(call.Operation)).reducing(call.Op).rooted(call.Root)
	switch {
	case !call.Uneven:
		sig = sig.sized(call.Count, call.Type)
	case call.Pairwise():
		sig = sig.with(flagPairwise)
	default:
		sig = sig.listing(call.Counts, call.Type)
	}
	if call.Type == 0 || sig.count == 0 && !sig.has(flagPairwise) {
		call.Type = elem.Uint8
	}
	return sig
}

// Collective runs a call that has been checked, on the device that holds its buffers if there is one.
func (c *Comm) Collective(ctx context.Context, call *Call) error {
	sig := call.signature()
	if !call.Dst.OnHost() || !call.Src.OnHost() {
		return c.onDevice(ctx, call, sig)
	}
	dst, src := call.Dst.Bytes(), call.Src.Bytes()
	heldDst, heldSrc := shared.Hold(dst), shared.Hold(src)
	c.engine.Lock()
	defer c.engine.Unlock()
	err := c.begin(ctx, sig)
	if err == nil {
		err = c.end(c.run(ctx, &call.Request, dst, src))
	}
	heldDst.Release()
	heldSrc.Release()
	return err
}

func (c *Comm) onDevice(ctx context.Context, call *Call, sig signature) error {
	device, own := cmp.Or(call.Dst.Device(), call.Src.Device()).(Device), call.clone()
	own.signed = sig.with(flagDevice)
	admitted, err := false, c.Usable()
	if err == nil {
		admitted, err = device.Collective(ctx, c, own)
	}
	c.engine.Lock()
	defer c.engine.Unlock()
	if admitted {
		return c.end(err)
	}
	return callError(sig.name(), 0, cmp.Or(c.usable(), err))
}

// Admit numbers a call that a Device has found no fault with, and records it for peers to compare. A call that is
// admitted may still have an error, which has failed c.
func (c *Comm) Admit(ctx context.Context, call *Call) (admitted bool, err error) {
	c.engine.Lock()
	defer c.engine.Unlock()
	if err := c.begin(ctx, call.signed); err != nil {
		return false, errors.Unwrap(err)
	}
	return true, c.group.err()
}

// clone returns a call that shares no list with its caller.
func (call *Call) clone() Call {
	own := *call
	own.Counts, own.RecvCounts = slices.Clone(call.Counts), slices.Clone(call.RecvCounts)
	return own
}

// begin starts a collective call. If it returns nil, end must follow.
func (c *Comm) begin(ctx context.Context, sig signature) error {
	if g := c.group; g.closing || g.err() != nil || c.inCall {
		return callError(sig.name(), 0, cmp.Or(c.usable(), errConcurrent))
	}
	c.inCall = true
	c.history.add(sig)
	if c.instance.recorder != nil {
		c.began, c.bytes = time.Now(), 0
	}
	if c.byes > 0 {
		c.answerByes()
	}
	if ctx.Err() != nil {
		c.group.abort(cancellation(ctx, nil))
	}
	return nil
}

// end finishes a collective call, and says in its error which call it was.
func (c *Comm) end(err error) error {
	if c.inCall = false; c.byes > 0 {
		c.answerByes()
	}
	if c.instance.recorder != nil {
		c.recordCollective(err != nil)
	}
	if err == nil {
		return nil
	}
	c.group.reported = true
	return callError(c.history.latest().sig.name(), c.history.calls, err)
}

// run does one collective on host memory, as all or part of the current call.
func (c *Comm) run(ctx context.Context, r *plan.Request, dst, src []byte) error {
	t := &c.blocking
	if err := c.prepare(max(len(dst), len(src))); err != nil {
		return err
	}
	c.runner.Start(r, dst, src, &t.request)
	if _, done := c.runner.Advance(); done {
		c.runner.End(false)
		return nil
	}
	t.comm, c.awaiting = c, true
	err := c.group.scope.Await(ctx, &t.request, t)
	c.awaiting = false
	return err
}

// A collective is the task of one on host memory.
type collective struct {
	request progress.Request
	comm    *Comm
}

// collectiveTag sets the tags of collectives, which are their numbers, apart from those of messages.
const collectiveTag = 1 << 63

// prepare readies c's runner for a part of the current call, whose longer buffer has so many bytes.
func (c *Comm) prepare(bytes int) error {
	g := c.group
	if g.closing { // another goroutine has closed c since the call began
		g.abort(ErrClosed)
	}
	if err := g.err(); err != nil {
		return err
	}
	if c.runner == nil {
		c.runner = c.newRunner()
	}
	latest, env := c.history.latest(), &c.runner.Envelope
	env.Signature, env.Tag, env.Digest = latest.sig.wire(), collectiveTag|c.history.calls, latest.digest
	c.bytes = max(c.bytes, bytes)
	return nil
}

func (c *Comm) newRunner() *coll.Runner {
	in, g := c.instance, c.group
	return coll.NewRunner(coll.Team{
		Rank: g.rank, Layout: g.layout, Policy: in.policy, Worker: in.worker, Staging: &in.staging,
		Channel: func(rank int) *p2p.Channel {
			k := c.peer(rank)
			k.collective = true
			return &k.Channel
		},
		Sign: func(count int, t elem.Type) p2p.Signature { return c.history.latest().sig.sized(count, t).wire() },
	})
}

func (t *collective) Advance() (moved, done bool) { return t.comm.runner.Advance() }
func (t *collective) Awaited(ranks []int) []int   { return t.comm.runner.Awaited(ranks) }
func (t *collective) Cancel(ctx context.Context)  { t.stop(cancellation(ctx, t.request.Awaited())) }
func (t *collective) stop(cause error)            { t.comm.group.abort(cause) }
func (t *collective) Remind()                     { t.comm.remind() }
func (t *collective) communicator() *Comm         { return t.comm }

func (t *collective) Finish(cause error) error {
	t.comm.runner.End(cause != nil)
	return cause
}

func (t *collective) String() string {
	h := &t.comm.history
	sig := h.latest().sig
	return strings.TrimSuffix(fmt.Sprintf("%s #%d %s", sig.name(), h.calls, strings.TrimPrefix(sig.String(), sig.name())), " ()")
}
