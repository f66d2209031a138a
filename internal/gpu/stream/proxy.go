package stream

import (
	"context"

	"github.com/tutti/tutti/internal/gpu/driver"
)

// A Task is the host's part of one call: what the stream's proxy does for each of the call's triggers.
type Task struct {
	Triggers int
	Handle   func(ctx context.Context, t Trigger) error
}

// Assign gives the proxy a task, before its triggers are pushed.
func (st *State) Assign(t Task) bool {
	if st.graph != nil {
		st.record(t)
		return st.err == nil
	}
	if st.tasks == nil {
		st.tasks = make(chan Task, 256)
		st.session.running.Go(st.proxy)
	}
	if st.Await(func() bool { return len(st.tasks) < cap(st.tasks) }) {
		st.tasks <- t
	}
	return st.err == nil
}

// Push has the stream push a trigger, and returns the value that the queue's done flag has once it is handled.
func (st *State) Push(t Trigger) uint64 {
	if st.graph != nil {
		return st.pushRecorded(t)
	}
	q, ticket := &st.queue, st.pushed
	if st.pushed++; st.pushed > stateSlots {
		st.Wait(q.Done, st.pushed-stateSlots)
	}
	i, lap := q.place(ticket)
	at := q.Addr + driver.Ptr(i*SlotBytes)
	st.add(driver.FlagOp{Flag: at, Value: t.A | lap})
	st.add(driver.FlagOp{Flag: at + 8, Value: t.B | lap})
	return st.pushed
}

// proxy consumes the stream's queue. It sleeps while it has no task, and ends with the session or its failure.
func (st *State) proxy() {
	s, ctx := st.session, context.Background()
	for {
		var next Task
		select {
		case next = <-st.tasks:
		case <-s.quit:
			return
		}
		for range next.Triggers {
			var t Trigger
			err := s.Await(ctx, func() (ok bool) { t, ok = st.queue.Take(); return ok })
			if err == nil {
				err = next.Handle(ctx, t)
			}
			if err != nil {
				s.Explain(err) // a rail's communicator numbers the ranks differently
				return
			}
			st.queue.Finish()
		}
	}
}

// Beside queues a piece's return on a second stream, so that copies in both directions overlap. Each of its waits has
// an equal one on the call's stream, next in the order of queueing, so it is safe on any hardware queue where that is.
func (st *State) Beside(copyBack func()) {
	if st.returns == 0 && st.err == nil {
		var err error
		st.returns, err = st.driver.NewStream(false)
		st.Check(err)
	}
	if st.onReturns = st.Flush(); st.onReturns {
		copyBack()
		st.Write(st.returned, st.returning+1)
		if st.Flush() {
			st.returning++
		}
		st.onReturns = false
	}
}

// Handled returns the flag that the proxy raises to what Push has returned.
func (st *State) Handled(value uint64) FlagValue { return FlagValue{st.queue.Done, value} }

// AwaitBeside holds the stream until all that is beside it has run.
func (st *State) AwaitBeside() { st.Wait(st.returned, st.returning) }
