package gpu

import (
	"cmp"
	"os"
	"slices"
	"strconv"

	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/kernels"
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
	withPeer   bool   // dst or src is a peer's
	acrossGPUs bool   // and that peer has another GPU
	foreign    bool   // the message's buffer is on another GPU, where only a copy reaches it
	unstage    region // that buffer, if dst stands for it
}

// A flagValue is a flag, or none, with a value.
type flagValue struct {
	flag
	value uint64
}

func (f flagValue) forKernel() kernels.Flag { return kernels.Flag{Addr: f.addr, Value: f.value} }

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
func (l *lane) mustNotBlock(transfers []transfer) bool {
	if !l.mayWaitInKernel() || slices.ContainsFunc(transfers, func(t transfer) bool { return t.send != transfers[0].send || t.in.Foreign }) {
		return false
	}
	waiting := 1
	for _, s := range l.session.device.openSessions() {
		s.mu.Lock()
		for _, other := range s.lanes {
			if other != l && other.busy() {
				waiting++
			}
		}
		s.mu.Unlock()
	}
	return 2*waiting >= l.session.queues
}

func (l *lane) mayWaitInKernel() bool { return l.session.device.server == nil && !l.session.crowded }

// runSteps queues the last of a call's work: the answers, which copy for peers that have called first, and the waits
// for those that will call later.
func (l *lane) runSteps(answers, waits []step, mustNotBlock bool) {
	if all := slices.Concat(answers, waits); mustNotBlock || len(answers) > 1 && !l.session.sharesGPU.Load() && l.fitKernel(all) {
		l.runInKernel(all, l.session.blocks(true), !l.goesOn)
		return
	}
	l.answer(answers)
	l.runInOrder(waits)
}

// answer queues steps that must not depend on their order.
func (l *lane) answer(steps []step) {
	if len(steps) < 2 || !l.fitKernel(steps) {
		l.runInOrder(steps)
		return
	}
	for _, s := range steps {
		l.wait(s.wait.flag, nudged(s.wait.value))
		l.noteNudge(level{s.wait.cell, nudged(s.wait.value)})
	}
	l.runInKernel(steps, cmp.Or(l.session.blocks(!l.session.sharesGPU.Load()), 2*l.driver.Info().Multiprocessors), false)
}

func (l *lane) fitKernel(steps []step) bool {
	return l.mayWaitInKernel() && !slices.ContainsFunc(steps, func(s step) bool { return s.foreign })
}

func (l *lane) runInOrder(steps []step) {
	for _, s := range steps {
		if l.wait(s.wait.flag, s.wait.value); !s.withPeer {
			l.copy(s.dst, s.src, s.bytes)
		} else if l.flush() { // a kernel, for its gate
			batch := l.folds(kernels.Spec{In: elem.Uint8, Out: elem.Uint8}, s.acrossGPUs)
			batch.Add([]driver.Ptr{s.dst}, []driver.Ptr{s.src}, s.bytes)
			l.check(batch.End())
		}
		for _, w := range s.writes {
			if w.cell != nil {
				l.write(w.flag, w.value)
			}
		}
		l.copy(s.unstage.addr, s.dst, s.unstage.bytes)
	}
}

func (l *lane) runInKernel(steps []step, blocks int, last bool) {
	d := l.session.device
	if l.counters.addr == 0 && l.err == nil {
		var err error
		if l.counters, err = d.alloc(kernels.CounterBytes + 4); l.check(err) {
			l.check(l.driver.Zero(l.stream.handle, l.counters.addr, l.counters.bytes))
		}
	}
	for ; len(steps) > 0 && l.flush(); steps = steps[min(len(steps), kernels.MaxTransfers):] {
		w := &kernels.Transfers{Gate: l.session.gate, Counters: l.counters.addr, Count: min(len(steps), kernels.MaxTransfers)}
		for i, s := range steps[:w.Count] {
			w.List[i] = kernels.Transfer{
				Wait: s.wait.forKernel(), Dst: s.dst, Src: s.src, Bytes: s.bytes,
				Writes: [2]kernels.Flag{s.writes[0].forKernel(), s.writes[1].forKernel()},
			}
			if l.graph == nil {
				l.noteWait(s.wait.flag, s.wait.value)
			}
		}
		ends := last && w.Count == len(steps)
		if ends {
			w.Ending = l.kernelEnding(l.counters.addr + kernels.CounterBytes)
		}
		if l.check(d.kernels.Transfer(l.stream.handle, w, blocks)) && ends {
			l.endInKernel()
		}
	}
}

func (l *lane) noteNudge(to level) {
	s := l.session
	s.mu.Lock()
	defer s.mu.Unlock()
	if l.graph == nil && len(l.nudges) == cap(l.nudges) {
		l.nudges = slices.DeleteFunc(l.nudges, level.reached)
		l.nudges = slices.Grow(l.nudges, len(l.nudges))
	}
	l.nudges = append(l.nudges, to)
}

// nudge lets the streams go on to the kernels that take their messages in any order.
func (s *session) nudge() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, l := range s.lanes {
		for _, to := range l.nudges {
			if now := to.cell.Load(); now < to.value && l.busy() {
				to.cell.CompareAndSwap(now, to.value)
			}
		}
	}
}
