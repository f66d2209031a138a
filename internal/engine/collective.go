package engine

import (
	"context"
	"slices"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/shared"
)

// A Call is a collective whose arguments have been checked. Broadcast has only Dst.
type Call struct {
	plan.Request
	Dst, Src buffer.View
}

// A Device runs calls on memory that is not the host's. A buffer.Device implements it.
type Device interface {
	// Collective is called once the call is numbered and recorded in c's history. An error that has not
	// failed c says that the call was refused before it began.
	Collective(ctx context.Context, c *Comm, call Call) error
	Exchange(ctx context.Context, c *Comm, recvs, sends []Message) error
}

// Collective runs a call, on the device that holds its buffers if there is one.
func (c *Comm) Collective(ctx context.Context, call Call) error { return c.Run(ctx, &call, nil) }

// Run is Collective without the copy, and may change call. If call was made of args, Repeat will know them.
func (c *Comm) Run(ctx context.Context, call *Call, args *Args) error {
	if call.Type == 0 || call.Operation == plan.Barrier {
		call.Type = elem.Uint8
	}
	sig := signatureOf(&call.Request)
	if sig.count == 0 && sig.flags&flagPairwise == 0 {
		call.Type = elem.Uint8 // ranks may differ in the type of nothing, and their plans must not
	}
	if device := deviceOf(call.Dst, call.Src); device != nil {
		return c.onDevice(ctx, device, call, sig)
	}
	dst, src := call.Dst.Bytes(), call.Src.Bytes()
	defer shared.Hold(dst).Release()
	defer shared.Hold(src).Release()
	c.engine.lock()
	defer c.engine.unlock()
	if err := c.begin(ctx, sig); err != nil {
		return err
	}
	if args != nil && max(len(dst), len(src)) <= plan.Slice {
		c.remember(args, call, sig)
	}
	return c.end(c.run(ctx, &call.Request, dst, src))
}

func deviceOf(a, b buffer.View) Device {
	if a.Device() != nil {
		return a.Device().(Device)
	}
	if b.Device() != nil {
		return b.Device().(Device)
	}
	return nil
}

func (c *Comm) onDevice(ctx context.Context, device Device, call *Call, sig signature) error {
	e := c.engine
	sig.flags |= flagDevice
	e.lock()
	defer e.unlock()
	if err := c.begin(ctx, sig); err != nil {
		return err
	}
	err := c.group.err()
	if err == nil {
		own := *call // so that the caller's lists need not escape on the host's path
		own.Counts, own.RecvCounts = slices.Clone(call.Counts), slices.Clone(call.RecvCounts)
		e.unlock()
		err = device.Collective(ctx, c, own)
		e.lock()
	}
	if err != nil && c.group.err() == nil {
		c.inCall = false
		c.history.calls--
		return callError(sig.name(), 0, err)
	}
	return c.end(err)
}

// run does one collective on host memory, as all or part of the current call.
func (c *Comm) run(ctx context.Context, r *plan.Request, dst, src []byte) error {
	c.bytes = max(c.bytes, len(dst), len(src))
	large := c.engine.outgrowsCache(len(dst)+len(src), c.engine.thresholds.largeCall)
	whole := r.Operation == plan.AllReduce || r.Operation == plan.Reduce || r.Operation == plan.Broadcast
	step := plan.Slice / r.Type.Size()
	if !whole || r.Count <= step {
		return c.runPlan(ctx, c.plans.get(c, r), 0, dst, src, large)
	}
	part := *r
	for done := 0; done < r.Count; done += step {
		part.Count = min(step, r.Count-done)
		cut := func(b []byte) []byte {
			if len(b) == 0 {
				return nil
			}
			return b[done*r.Type.Size():][:part.Count*r.Type.Size()]
		}
		if err := c.runPlan(ctx, c.plans.get(c, &part), 0, cut(dst), cut(src), large); err != nil {
			return err
		}
	}
	return nil
}

// runPlan runs a plan whose steps before from are complete.
func (c *Comm) runPlan(ctx context.Context, p *cachedPlan, from int, dst, src []byte, large bool) error {
	if err := c.interruption(); err != nil {
		return err
	}
	c.rounds++
	if c.algorithm = p.Algorithm; from == 0 && p.fusible && c.fusion.start(c, p, dst, src, large) {
		if c.group.express && c.fusion.express(ctx) {
			c.fusion.expectEncore(p, dst, src)
			return nil
		}
		return c.finishFusion(ctx, p, dst, src, large)
	}
	return c.execute(ctx, p, from, dst, src, large)
}

// finishFusion waits for the fusion that has begun, and runs the plan if that is declined.
func (c *Comm) finishFusion(ctx context.Context, p *cachedPlan, dst, src []byte, large bool) error {
	if err := c.engine.await(ctx, c.request.begin(c, &c.fusion)); err != nil {
		return err
	}
	if c.fusion.phase == fusionDone {
		c.fusion.expectEncore(p, dst, src)
		return nil
	}
	if err := c.interruption(); err != nil {
		return err
	}
	return c.execute(ctx, p, 0, dst, src, large)
}

func (c *Comm) execute(ctx context.Context, p *cachedPlan, from int, dst, src []byte, large bool) error {
	c.execution.start(c, p, from, dst, src, large)
	return c.engine.await(ctx, c.request.begin(c, &c.execution))
}

// interruption returns why the current call cannot begin its next request, or nil. Another goroutine
// may have closed c since the last one.
func (c *Comm) interruption() error {
	if c.group.closing {
		c.group.abort(ErrClosed)
	}
	return c.group.err()
}
