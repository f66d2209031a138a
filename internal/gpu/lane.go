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
)

// A lane is what a session keeps for one stream, or for one stream of one capture. A call holds it from begin to
// end, and queues its work through it.
//
// Invariants:
//   - The stream waits for the session's hold flag, and then writes the call's number to finished, as the last things
//     in a call, even after an error.
//   - Scratch and pinned memory are handed out afresh in each call. The stream's order makes that safe.
//   - After the first error of a call, the methods that queue work do nothing, and end reports the error.
type lane struct {
	session  *session
	driver   driver.Driver
	graph    *graph // nil unless the calls are captured
	pages    *pages
	finished flag
	asked    flag // see recording
	returned flag // how many pieces returns has copied to the GPU
	issued   atomic.Uint64
	queue    queue // consumed by the lane's proxy
	tasks    chan task
	nudges   []level // under the session's lock; see step

	mu        sync.Mutex
	stream    *Stream // changes under both mu and the session's
	ctx       context.Context
	err       error
	goesOn    bool            // more follows the current exchange
	ended     bool            // a kernel does the last things
	ops       []driver.FlagOp // not yet given to the driver
	promises  []level         // the writes among ops; see wait
	pushed    uint64          // triggers
	counters  region          // of the transfer kernel
	returns   driver.Stream   // zero until a relay needs it
	onReturns bool            // work goes there, and not to stream
	returning uint64          // pieces
	batch     kernels.Batch
	pacing    pacing

	scratch, pinned, lent arena
	borrowers             int    // of lent
	trimmed               uint64 // issued, when trimScratch last looked
}

type lanePage struct{ finished, asked, done, returned cell }

const laneSlots = 64

// A mark is the end of a call that was not captured, or of none.
type mark struct {
	lane *lane
	call uint64
}

func (m mark) passed() bool { return m.lane == nil || m.lane.finished.Load() >= m.call }

// busy reports whether the stream has a call to pass. Of a graph's, only those that have begun are known.
func (l *lane) busy() bool {
	if l.graph != nil {
		return l.finished.Load() != 0
	}
	return l.finished.Load() < l.issued.Load()
}

// begin starts a call on a stream, with the time that startClock has returned.
func (s *session) begin(ctx context.Context, stream *Stream, capture driver.Capture, began time.Time) (*lane, error) {
	l, err := s.laneOf(stream, capture)
	if err != nil {
		return nil, s.abort(err)
	}
	catchUp()
	stream.note(s)
	s.listen(1) // the driver keeps a call while its queue is full
	l.mu.Lock()
	l.issued.Add(1)
	l.ctx, l.err, l.ended = ctx, nil, false
	l.pacing.begin(began)
	l.scratch.rewind(cursor{})
	l.pinned.rewind(cursor{})
	if isClosed(s.comm.Failed()) {
		l.err = s.cause()
	} else if l.graph != nil {
		if l.write(l.finished, replaying); s.crowded {
			l.graph.awaitLaterCalls()
		}
	}
	return l, nil
}

// laneOf returns the stream's lane, or takes over that of a closed stream, or makes one.
func (s *session) laneOf(stream *Stream, capture driver.Capture) (*lane, error) {
	if l := s.findLane(stream, capture.ID, nil); l != nil {
		return l, nil
	}
	p, err := pinnedPages(s.device.driver, sizeOf[lanePage]()+laneSlots*slotBytes)
	if err != nil {
		return nil, err
	}
	page := overlay[lanePage](p)
	fresh := &lane{
		session: s, driver: s.device.driver, pages: p, stream: stream, finished: p.flag(&page.finished), asked: p.flag(&page.asked),
		returned: p.flag(&page.returned), queue: newQueue(p, &page.done, sizeOf[lanePage](), laneSlots),
	}
	if p.hide(); capture.ID != 0 {
		fresh.graph = &graph{capture: capture.ID, peers: map[pagesName]*pages{}}
		if fresh.graph.gone, err = s.device.graphs.Watch(capture.Graph); err != nil {
			return nil, errors.Join(err, p.Close())
		}
	}
	if l := s.findLane(stream, capture.ID, fresh); l != fresh {
		return l, p.Close()
	}
	return fresh, nil
}

func (s *session) findLane(stream *Stream, capture uint64, otherwise *lane) *lane {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, l := range s.lanes {
		if l.stream == stream && (l.graph == nil && capture == 0 || l.graph != nil && l.graph.capture == capture) {
			return l
		}
	}
	for _, l := range s.lanes {
		if capture == 0 && l.graph == nil && l.stream.closed.Load() && l.mu.TryLock() {
			l.stream = stream
			l.mu.Unlock()
			return l
		}
	}
	if otherwise != nil {
		s.lanes = append(s.lanes, otherwise)
	}
	return otherwise
}

// ending returns the wait and the write with which the call ends.
func (l *lane) ending() (hold, finished flagValue) {
	if s := l.session; s.comm.Size() > 1 {
		hold = flagValue{s.hold, notHeld}
	}
	if l.graph != nil {
		return hold, flagValue{l.finished, 0}
	}
	return hold, flagValue{l.finished, l.issued.Load()}
}

// kernelEnding is ending for the call's last kernel, whose launch endInKernel must follow.
func (l *lane) kernelEnding(counter driver.Ptr) kernels.Ending {
	hold, finished := l.ending()
	return kernels.Ending{Counter: counter, Hold: hold.forKernel(), Finished: finished.forKernel()}
}

func (l *lane) endInKernel() {
	if l.ended = true; l.session.crowded && l.graph == nil {
		l.finished.promised.Store(l.issued.Load())
	}
}

// end ends the call. An error fails the communicator.
func (l *lane) end() (mark, error) {
	defer l.mu.Unlock()
	err, call := l.err, l.issued.Load()
	if err != nil {
		err = l.session.abort(err)
	}
	l.ctx, l.err = nil, nil
	if err != nil && l.returned.Load() < l.returning { // a relay has been cut short
		l.add(driver.FlagOp{Wait: true, Flag: l.returned.addr, Value: l.returning})
	}
	if hold, finished := l.ending(); !l.ended {
		if hold.cell != nil {
			l.add(driver.FlagOp{Wait: true, Flag: hold.addr, Value: hold.value})
		}
		l.write(finished.flag, finished.value)
	}
	if l.flush(); l.err != nil && l.graph != nil { // a capture can fail with the GPU in good health
		err = l.session.abort(l.err)
	} else if l.err != nil {
		l.session.giveUp(l.err)
		err = l.session.cause()
	}
	if err == nil && l.graph == nil {
		l.spareTimeSlice()
	}
	return mark{l, call}, cmp.Or(err, l.session.listen(-1))
}

// check keeps err if it is the call's first, and reports whether the call goes on.
func (l *lane) check(err error) bool {
	if l.err == nil {
		l.err = err
	}
	return l.err == nil
}

// await polls on the host until done.
func (l *lane) await(done func() bool) bool {
	return l.err == nil && (done() || l.flush() && l.check(l.session.await(l.ctx, done)))
}

// write has the stream set a flag.
func (l *lane) write(f flag, value uint64) {
	if l.add(driver.FlagOp{Flag: f.addr, Value: value}) && l.session.crowded && l.graph == nil {
		l.promises = append(l.promises, level{f.cell, value})
	}
}

// wait holds the stream until a flag has reached a value.
//
// The streams of one process share a few hardware queues, so a wait can block another rank's later write, and the
// driver's own waits for all streams would never end. A rank that shares its process therefore first waits here
// until the flag is set, or promised: until such a rank has queued the write, behind no wait that breaks this rule.
func (l *lane) wait(f flag, value uint64) {
	if l.graph != nil {
		l.add(driver.FlagOp{Wait: true, Flag: f.addr, Value: value})
		return
	}
	if l.session.crowded && !l.await(func() bool { return f.Load() >= value || f.promised.Load() >= value }) {
		return
	}
	if f.Load() < value && l.add(driver.FlagOp{Wait: true, Flag: f.addr, Value: value}) {
		l.noteWait(f, value)
	}
}

// follow holds the stream until an earlier call, on any stream, has ended.
func (l *lane) follow(m mark) {
	if m.lane != nil && m.lane != l {
		l.wait(m.lane.finished, m.call)
	}
}

func (l *lane) handle() driver.Stream {
	if l.onReturns {
		return l.returns
	}
	return l.stream.handle
}

func (l *lane) add(op driver.FlagOp) bool {
	if l.err != nil || len(l.ops) == driver.MaxFlagOps && !l.flush() {
		return false
	}
	l.ops = append(l.ops, op)
	return true
}

// flush gives the driver the writes and waits so far, and reports whether the call goes on.
func (l *lane) flush() bool {
	if l.err == nil && len(l.ops) > 0 && l.check(l.driver.Flags(l.handle(), l.ops)) {
		for _, p := range l.promises {
			p.cell.promised.Store(p.value)
		}
	}
	l.ops, l.promises = l.ops[:0], l.promises[:0]
	return l.err == nil
}

func (l *lane) copy(dst, src driver.Ptr, bytes int) {
	if bytes > 0 && l.flush() {
		l.check(l.driver.Copy(l.handle(), dst, src, bytes))
	}
}

// folds begins a batch of kernels, which the caller ends.
func (l *lane) folds(spec kernels.Spec, withPeers bool) *kernels.Batch {
	l.batch.Begin(l.session.device.kernels, l.stream.handle, spec, l.session.gate)
	l.batch.Bound(l.session.blocks(withPeers))
	return &l.batch
}

func (l *lane) close() error {
	err := errors.Join(l.dropScratch(), l.pages.Close())
	if l.returns != 0 {
		err = errors.Join(err, l.driver.CloseStream(l.returns))
	}
	if l.counters.addr != 0 {
		err = errors.Join(err, l.driver.Free(l.counters.addr))
	}
	if l.graph != nil {
		err = errors.Join(err, l.graph.close())
	}
	return err
}
