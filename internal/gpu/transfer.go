package gpu

import (
	"cmp"
	"os"
	"slices"
	"strconv"

	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/kernels"
	"github.com/tutti/tutti/internal/gpu/mem"
)

// A step is what a stream has left to do for one message: wait for a flag, copy, and write some flags.
//
// The steps of an exchange are queued one after the other where that is safe, and are otherwise left to one kernel:
//   - A stream's wait blocks its hardware queue, and with it other streams. A waiting kernel does not, as long as
//     nothing but events follows it on its stream. So the kernel also ends the call.
//   - A peer may reach its end of one message only by way of another. The kernel takes them in any order.
//
// A waiting kernel keeps its process's turn on a shared GPU. There the stream first waits for all the flags to be
// nudged, which is less than they are raised to, and what the watcher raises them to if nothing moves.
type step struct {
	wait       flagValue
	dst, src   driver.Ptr
	bytes      int
	writes     [2]flagValue
	withPeer   bool       // dst or src is a peer's
	acrossGPUs bool       // and that peer has another GPU
	foreign    bool       // the message's buffer is on another GPU, where only a copy reaches it
	unstage    mem.Region // that buffer, if dst stands for it
}

// A flagValue is a flag, or none, with a value.
type flagValue struct {
	mem.Flag
	value uint64
}

func (f flagValue) forKernel() kernels.Flag { return kernels.Flag{Addr: f.Addr, Value: f.value} }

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
	return st.session.device.server == nil && !st.session.sharesProcess
}

// runSteps queues the last of a call's work: the answers, which copy for peers that have called first, and the waits
// for those that will call later.
func (st *streamState) runSteps(answers, waits []step, mustNotBlock bool) {
	if all := slices.Concat(answers, waits); mustNotBlock || len(answers) > 1 && !st.session.sharesGPU.Load() && st.fitKernel(all) {
		st.runInKernel(all, st.session.blocks(true), !st.goesOn)
		return
	}
	st.answer(answers)
	st.runInOrder(waits)
}

// answer queues steps that must not depend on their order.
func (st *streamState) answer(steps []step) {
	if len(steps) < 2 || !st.fitKernel(steps) {
		st.runInOrder(steps)
		return
	}
	for _, s := range steps {
		st.wait(s.wait.Flag, nudged(s.wait.value))
		st.noteNudge(mem.Level{Cell: s.wait.Cell, Value: nudged(s.wait.value)})
	}
	st.runInKernel(steps, cmp.Or(st.session.blocks(!st.session.sharesGPU.Load()), 2*st.driver.Info().Multiprocessors), false)
}

func (st *streamState) fitKernel(steps []step) bool {
	return st.mayWaitInKernel() && !slices.ContainsFunc(steps, func(s step) bool { return s.foreign })
}

func (st *streamState) runInOrder(steps []step) {
	for _, s := range steps {
		if st.wait(s.wait.Flag, s.wait.value); !s.withPeer {
			st.copy(s.dst, s.src, s.bytes)
		} else if st.flush() { // a kernel, for its abort flag
			batch := st.folds(kernels.Spec{In: elem.Uint8, Out: elem.Uint8}, s.acrossGPUs)
			batch.Add([]driver.Ptr{s.dst}, []driver.Ptr{s.src}, s.bytes)
			st.check(batch.End())
		}
		for _, w := range s.writes {
			if w.Cell != nil {
				st.write(w.Flag, w.value)
			}
		}
		st.copy(s.unstage.Addr, s.dst, s.unstage.Bytes)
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
	for ; len(steps) > 0 && st.flush(); steps = steps[min(len(steps), kernels.MaxTransfers):] {
		w := &kernels.Transfers{AbortFlag: st.session.abortFlag, Counters: st.counters.Addr, Count: min(len(steps), kernels.MaxTransfers)}
		for i, s := range steps[:w.Count] {
			w.List[i] = kernels.Transfer{
				Wait: s.wait.forKernel(), Dst: s.dst, Src: s.src, Bytes: s.bytes,
				Writes: [2]kernels.Flag{s.writes[0].forKernel(), s.writes[1].forKernel()},
			}
			if st.graph == nil {
				st.noteWait(s.wait.Flag, s.wait.value)
			}
		}
		ends := last && w.Count == len(steps)
		if ends {
			w.Ending = st.kernelEnding(st.counters.Addr + kernels.CounterBytes)
		}
		if st.check(d.kernels.Transfer(st.stream.handle, w, blocks)) && ends {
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
