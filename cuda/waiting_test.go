//go:build linux && !tutti_static

package cuda_test

import (
	"fmt"
	"testing"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/cuda"
	"github.com/tutti/tutti/internal/gpu/gputest"
)

// onNewStream returns b on a stream of its own.
func (r *rank) onNewStream(b tutti.Buffer) (tutti.Buffer, *cuda.Stream) {
	s := r.newStream()
	moved, err := s.Wrap(cuda.Addr(b), b.Len(), b.Type())
	r.must(err)
	return moved, s
}

// Both ranks make the same call first, and all their streams share one hardware queue.
func TestCrossedMessagesInOneQueue(t *testing.T) {
	list := []layout{twoProcesses, hosts}
	for i := range list {
		list[i].env = []string{"CUDA_DEVICE_MAX_CONNECTIONS=1"}
	}
	run(t, list, oneQueue(true), func(r *rank) {
		const count = 100_003
		me, peer := r.Rank(), 1-r.Rank()
		data := func(rank, round int) []uint8 {
			return filled(count, func(i int) uint8 { return uint8(i + 7*rank + round) })
		}
		warm := upload[int32](r, 0)
		r.must(r.outcome(r.AllReduce(r.ctx, warm, warm, tutti.Sum)))
		for round := range 4 {
			in := r.space(count+round).Slice(round, count+round)
			if round >= 2 {
				in, _ = r.stream.Wrap(gputest.Unexportable(r, r.driver, r.handle(), count), count, in.Type())
			}
			out, other := r.onNewStream(upload(r, data(me, round)...))
			calls := [2]func(){func() { r.must(r.Recv(r.ctx, in, peer, 0)) }, func() { r.must(r.Send(r.ctx, out, peer, 0)) }}
			calls[round%2]()
			r.must(r.Barrier(r.ctx))
			calls[1-round%2]()
			expect(r, fmt.Sprint("round ", round), in, data(peer, round)...)
			r.must(other.Close())
		}
	})
}

// Rank 0's receives wait on more streams than there are hardware queues, for what follows its later send.
func TestManyWaitingStreams(t *testing.T) {
	run(t, []layout{twoProcesses, hosts}, oneQueue(false), func(r *rank) {
		const waiting = 20
		values, signal := upload(r, filled(waiting, func(i int) int32 { return int32(i * r.Rank()) })...), upload[int32](r, 0)
		r.must(r.outcome(r.AllReduce(r.ctx, signal, signal, tutti.Sum)))
		if r.Rank() == 1 {
			r.must(r.Recv(r.ctx, signal, 0, 0))
			for tag := range waiting {
				r.must(r.Send(r.ctx, values.Slice(tag, tag+1), 0, tag))
			}
			return
		}
		var streams []*cuda.Stream
		for tag := range waiting {
			b, s := r.onNewStream(values.Slice(tag, tag+1))
			r.must(r.Recv(r.ctx, b, 1, tag))
			streams = append(streams, s)
		}
		r.must(r.Send(r.ctx, signal, 1, 0))
		for _, s := range streams {
			r.must(s.Close())
		}
		expect(r, "the messages", values, filled(waiting, func(i int) int32 { return int32(i) })...)
	})
}

// Rank 1 calls first, but its stream reaches its message from rank 0 only by way of rank 2's, which is called later.
func TestMessagesOfAnExchangeInAnyOrder(t *testing.T) {
	oneGPU := layout{name: "1gpu", processes: []int{0, 1, 2}}
	run(t, []layout{oneGPU, distinct}, oneQueue(false), func(r *rank) {
		const count = 1 << 18
		data := filled(count, func(i int) int32 { return int32(i) })
		b, passedOn := upload(r, make([]int32, count)...), upload(r, make([]int32, count)...)
		if r.must(r.outcome(r.AllReduce(r.ctx, b, b, tutti.Sum))); r.Rank() == 0 {
			b = upload(r, data...)
		}
		for _, turn := range []int{1, 2, 0} {
			switch {
			case turn != r.Rank():
			case turn == 1:
				r.must(r.Recv(r.ctx, passedOn, 2, 0))
				r.must(r.Recv(r.ctx, b, 0, 0))
			case turn == 2:
				r.must(r.Recv(r.ctx, b, 0, 0))
				r.must(r.Send(r.ctx, b, 1, 0))
			default:
				r.must(r.Exchange(r.ctx, nil, []tutti.Message{{Buf: b, Peer: 1}, {Buf: b, Peer: 2}}))
			}
			r.must(r.Barrier(r.ctx))
		}
		if expect(r, "the message", b, data...); r.Rank() == 1 {
			expect(r, "the message that was passed on", passedOn, data...)
		}
	})
}
