package gpu

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/kernels"
)

// A lane is what a session keeps for one stream. A call holds it from begin to end, and queues its work through it.
//
// Invariants:
//   - The stream writes a call's number to finished as the last thing in that call, even after an error.
//   - Scratch and pinned memory are handed out afresh in each call. The stream's order makes that safe.
//   - After the first error of a call, the methods that queue work do nothing, and end reports the error.
type lane struct {
	session  *session
	driver   driver.Driver
	pages    *pages
	finished flag
	issued   atomic.Uint64
	queue    queue // consumed by the lane's proxy
	tasks    chan task

	mu       sync.Mutex
	stream   *Stream // changes under both mu and the session's
	ctx      context.Context
	err      error
	ops      []driver.FlagOp // not yet given to the driver
	promises []level         // the writes among ops; see wait
	pushed   uint64          // triggers
	scratch  arena[region]
	pinned   arena[*pages]
	returns  []copyBack
	batch    kernels.Batch
}

type lanePage struct{ finished, done cell }

const laneSlots = 64

// A mark is the end of a call.
type mark struct {
	lane *lane
	call uint64
}

// begin starts a call on a stream.
func (s *session) begin(ctx context.Context, stream *Stream) (*lane, error) {
	l, err := s.laneOf(stream)
	if err != nil {
		return nil, s.abort(err)
	}
	catchUp()
	stream.note(s)
	l.mu.Lock()
	l.issued.Add(1)
	l.ctx, l.err, l.scratch.used, l.pinned.used = ctx, nil, 0, 0
	if isClosed(s.comm.Failed()) { // the waits may have been released for the last time
		l.err = s.cause()
	}
	return l, nil
}

// laneOf returns the stream's lane, or takes over that of a closed stream, or makes one.
func (s *session) laneOf(stream *Stream) (*lane, error) {
	if l := s.findLane(stream, nil); l != nil {
		return l, nil
	}
	p, err := pinnedPages(s.device.driver, sizeOf[lanePage]()+laneSlots*slotBytes)
	if err != nil {
		return nil, err
	}
	page := overlay[lanePage](p)
	fresh := &lane{
		session: s, driver: s.device.driver, pages: p, stream: stream, finished: p.flag(&page.finished),
		queue: newQueue(p, &page.done, sizeOf[lanePage](), laneSlots),
	}
	if l := s.findLane(stream, fresh); l != fresh {
		return l, p.Close()
	}
	return fresh, nil
}

func (s *session) findLane(stream *Stream, otherwise *lane) *lane {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, l := range s.lanes {
		if l.stream == stream {
			return l
		}
	}
	for _, l := range s.lanes {
		if l.stream.closed.Load() && l.mu.TryLock() {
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

// end ends the call. An error fails the communicator.
func (l *lane) end() (mark, error) {
	defer l.mu.Unlock()
	l.copyBack()
	err, call := l.err, l.issued.Load()
	if err != nil {
		err = l.session.abort(err)
	}
	l.ctx, l.err = nil, nil
	l.write(l.finished, call)
	if l.flush(); l.err != nil {
		l.session.giveUp(l.err)
		err = l.session.cause()
	}
	return mark{l, call}, err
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
	if l.add(driver.FlagOp{Flag: f.addr, Value: value}) && l.session.crowded {
		l.promises = append(l.promises, level{f.cell, value})
	}
}

// wait holds the stream until a flag has reached a value.
//
// The streams of one process share a few hardware queues, so a wait can block another rank's later write, and the
// driver's own waits for all streams would never end. A rank that shares its process therefore first waits here
// until the flag is set, or promised: until such a rank has queued the write, behind no wait that breaks this rule.
func (l *lane) wait(f flag, value uint64) {
	if l.session.crowded && !l.await(func() bool { return f.Load() >= value || f.promised.Load() >= value }) {
		return
	}
	if f.Load() < value && l.add(driver.FlagOp{Wait: true, Flag: f.addr, Value: value}) {
		noteWait(f.cell, value)
	}
}

// follow holds the stream until an earlier call, on any stream, has ended.
func (l *lane) follow(m mark) {
	if m.lane != nil && m.lane != l {
		l.wait(m.lane.finished, m.call)
	}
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
	if l.err == nil && len(l.ops) > 0 && l.check(l.driver.Flags(l.stream.handle, l.ops)) {
		for _, p := range l.promises {
			p.cell.promised.Store(p.value)
		}
	}
	l.ops, l.promises = l.ops[:0], l.promises[:0]
	return l.err == nil
}

func (l *lane) copy(dst, src driver.Ptr, bytes int) {
	if bytes > 0 && l.flush() {
		l.check(l.driver.Copy(l.stream.handle, dst, src, bytes))
	}
}

// folds begins a batch of kernels, which the caller ends.
func (l *lane) folds(spec kernels.Spec) *kernels.Batch {
	l.batch.Begin(l.session.device.kernels, l.stream.handle, spec, l.session.gate)
	return &l.batch
}

func (l *lane) close() error {
	err := l.pages.Close()
	for _, r := range l.scratch.blocks {
		err = errors.Join(err, l.driver.Free(r.addr))
	}
	for _, p := range l.pinned.blocks {
		err = errors.Join(err, p.Close())
	}
	return err
}
