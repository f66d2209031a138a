//go:build linux && !tutti_static

package gputest

import (
	_ "embed"
	"errors"
	"slices"
	"sync"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/kernels"
	"github.com/tutti/tutti/internal/reduce"
)

// PTX holds the kernels of kernels.cu.
//
//go:generate ../../../scripts/ptx kernels.cu
//go:embed kernels.ptx
var PTX []byte

// A Step is one step of the kernel script.
type Step struct{ Op, Peer, Dst, Src, Size uint64 }

// The values of Step.Op.
const (
	Put = iota
	Signal
	PutWithSignal
	Flush
	Wait
	Set
	Move
	Store
	MemorySignal
	MemoryWait
	PutPacket
	WaitPacket
)

type kernel func(f *Fake, name string, grid driver.Grid, params []byte)

func kernelNamed(name string) kernel {
	if slices.Contains(kernels.Names[:], name) {
		return fold
	}
	if k := programs[name]; k != nil {
		return k
	}
	crash := func(f *Fake, _ string, _ driver.Grid, _ []byte) { f.Fault(errors.New("unspecified launch failure")) }
	return map[string]kernel{"produce": produce, "script": script, "crash": crash, kernels.TransferName: transfer}[name]
}

func fold(f *Fake, name string, grid driver.Grid, params []byte) {
	w := &buffer.As[kernels.Work](params)[0]
	open := f.Word(w.AbortFlag.Addr).Load() != w.AbortFlag.Key
	if w.Barrier.State != 0 {
		open = meet(f, w, open)
	}
	defer end(f, &w.Ending)
	if !open || w.Words[0] == 0 {
		return
	}
	in, out := w.In, w.Out
	if name == "fold_copy" {
		in, out = elem.Uint8, elem.Uint8
	}
	spec := reduce.Spec{Type: in, Op: w.Op, Divide: int(w.Divide), Wide: out.Size() > in.Size()}
	if in.Size() > out.Size() {
		spec.Type = out
	}
	size := 1 + int(w.Sources) + int(w.Destinations)
	for move := range slices.Chunk(w.Words[:size*grid.Blocks[1]], size) {
		count := int(move[0])
		if slices.ContainsFunc(move[1:], func(p driver.Ptr) bool { b := f.find(p, false); return b != nil && b.foreign }) {
			f.Fault(errors.New("an illegal access to the memory of another GPU"))
		}
		var srcs []reduce.Source
		var dsts [][]byte
		for i, p := range move[1 : 1+w.Sources] {
			if i == 1 && w.Scalar {
				srcs = append(srcs, reduce.Source{Data: slices.Repeat(f.Bytes(p, kernels.ScalarBytes), count*in.Size()/kernels.ScalarBytes+1)})
				continue
			}
			srcs = append(srcs, reduce.Source{Data: f.Bytes(p, count*in.Size()), Wide: in.Size() > out.Size()})
		}
		for _, p := range move[1+w.Sources:] {
			dsts = append(dsts, f.Bytes(p, count*out.Size()))
		}
		if name != "fold_copy" {
			reduce.Fold(spec, dsts, srcs, count)
			continue
		}
		for _, dst := range dsts {
			copy(dst, srcs[0].Data)
		}
	}
}

func transfer(f *Fake, _ string, _ driver.Grid, params []byte) {
	w := &buffer.As[kernels.Transfers](params)[0]
	list := w.List[:w.Listed]
	if listed := buffer.Raw(list); w.Count == 0 {
		copy(f.Bytes(w.Table, len(listed)), listed)
		return
	} else if w.Table != 0 {
		list = buffer.As[kernels.Transfer](f.Bytes(w.Table, kernels.TableBytes(int(w.Count))))
	}
	var all sync.WaitGroup
	for _, t := range list {
		all.Go(func() {
			for k := range uint64(t.Count) {
				if t.Wait.Addr != 0 {
					f.reach(t.Wait.Addr, t.Wait.Value+k)
				}
				if dst, src, bytes := t.At(int(k)); bytes > 0 && f.Word(w.AbortFlag.Addr).Load() != w.AbortFlag.Key {
					copy(f.Bytes(dst, bytes), f.Bytes(src, bytes))
				}
				writes := t.Writes[:]
				if k+1 < uint64(t.Count) {
					writes = []kernels.Flag{{Addr: t.Signal.Addr, Value: t.Signal.Value + k}}
				}
				for _, flag := range writes {
					if flag.Addr != 0 {
						f.Word(flag.Addr).Store(flag.Value)
					}
				}
			}
		})
	}
	all.Wait()
	end(f, &w.Ending)
}

func meet(f *Fake, w *kernels.Work, open bool) bool {
	b := &w.Barrier
	if open {
		if b.Bytes > 0 {
			copy(f.Bytes(b.Dst, int(b.Bytes)), f.Bytes(b.Src, int(b.Bytes)))
		}
		for rank := range driver.Ptr(b.Ranks) {
			peer := driver.Ptr(f.Word(b.State + kernels.BarrierPeers + 8*rank).Load())
			f.Word(peer + 8*driver.Ptr(b.Me)).Store(b.Number)
		}
	}
	for rank := range driver.Ptr(b.Ranks) {
		for i := 0; !open || f.Word(b.State+8*rank).Load() < b.Number; i++ {
			if pause(i); f.Word(b.Hold).Load() > 1 || f.Err() != nil {
				f.Word(w.AbortFlag.Addr).Store(w.AbortFlag.Key)
				return false
			}
		}
	}
	return true
}

func end(f *Fake, e *kernels.Ending) {
	if e.Hold.Addr != 0 {
		f.reach(e.Hold.Addr, e.Hold.Value)
	}
	if e.Finished.Addr != 0 && f.Err() == nil {
		f.Word(e.Finished.Addr).Store(e.Finished.Value)
	}
}

const released = 1 << 62

// A producer is a tutti::Queue.
type producer struct{ ring, done, local, slots uintptr }

func (q producer) push(f *Fake, a, b uint64) uint64 {
	slots, ticket := uint64(q.slots), f.Word(q.local).Add(1)-1
	if ticket >= slots {
		f.reach(q.done, ticket-slots+1)
	}
	lap := (^ticket & slots) / slots << 63
	slot := q.ring + uintptr(ticket%slots*16)
	f.Word(slot).Store(a | lap)
	f.Word(slot + 8).Store(b | lap)
	return ticket
}

func (q producer) wait(f *Fake, ticket uint64) bool { return f.reach(q.done, ticket+1) < released }

func produce(f *Fake, _ string, grid driver.Grid, params []byte) {
	p := buffer.As[struct {
		producer
		count, every uint64
	}](params)[0]
	var threads sync.WaitGroup
	for thread := range grid.Blocks[0] * grid.Threads[0] {
		threads.Go(func() {
			for i := range p.count {
				if ticket := p.push(f, uint64(thread), i); p.every > 0 && i%p.every == 0 && !p.wait(f, ticket) {
					return
				}
			}
		})
	}
	threads.Wait()
}
