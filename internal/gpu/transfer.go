package gpu

import (
	"cmp"
	"github.com/tutti/tutti/internal/gpu/driver"
	"os"
	"slices"
	"strconv"

	"github.com/tutti/tutti/internal/gpu/kernels"
	"github.com/tutti/tutti/internal/gpu/mem"
)

// A step is what a stream has to do for one message. For each piece it waits for a flag, copies, and writes some flags,
// as a kernels.Transfer does.
type step struct {
	kernels.Pieces
	wait, signal flagValue
	writes       [3]flagValue
	withPeer     bool       // dst or src is a peer's
	acrossGPUs   bool       // and that peer has another GPU
	foreign      bool       // the message's buffer is on another GPU, where only a copy reaches it
	bounce       mem.Region // through which such a buffer is sent
	next         int        // piece, for runPiece
}

// waitStep returns a step that only waits.
func waitStep(f flagValue) step { return step{Pieces: kernels.Whole(0, 0, 0), wait: f} }

// steps are those of an exchange. They are queued one after the other where that is safe, and are otherwise left to one
// kernel:
//   - A stream's wait blocks its hardware queue, and with it other streams. A waiting kernel does not, as long as
//     nothing but events follows it on its stream. So the kernel also ends the call.
//   - A peer may reach its end of one message only by way of another. The kernel takes them in any order.
//
// A waiting kernel keeps its process's turn on a shared GPU. There the stream first waits for all the flags to be
// nudged, which is less than they are raised to, and what the watcher raises them to if nothing moves.
type steps struct {
	first   []step // wait for nobody
	answers []step // copy for peers that have called first
	waits   []step // for those that will call later, and for the network

	inKernel  bool // all of them, in one launch
	entangled bool // some peer needs a piece of one message, whatever becomes of the others
}

// A flagValue is a flag, or none, with a value.
type flagValue struct {
	mem.Flag
	value uint64
}

func (f flagValue) forKernel() kernels.Flag { return kernels.Flag{Addr: f.Addr, Value: f.value} }

// plus returns the flag with its value for piece k.
func (f flagValue) plus(k int) flagValue { return flagValue{f.Flag, f.value + uint64(k)} }

func nudged(value uint64) uint64 { return value - 1 }

// hardwareQueues returns how many CUDA gives to the streams of this process.
func hardwareQueues() int {
	if n, err := strconv.Atoi(os.Getenv("CUDA_DEVICE_MAX_CONNECTIONS")); err == nil && n > 0 {
		return n
	}
	return 8
}

// mustNotBlock reports whether an exchange has to leave its hardware queue to later calls: if it only sends or only
// receives, so that its peers may be waiting for those, and half of the queues are taken.
func (st *streamState) mustNotBlock(transfers []transfer) bool {
	if !st.mayWaitInKernel() || slices.ContainsFunc(transfers, func(t transfer) bool { return t.send != transfers[0].send || t.In.Foreign }) {
		return false
	}
	waiting := 1
	for _, s := range st.session.device.openSessions() {
		s.mu.Lock()
		for _, other := range s.streamStates {
			if other != st && other.busy() {
				waiting++
			}
		}
		s.mu.Unlock()
	}
	return 2*waiting >= st.session.queues
}

func (st *streamState) mayWaitInKernel() bool {
	return st.session.device.server == nil && (!st.session.sharesProcess || st.graph != nil)
}

// runFirst queues the first steps, unless the kernel is to have them.
func (st *streamState) runFirst(x *steps) {
	if !x.inKernel {
		st.runInOrder(x.first)
		x.first = nil
		st.flush()
	}
}

// runSteps queues the last of an exchange's work.
func (st *streamState) runSteps(x *steps) {
	switch all := slices.Concat(x.first, x.answers, x.waits); {
	case x.inKernel || x.entangled && st.fitKernel(all):
		st.runInKernel(all, st.session.blocks(true), !st.goesOn)
	case x.entangled && st.graph == nil:
		st.runAsReady(all)
	case len(x.answers) > 1 && st.fitKernel(x.answers):
		for _, s := range x.answers {
			st.wait(s.wait.Flag, nudged(s.wait.value))
			st.noteNudge(mem.Level{Cell: s.wait.Cell, Value: nudged(s.wait.value)})
		}
		st.runInKernel(x.answers, cmp.Or(st.session.blocks(!st.session.sharesGPU.Load()), 2*st.driver.Info().Multiprocessors), false)
		st.runInOrder(x.waits)
	default:
		st.runInOrder(all)
	}
}

func (st *streamState) fitKernel(steps []step) bool {
	return st.mayWaitInKernel() && !slices.ContainsFunc(steps, func(s step) bool { return s.foreign })
}

func (st *streamState) runInOrder(steps []step) {
	for _, s := range steps {
		for st.runPiece(&s) {
		}
	}
}

// runAsReady has the host do the kernel's waiting, and queue each piece once its flag is there or promised.
func (st *streamState) runAsReady(steps []step) {
	var i int
	ready := func(s step) bool { return s.wait.Cell == nil || s.wait.Expected(s.wait.plus(s.next).value) }
	for len(steps) > 0 && st.await(func() bool { i = slices.IndexFunc(steps, ready); return i >= 0 }) {
		if !st.runPiece(&steps[i]) {
			steps = slices.Delete(steps, i, i+1)
		}
	}
}

// runPiece queues a step's next piece, and reports whether there is another.
func (st *streamState) runPiece(s *step) bool {
	if s.wait.Cell != nil {
		st.wait(s.wait.Flag, s.wait.plus(s.next).value)
	}
	switch dst, src, bytes := s.At(s.next); {
	case s.bounce.Bytes > 0:
		for at := 0; at < bytes; at += s.bounce.Bytes {
			st.copy(s.bounce.Addr, src+driver.Ptr(at), min(s.bounce.Bytes, bytes-at))
			st.copyInKernel(dst+driver.Ptr(at), s.bounce.Addr, min(s.bounce.Bytes, bytes-at), s.acrossGPUs)
		}
	case s.withPeer && !s.foreign:
		st.copyInKernel(dst, src, bytes, s.acrossGPUs)
	default:
		st.copy(dst, src, bytes)
	}
	writes := s.writes
	if s.next++; s.next < int(s.Count) {
		writes = [3]flagValue{s.signal.plus(s.next - 1)}
	}
	for _, w := range writes {
		if w.Cell != nil {
			st.write(w.Flag, w.value)
		}
	}
	return s.next < int(s.Count) && st.err == nil
}

// copyInKernel is a copy that heeds the abort flag.
func (st *streamState) copyInKernel(dst, src driver.Ptr, bytes int, acrossGPUs bool) {
	if st.flush() {
		batch := st.folds(kernels.Bytes, acrossGPUs)
		batch.Add([]driver.Ptr{dst}, []driver.Ptr{src}, bytes)
		st.check(batch.End())
	}
}

func (st *streamState) runInKernel(steps []step, blocks int, last bool) {
	d := st.session.device
	if st.counters.Addr == 0 && st.err == nil {
		var err error
		if st.counters, err = d.alloc(kernels.CounterBytes + 4); st.check(err) {
			st.check(st.driver.Zero(st.stream.handle, st.counters.Addr, st.counters.Bytes))
		}
	}
	for ; len(steps) > 0; steps = steps[min(len(steps), kernels.MaxTransfers):] {
		list := make([]kernels.Transfer, min(len(steps), kernels.MaxTransfers))
		w := &kernels.Transfers{AbortFlag: st.session.abortFlag, Counters: st.counters.Addr, Table: st.takeScratch(kernels.TableBytes(len(list))).Addr}
		if !st.flush() {
			return
		}
		for i, s := range steps[:len(list)] {
			list[i] = kernels.Transfer{Wait: s.wait.forKernel(), Pieces: s.Pieces, Signal: s.signal.forKernel()}
			for j, f := range s.writes {
				list[i].Writes[j] = f.forKernel()
			}
			if st.graph == nil && s.wait.Cell != nil {
				st.noteWait(s.wait.Flag, s.wait.plus(int(s.Count)-1).value)
			}
		}
		ends := last && len(list) == len(steps)
		if ends {
			w.Ending = st.kernelEnding(st.counters.Addr + kernels.CounterBytes)
		}
		if st.check(d.kernels.Transfer(st.stream.handle, w, list, blocks)) && ends {
			st.endInKernel()
		}
	}
}

func (st *streamState) noteNudge(to mem.Level) {
	s := st.session
	s.mu.Lock()
	defer s.mu.Unlock()
	if st.graph == nil && len(st.nudges) == cap(st.nudges) {
		st.nudges = slices.DeleteFunc(st.nudges, mem.Level.Reached)
		st.nudges = slices.Grow(st.nudges, len(st.nudges))
	}
	st.nudges = append(st.nudges, to)
}

// nudge lets the streams go on to the kernels that take their messages in any order.
func (s *session) nudge() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, st := range s.streamStates {
		for _, to := range st.nudges {
			if now := to.Cell.Load(); now < to.Value && st.busy() {
				to.Cell.CompareAndSwap(now, to.Value)
			}
		}
	}
}
