package stream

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

// A State is what a session keeps for one stream, or for one stream of one capture. A call holds it from Begin to End,
// and queues its work through it.
//
// Invariants:
//   - The stream waits for the session's hold flag, and then writes the call's number to finished, as the last things
//     in a call, even after an error.
//   - Scratch and pinned memory are handed out afresh in each call. The stream's order makes that safe.
//   - After the first error of a call, the methods that queue work do nothing, and End reports the error.
type State struct {
	session  *Session
	driver   driver.Driver
	graph    *graph // nil unless the calls are captured
	pages    *mem.Pages
	finished mem.Flag
	asked    mem.Flag // see recording
	returned mem.Flag // how many pieces returns has copied to the GPU
	issued   atomic.Uint64
	queue    Queue // consumed by the stream's proxy
	tasks    chan Task
	nudges   []mem.Level  // under the session's lock; see Steps
	counted  []*mem.Pages // likewise; see TakeCounters

	mu          sync.Mutex
	Stream      *Stream // changes under both mu and the session's
	Ctx         context.Context
	err         error
	ended       bool            // a kernel does the last things
	awaitsLater bool            // see AwaitLaterCalls
	ops         []driver.FlagOp // not yet given to the driver
	promises    []mem.Level     // the writes among ops; see Wait
	pushed      uint64          // triggers
	count       uint64          // the highest value of the flags in counted
	counters    mem.Region      // of the transfer kernel
	returns     driver.Stream   // zero until a relay needs it
	onReturns   bool            // work goes there, and not to Stream
	returning   uint64          // pieces
	batch       kernels.Batch
	pacing      pacing
	factor      factor

	scratch, pinned, borrowed arena
	borrowers                 int
	trimmed                   uint64 // issued, when trimScratch last looked
}

type statePage struct{ finished, asked, done, returned mem.Cell }

const stateSlots = 64

// busy reports whether the stream has a call to pass. Of a graph's, only those that have begun are known.
func (st *State) busy() bool {
	if st.graph != nil {
		return st.finished.Load() != 0
	}
	return st.finished.Load() < st.issued.Load()
}

// Begin starts a call on a stream, with the time that StartClock has returned.
func (s *Session) Begin(ctx context.Context, stream *Stream, capture driver.Capture, began time.Time) (*State, error) {
	st, err := s.stateOf(stream, capture)
	if err != nil {
		return nil, s.Abort(err)
	}
	mem.CatchUp(listenersIn(ctx) > 0)
	stream.Note(s)
	s.Listen(listenersIn(ctx)) // the driver keeps a call while its queue is full
	st.mu.Lock()
	st.issued.Add(1)
	st.Ctx, st.err, st.ended, st.factor = ctx, nil, false, factor{}
	st.pacing.begin(began)
	st.scratch.rewind(cursor{})
	st.pinned.rewind(cursor{})
	if IsClosed(s.Comm.Failed()) {
		st.err = s.Cause()
	} else if st.graph != nil {
		st.Write(st.finished, replaying)
		st.awaitsLater = s.SharesProcess
	}
	return st, nil
}

// stateOf returns the stream's state, or takes over that of a closed stream, or makes one.
func (s *Session) stateOf(stream *Stream, capture driver.Capture) (*State, error) {
	if st := s.findState(stream, capture.ID, nil); st != nil {
		return st, nil
	}
	p, err := mem.PinnedPages(s.Device.Driver, mem.SizeOf[statePage]()+stateSlots*SlotBytes)
	if err != nil {
		return nil, err
	}
	page := mem.Overlay[statePage](p)
	fresh := &State{
		session: s, driver: s.Device.Driver, pages: p, Stream: stream, finished: p.Flag(&page.finished), asked: p.Flag(&page.asked),
		returned: p.Flag(&page.returned), queue: NewQueue(p, &page.done, mem.SizeOf[statePage](), stateSlots),
	}
	if p.Hide(); capture.ID != 0 {
		fresh.graph = &graph{capture: capture.ID, shared: s.SharesProcess, peers: map[mem.PagesName]*mem.Pages{}}
		if fresh.graph.gone, err = s.Device.graphs.Watch(capture.Graph); err != nil {
			return nil, errors.Join(err, p.Close())
		}
	}
	if st := s.findState(stream, capture.ID, fresh); st != fresh {
		return st, p.Close()
	}
	return fresh, nil
}

func (s *Session) findState(stream *Stream, capture uint64, otherwise *State) *State {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, st := range s.states {
		if st.Stream == stream && (st.graph == nil && capture == 0 || st.graph != nil && st.graph.capture == capture) {
			return st
		}
	}
	for _, st := range s.states {
		if capture == 0 && st.graph == nil && st.Stream.closed.Load() && st.mu.TryLock() {
			st.Stream = stream
			st.mu.Unlock()
			return st
		}
	}
	if otherwise != nil {
		s.states = append(s.states, otherwise)
	}
	return otherwise
}

// ending returns the wait and the write with which the call ends.
func (st *State) ending() (hold, finished FlagValue) {
	if s := st.session; s.Comm.Size() > 1 {
		hold = FlagValue{s.Hold, notHeld}
	}
	if st.graph != nil {
		return hold, FlagValue{st.finished, 0}
	}
	return hold, FlagValue{st.finished, st.issued.Load()}
}

// kernelEnding is ending for the call's last kernel, whose launch endInKernel must follow.
func (st *State) kernelEnding(counter driver.Ptr) kernels.Ending {
	hold, finished := st.ending()
	return kernels.Ending{Counter: counter, Hold: hold.forKernel(), Finished: finished.forKernel()}
}

func (st *State) endInKernel() {
	if st.ended = true; st.session.SharesProcess && st.graph == nil {
		st.finished.Promised.Store(st.issued.Load())
	}
}

// End ends the call. An error fails the communicator.
func (st *State) End() error {
	defer st.mu.Unlock()
	err, listeners := st.err, listenersIn(st.Ctx)
	if err != nil {
		err = st.session.Abort(err)
	}
	st.Ctx, st.err = nil, nil
	st.returnBorrowed()
	if err != nil && st.returned.Load() < st.returning { // a relay has been cut short
		st.add(driver.FlagOp{Wait: true, Flag: st.returned.Addr, Value: st.returning})
	}
	if hold, finished := st.ending(); !st.ended {
		if hold.Cell != nil && (st.session.Device.Server == nil || err != nil) {
			st.add(driver.FlagOp{Wait: true, Flag: hold.Addr, Value: hold.Value})
		}
		st.Write(finished.Flag, finished.Value)
	}
	if st.Flush() && st.awaitsLater && err == nil {
		st.markLaunches()
	}
	if st.err != nil && st.graph != nil { // a capture can fail with the GPU in good health
		err = st.session.Abort(st.err)
	} else if st.err != nil {
		st.session.giveUp(st.err)
		err = st.session.Cause()
	}
	if err == nil && st.graph == nil {
		st.spareTimeSlice()
	}
	return cmp.Or(err, st.session.Listen(-listeners))
}

// Check keeps err if it is the call's first, and reports whether the call goes on.
func (st *State) Check(err error) bool {
	if st.err == nil {
		st.err = err
	}
	return st.err == nil
}

// Await polls on the host until done.
func (st *State) Await(done func() bool) bool {
	return st.err == nil && (done() || st.Flush() && st.Check(st.session.Await(st.Ctx, done)))
}

// Write has the stream set a flag.
func (st *State) Write(f mem.Flag, value uint64) {
	if st.add(driver.FlagOp{Flag: f.Addr, Value: value}) && st.session.SharesProcess && st.graph == nil {
		st.promises = append(st.promises, mem.Level{Cell: f.Cell, Value: value})
	}
}

// Wait holds the stream until a flag has reached a value.
//
// The streams of one process share a few hardware queues, so a wait can block another rank's later write, and the
// driver's own waits for all streams would never end. A rank that shares its process therefore first waits here
// until the flag is set, or promised: until such a rank has queued the write, behind no wait that breaks this rule.
func (st *State) Wait(f mem.Flag, value uint64) {
	if st.graph != nil {
		st.add(driver.FlagOp{Wait: true, Flag: f.Addr, Value: value})
		return
	}
	if st.session.SharesProcess && !st.Await(func() bool { return f.Expected(value) }) {
		return
	}
	if f.Load() < value && st.add(driver.FlagOp{Wait: true, Flag: f.Addr, Value: value}) {
		st.noteWait(f, value)
	}
}

func (st *State) handle() driver.Stream {
	if st.onReturns {
		return st.returns
	}
	return st.Stream.Handle
}

func (st *State) add(op driver.FlagOp) bool {
	if st.err != nil || len(st.ops) == driver.MaxFlagOps && !st.Flush() {
		return false
	}
	st.ops = append(st.ops, op)
	return true
}

// Flush gives the driver the writes and waits so far, and reports whether the call goes on.
func (st *State) Flush() bool {
	if st.err == nil && len(st.ops) > 0 && st.Check(st.driver.Flags(st.handle(), st.ops)) {
		for _, p := range st.promises {
			p.Cell.Promised.Store(p.Value)
		}
	}
	st.ops, st.promises = st.ops[:0], st.promises[:0]
	return st.err == nil
}

// Copy queues one.
func (st *State) Copy(dst, src driver.Ptr, bytes int) {
	if bytes > 0 && st.Flush() {
		st.Check(st.driver.Copy(st.handle(), dst, src, bytes))
	}
}

// Folds begins a batch of kernels, which the caller ends.
func (st *State) Folds(spec kernels.Spec, withPeers bool) *kernels.Batch {
	st.batch.Begin(st.session.Device.Kernels, st.Stream.Handle, spec, st.session.AbortFlag)
	st.batch.Bound(st.session.blocks(withPeers))
	return &st.batch
}

func (st *State) close() error {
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

// Failed reports whether the call has had an error.
func (st *State) Failed() bool { return st.err != nil }

// EndFold launches what is left of a batch that has a barrier. If it is the last of the call, that also ends the call,
// with the help of a zeroed word of the GPU.
func (st *State) EndFold(batch *kernels.Batch, last bool, counter driver.Ptr) {
	if last {
		batch.Then(st.kernelEnding(counter))
	}
	st.noteWait(st.finished, st.issued.Load())
	if st.err == nil && st.Check(batch.End()) && last {
		st.endInKernel()
	}
}
