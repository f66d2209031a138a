package stream

import (
	"cmp"
	"os"
	"slices"
	"strconv"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/kernels"
	"github.com/tutti/tutti/internal/gpu/mem"
)

// A Step is what a stream has to do for one message. For each piece it waits for a flag, copies, and writes some flags,
// as a kernels.Transfer does.
type Step struct {
	kernels.Pieces
	Wait, Signal FlagValue
	Writes       [3]FlagValue
	WithPeer     bool       // dst or src is a peer's
	AcrossGPUs   bool       // and that peer has another GPU
	Foreign      bool       // the message's buffer is on another GPU, where only a copy reaches it
	Bounce       mem.Region // through which such a buffer is sent
	next         int        // piece, for runPiece
}

// WaitStep returns a step that only waits.
func WaitStep(f FlagValue) Step { return Step{Pieces: kernels.Whole(0, 0, 0), Wait: f} }

// Steps are those of an exchange. They are queued one after the other where that is safe, and are otherwise left to one
// kernel:
//   - A stream's wait blocks its hardware queue, and with it other streams. A waiting kernel does not, as long as
//     nothing but events follows it on its stream. So the kernel also ends the call.
//   - A peer may reach its end of one message only by way of another. The kernel takes them in any order.
//
// A waiting kernel keeps its process's turn on a shared GPU. There the stream first waits for all the flags to be
// nudged, which is less than they are raised to, and what the watchdog raises them to if nothing moves.
type Steps struct {
	First   []Step // wait for nobody
	Answers []Step // copy for peers that have called first
	Waits   []Step // for those that will call later, and for the network

	GoesOn    bool // more follows in the call
	InKernel  bool // all of them, in one launch
	Entangled bool // some peer needs a piece of one message, whatever becomes of the others
}

// A FlagValue is a flag, or none, with a value.
type FlagValue struct {
	mem.Flag
	Value uint64
}

func (f FlagValue) forKernel() kernels.Flag { return kernels.Flag{Addr: f.Addr, Value: f.Value} }

// Plus returns the flag with its value for piece k.
func (f FlagValue) Plus(k int) FlagValue { return FlagValue{f.Flag, f.Value + uint64(k)} }

// Nudged returns what lets a stream go on to the kernel that waits for value.
func Nudged(value uint64) uint64 { return value - 1 }

// hardwareQueues returns how many CUDA gives to the streams of this process.
func hardwareQueues() int {
	if n, err := strconv.Atoi(os.Getenv("CUDA_DEVICE_MAX_CONNECTIONS")); err == nil && n > 0 {
		return n
	}
	return 8
}

// MustNotBlock reports whether a call whose peers may be waiting for later ones has to leave its hardware queue to those:
// if half of the queues are taken.
func (st *State) MustNotBlock() bool {
	return st.mayWaitInKernel() && 2*st.waitingStreams() >= st.session.queues
}

// waitingBlocks returns how many a kernel may have that waits for a later call. Those of all streams must leave room for
// that call's kernels, so each further stream gets fewer.
func (st *State) waitingBlocks() int {
	n := st.waitingStreams()
	return min(st.session.blocks(true), max(st.driver.Info().Multiprocessors/(n*n), 1))
}

// waitingStreams counts this one, and the others of the device that have a call to pass.
func (st *State) waitingStreams() int {
	waiting := 1
	for _, s := range st.session.Device.openSessions() {
		s.mu.Lock()
		for _, other := range s.states {
			if other != st && other.busy() {
				waiting++
			}
		}
		s.mu.Unlock()
	}
	return waiting
}

func (st *State) mayWaitInKernel() bool {
	return st.session.Device.Server == nil && (!st.session.SharesProcess || st.graph != nil)
}

// RunFirst queues the first steps, unless the kernel is to have them.
func (st *State) RunFirst(x *Steps) {
	if !x.InKernel {
		st.RunInOrder(x.First)
		x.First = nil
		st.Flush()
	}
}

// RunSteps queues the last of an exchange's work.
func (st *State) RunSteps(x *Steps) {
	switch all := slices.Concat(x.First, x.Answers, x.Waits); {
	case x.InKernel || x.Entangled && st.fitKernel(all):
		st.runInKernel(all, st.waitingBlocks(), !x.GoesOn)
	case x.Entangled && st.graph == nil:
		st.runAsReady(all)
	case len(x.Answers) > 1 && st.fitKernel(x.Answers):
		for _, s := range x.Answers {
			st.Wait(s.Wait.Flag, Nudged(s.Wait.Value))
			st.noteNudge(mem.Level{Cell: s.Wait.Cell, Value: Nudged(s.Wait.Value)})
		}
		st.runInKernel(x.Answers, cmp.Or(st.session.blocks(!st.session.SharesGPU.Load()), 2*st.driver.Info().Multiprocessors), false)
		st.RunInOrder(x.Waits)
	default:
		st.RunInOrder(all)
	}
}

func (st *State) fitKernel(steps []Step) bool {
	return st.mayWaitInKernel() && !slices.ContainsFunc(steps, func(s Step) bool { return s.Foreign })
}

// RunInOrder queues steps one after the other.
func (st *State) RunInOrder(steps []Step) {
	for _, s := range steps {
		for st.runPiece(&s) {
		}
	}
}

// runAsReady has the host do the kernel's waiting, and queue each piece once its flag is there or promised.
func (st *State) runAsReady(steps []Step) {
	var i int
	ready := func(s Step) bool { return s.Wait.Cell == nil || s.Wait.Expected(s.Wait.Plus(s.next).Value) }
	for len(steps) > 0 && st.Await(func() bool { i = slices.IndexFunc(steps, ready); return i >= 0 }) {
		if !st.runPiece(&steps[i]) {
			steps = slices.Delete(steps, i, i+1)
		}
	}
}

// runPiece queues a step's next piece, and reports whether there is another.
func (st *State) runPiece(s *Step) bool {
	if s.Wait.Cell != nil {
		st.Wait(s.Wait.Flag, s.Wait.Plus(s.next).Value)
	}
	switch dst, src, bytes := s.At(s.next); {
	case s.Bounce.Bytes > 0:
		for at := 0; at < bytes; at += s.Bounce.Bytes {
			st.Copy(s.Bounce.Addr, src+driver.Ptr(at), min(s.Bounce.Bytes, bytes-at))
			st.copyInKernel(dst+driver.Ptr(at), s.Bounce.Addr, min(s.Bounce.Bytes, bytes-at), s.AcrossGPUs)
		}
	case s.WithPeer && !s.Foreign:
		st.copyInKernel(dst, src, bytes, s.AcrossGPUs)
	default:
		st.Copy(dst, src, bytes)
	}
	writes := s.Writes
	if s.next++; s.next < int(s.Count) {
		writes = [3]FlagValue{s.Signal.Plus(s.next - 1)}
	}
	for _, w := range writes {
		if w.Cell != nil {
			st.Write(w.Flag, w.Value)
		}
	}
	return s.next < int(s.Count) && st.err == nil
}

// copyInKernel is a copy that heeds the abort flag.
func (st *State) copyInKernel(dst, src driver.Ptr, bytes int, acrossGPUs bool) {
	if st.Flush() {
		batch := st.Folds(kernels.Bytes, acrossGPUs)
		batch.Add([]driver.Ptr{dst}, []driver.Ptr{src}, bytes)
		st.Check(batch.End())
	}
}

func (st *State) runInKernel(steps []Step, blocks int, last bool) {
	d := st.session.Device
	if st.counters.Addr == 0 && st.err == nil {
		var err error
		if st.counters, err = d.Alloc(kernels.CounterBytes + 4); st.Check(err) {
			st.Check(st.driver.Zero(st.Stream.Handle, st.counters.Addr, st.counters.Bytes))
		}
	}
	for ; len(steps) > 0; steps = steps[min(len(steps), kernels.MaxTransfers):] {
		list := make([]kernels.Transfer, min(len(steps), kernels.MaxTransfers))
		w := &kernels.Transfers{AbortFlag: st.session.AbortFlag, Counters: st.counters.Addr, Table: st.TakeScratch(kernels.TableBytes(len(list))).Addr}
		if !st.Flush() {
			return
		}
		for i, s := range steps[:len(list)] {
			list[i] = kernels.Transfer{Wait: s.Wait.forKernel(), Pieces: s.Pieces, Signal: s.Signal.forKernel()}
			for j, f := range s.Writes {
				list[i].Writes[j] = f.forKernel()
			}
			if st.graph == nil && s.Wait.Cell != nil {
				st.noteWait(s.Wait.Flag, s.Wait.Plus(int(s.Count)-1).Value)
			}
		}
		ends := last && len(list) == len(steps)
		if ends {
			w.Ending = st.kernelEnding(st.counters.Addr + kernels.CounterBytes)
		}
		if st.Check(d.Kernels.Transfer(st.Stream.Handle, w, list, blocks)) && ends {
			st.endInKernel()
		}
	}
}

func (st *State) noteNudge(to mem.Level) {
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
func (s *Session) nudge() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, st := range s.states {
		for _, to := range st.nudges {
			if now := to.Cell.Load(); now < to.Value && st.busy() {
				to.Cell.CompareAndSwap(now, to.Value)
			}
		}
	}
}
