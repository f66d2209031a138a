package comm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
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

// key returns all that the checks, the signature and the plan of an even call on host memory depend on.
func (call *Call) key() coll.Key {
	dst, src := call.Dst, call.Src
	offset := int(src.Addr() - dst.Addr())
	if offset >= dst.Size() || -offset >= src.Size() {
		offset = math.MaxInt // they do not overlap
	}
	root := min(uint64(call.Root), math.MaxInt32)
	form := root<<32 | uint64(call.Operation)<<24 | uint64(call.Op)<<16 | uint64(dst.Type())<<8 | uint64(src.Type())
	return coll.Key{Form: form, Dst: dst.Len(), Src: src.Len(), Offset: offset}
}

func (call *Call) onHost() bool { return call.Dst.OnHost() && call.Src.OnHost() }

// Collective checks a call, and runs it, on the device that holds its buffers if there is one. A call that differs from
// an earlier one only in where its buffers lie is cached: it has that one's signature and plan.
func (c *Comm) Collective(ctx context.Context, call *Call) error {
	if !call.onHost() {
		if err := c.Check(call); err != nil {
			return err
		} else if !call.onHost() { // one that does not matter has been emptied
			return c.onDevice(ctx, call)
		}
	}
	key := call.key()
	c.engine.Lock()
	defer c.engine.Unlock()
	var p *coll.Plan
	if c.runner != nil && !call.Uneven {
		p = c.runner.Find(key)
	}
	var err error
	if p != nil {
		err = c.begin(ctx, signatureFrom(p.Signature))
	} else {
		p, err = c.beginUncached(ctx, call, key)
	}
	if err != nil {
		return err
	}
	dst, src := call.Dst.Prefix(p.DstBytes), call.Src.Prefix(p.SrcBytes)
	heldDst, heldSrc := shared.Hold(dst), shared.Hold(src)
	c.bytes = max(len(dst), len(src))
	if err = c.group.err(); err == nil && !c.runner.Start(p, dst, src, &c.blocking.request) {
		err = c.await(ctx)
	}
	heldDst.Release()
	heldSrc.Release()
	return c.end(err)
}

func (c *Comm) beginUncached(ctx context.Context, call *Call, key coll.Key) (*coll.Plan, error) {
	if err := c.Check(call); err != nil {
		return nil, err
	}
	sig := call.signature()
	if err := c.begin(ctx, sig); err != nil {
		return nil, err
	}
	p := c.runner.Add(key, &call.Request)
	p.Signature, p.DstBytes, p.SrcBytes = sig.wire(), call.Dst.Size(), call.Src.Size()
	return p, nil
}

func (c *Comm) onDevice(ctx context.Context, call *Call) error {
	sig := call.signature()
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
	if c.inCall = true; c.runner == nil {
		c.runner = c.newRunner()
	}
	digest, env := c.history.add(sig), &c.runner.Envelope
	env.Signature, env.Tag, env.Digest = sig.wire(), collectiveTag|c.history.calls, digest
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

// run does one collective on host memory, as a part of the current call.
func (c *Comm) run(ctx context.Context, r *plan.Request, dst, src []byte) error {
	if c.group.closing { // another goroutine has closed c since the call began
		c.group.abort(ErrClosed)
	}
	c.bytes = max(c.bytes, len(dst), len(src))
	if err := c.group.err(); err != nil || c.runner.Start(c.runner.Plan(r), dst, src, &c.blocking.request) {
		return err
	}
	return c.await(ctx)
}

// await finishes what the runner has started.
func (c *Comm) await(ctx context.Context) error {
	t := &c.blocking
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
