package gpu

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/kernels"
	"github.com/tutti/tutti/internal/gpu/mem"
)

// A streamState is what a session keeps for one stream, or for one stream of one capture. A call holds it from begin to
// end, and queues its work through it.
//
// Invariants:
//   - The stream waits for the session's hold flag, and then writes the call's number to finished, as the last things
//     in a call, even after an error.
//   - Scratch and pinned memory are handed out afresh in each call. The stream's order makes that safe.
//   - After the first error of a call, the methods that queue work do nothing, and end reports the error.
type streamState struct {
	session  *session
	driver   driver.Driver
	graph    *graph // nil unless the calls are captured
	pages    *mem.Pages
	finished mem.Flag
	asked    mem.Flag // see recording
	returned mem.Flag // how many pieces returns has copied to the GPU
	issued   atomic.Uint64
	queue    queue // consumed by the stream's proxy
	tasks    chan task
	nudges   []mem.Level  // under the session's lock; see steps
	counted  []*mem.Pages // likewise; see takeCounters

	mu        sync.Mutex
	stream    *Stream // changes under both mu and the session's
	ctx       context.Context
	err       error
	goesOn    bool            // more follows the current exchange
	ended     bool            // a kernel does the last things
	ops       []driver.FlagOp // not yet given to the driver
	promises  []mem.Level     // the writes among ops; see wait
	pushed    uint64          // triggers
	counters  mem.Region      // of the transfer kernel
	returns   driver.Stream   // zero until a relay needs it
	onReturns bool            // work goes there, and not to stream
	count     uint64          // the highest value of those counters
	factor    factor
	returning uint64 // pieces
	batch     kernels.Batch
	pacing    pacing

	scratch, pinned, borrowed arena
	borrowers                 int    // of lent
	trimmed                   uint64 // issued, when trimScratch last looked
}

type streamStatePage struct{ finished, asked, done, returned mem.Cell }

const streamStateSlots = 64

// A mark is the end of a call that was not captured, or of none.
type mark struct {
	streamState *streamState
	call        uint64
}

func (m mark) passed() bool { return m.streamState == nil || m.streamState.finished.Load() >= m.call }

// busy reports whether the stream has a call to pass. Of a graph's, only those that have begun are known.
func (st *streamState) busy() bool {
	if st.graph != nil {
		return st.finished.Load() != 0
	}
	return st.finished.Load() < st.issued.Load()
}

// begin starts a call on a stream, with the time that startClock has returned.
func (s *session) begin(ctx context.Context, stream *Stream, capture driver.Capture, began time.Time) (*streamState, error) {
	st, err := s.streamStateOf(stream, capture)
	if err != nil {
		return nil, s.abort(err)
	}
	mem.CatchUp()
	stream.note(s)
	s.listen(listenersIn(ctx)) // the driver keeps a call while its queue is full
	st.mu.Lock()
	st.issued.Add(1)
	st.ctx, st.err, st.ended, st.factor = ctx, nil, false, factor{}
	st.pacing.begin(began)
	st.scratch.rewind(cursor{})
	st.pinned.rewind(cursor{})
	if isClosed(s.comm.Failed()) {
		st.err = s.cause()
	} else if st.graph != nil {
		if st.write(st.finished, replaying); s.sharesProcess {
			st.graph.awaitLaterCalls()
		}
	}
	return st, nil
}

// streamStateOf returns the stream's stream state, or takes over that of a closed stream, or makes one.
func (s *session) streamStateOf(stream *Stream, capture driver.Capture) (*streamState, error) {
	if st := s.findStreamState(stream, capture.ID, nil); st != nil {
		return st, nil
	}
	p, err := mem.PinnedPages(s.device.driver, mem.SizeOf[streamStatePage]()+streamStateSlots*slotBytes)
	if err != nil {
		return nil, err
	}
	page := mem.Overlay[streamStatePage](p)
	fresh := &streamState{
		session: s, driver: s.device.driver, pages: p, stream: stream, finished: p.Flag(&page.finished), asked: p.Flag(&page.asked),
		returned: p.Flag(&page.returned), queue: newQueue(p, &page.done, mem.SizeOf[streamStatePage](), streamStateSlots),
	}
	if p.Hide(); capture.ID != 0 {
		fresh.graph = &graph{capture: capture.ID, peers: map[mem.PagesName]*mem.Pages{}, ready: map[*mem.Cell]int{}}
		if fresh.graph.gone, err = s.device.graphs.Watch(capture.Graph); err != nil {
			return nil, errors.Join(err, p.Close())
		}
	}
	if st := s.findStreamState(stream, capture.ID, fresh); st != fresh {
		return st, p.Close()
	}
	return fresh, nil
}

func (s *session) findStreamState(stream *Stream, capture uint64, otherwise *streamState) *streamState {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, st := range s.streamStates {
		if st.stream == stream && (st.graph == nil && capture == 0 || st.graph != nil && st.graph.capture == capture) {
			return st
		}
	}
	for _, st := range s.streamStates {
		if capture == 0 && st.graph == nil && st.stream.closed.Load() && st.mu.TryLock() {
			st.stream = stream
			st.mu.Unlock()
			return st
		}
	}
	if otherwise != nil {
		s.streamStates = append(s.streamStates, otherwise)
	}
	return otherwise
}

// ending returns the wait and the write with which the call ends.
func (st *streamState) ending() (hold, finished flagValue) {
	if s := st.session; s.comm.Size() > 1 {
		hold = flagValue{s.hold, notHeld}
	}
	if st.graph != nil {
		return hold, flagValue{st.finished, 0}
	}
	return hold, flagValue{st.finished, st.issued.Load()}
}

// kernelEnding is ending for the call's last kernel, whose launch endInKernel must follow.
func (st *streamState) kernelEnding(counter driver.Ptr) kernels.Ending {
	hold, finished := st.ending()
	return kernels.Ending{Counter: counter, Hold: hold.forKernel(), Finished: finished.forKernel()}
}

func (st *streamState) endInKernel() {
	if st.ended = true; st.session.sharesProcess && st.graph == nil {
		st.finished.Promised.Store(st.issued.Load())
	}
}

// end ends the call. An error fails the communicator.
func (st *streamState) end() (mark, error) {
	defer st.mu.Unlock()
	err, call, listeners := st.err, st.issued.Load(), listenersIn(st.ctx)
	if err != nil {
		err = st.session.abort(err)
	}
	st.ctx, st.err = nil, nil
	if err != nil && st.returned.Load() < st.returning { // a relay has been cut short
		st.add(driver.FlagOp{Wait: true, Flag: st.returned.Addr, Value: st.returning})
	}
	if hold, finished := st.ending(); !st.ended {
		if hold.Cell != nil && (st.session.device.server == nil || err != nil) {
			st.add(driver.FlagOp{Wait: true, Flag: hold.Addr, Value: hold.value})
		}
		st.write(finished.Flag, finished.value)
	}
	if st.flush(); st.err != nil && st.graph != nil { // a capture can fail with the GPU in good health
		err = st.session.abort(st.err)
	} else if st.err != nil {
		st.session.giveUp(st.err)
		err = st.session.cause()
	}
	if err == nil && st.graph == nil {
		st.spareTimeSlice()
	}
	return mark{st, call}, cmp.Or(err, st.session.listen(-listeners))
}

// check keeps err if it is the call's first, and reports whether the call goes on.
func (st *streamState) check(err error) bool {
	if st.err == nil {
		st.err = err
	}
	return st.err == nil
}

// await polls on the host until done.
func (st *streamState) await(done func() bool) bool {
	return st.err == nil && (done() || st.flush() && st.check(st.session.await(st.ctx, done)))
}

// write has the stream set a flag.
func (st *streamState) write(f mem.Flag, value uint64) {
	if st.add(driver.FlagOp{Flag: f.Addr, Value: value}) && st.session.sharesProcess && st.graph == nil {
		st.promises = append(st.promises, mem.Level{Cell: f.Cell, Value: value})
	}
}

// wait holds the stream until a flag has reached a value.
//
// The streams of one process share a few hardware queues, so a wait can block another rank's later write, and the
// driver's own waits for all streams would never end. A rank that shares its process therefore first waits here
// until the flag is set, or promised: until such a rank has queued the write, behind no wait that breaks this rule.
func (st *streamState) wait(f mem.Flag, value uint64) {
	if st.graph != nil {
		st.add(driver.FlagOp{Wait: true, Flag: f.Addr, Value: value})
		return
	}
	if st.session.sharesProcess && !st.await(func() bool { return f.Expected(value) }) {
		return
	}
	if f.Load() < value && st.add(driver.FlagOp{Wait: true, Flag: f.Addr, Value: value}) {
		st.noteWait(f, value)
	}
}

// follow holds the stream until an earlier call, on any stream, has ended.
func (st *streamState) follow(m mark) {
	if m.streamState != nil && m.streamState != st {
		st.wait(m.streamState.finished, m.call)
	}
}

func (st *streamState) handle() driver.Stream {
	if st.onReturns {
		return st.returns
	}
	return st.stream.handle
}

func (st *streamState) add(op driver.FlagOp) bool {
	if st.err != nil || len(st.ops) == driver.MaxFlagOps && !st.flush() {
		return false
	}
	st.ops = append(st.ops, op)
	return true
}

// flush gives the driver the writes and waits so far, and reports whether the call goes on.
func (st *streamState) flush() bool {
	if st.err == nil && len(st.ops) > 0 && st.check(st.driver.Flags(st.handle(), st.ops)) {
		for _, p := range st.promises {
			p.Cell.Promised.Store(p.Value)
		}
	}
	st.ops, st.promises = st.ops[:0], st.promises[:0]
	return st.err == nil
}

func (st *streamState) copy(dst, src driver.Ptr, bytes int) {
	if bytes > 0 && st.flush() {
		st.check(st.driver.Copy(st.handle(), dst, src, bytes))
	}
}

// folds begins a batch of kernels, which the caller ends.
func (st *streamState) folds(spec kernels.Spec, withPeers bool) *kernels.Batch {
	st.batch.Begin(st.session.device.kernels, st.stream.handle, spec, st.session.abortFlag)
	st.batch.Bound(st.session.blocks(withPeers))
	return &st.batch
}

func (st *streamState) close() error {
	err := errors.Join(st.dropScratch(), st.pages.Close())
	for _, p := range st.counted {
		err = errors.Join(err, p.Close())
	}
	if st.returns != 0 {
		err = errors.Join(err, st.driver.CloseStream(st.returns))
	}
	if st.counters.Addr != 0 {
		err = errors.Join(err, st.driver.Free(st.counters.Addr))
	}
	if st.graph != nil {
		err = errors.Join(err, st.graph.close())
	}
	return err
}
