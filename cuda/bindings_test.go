//go:build linux && !tutti_static

package cuda_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/cuda"
	"github.com/tutti/tutti/internal/bridge"
	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/gputest"
	"github.com/tutti/tutti/internal/plan"
)

// These test what only the C library asks of a stream.

// Each rank has a factor of its own, on the host or the GPU, but for the last. The longer calls take many pieces.
func TestPreMultipliedSums(t *testing.T) {
	run(t, withPieces(16<<10, alone, twoProcesses, distinct, teams, hosts, served), false, func(r *rank) {
		n, me := r.Size(), r.Rank()
		factors := filled(n, func(rank int) int32 { return int32(2*(n-1-rank) + 1) })
		if n == 1 {
			factors[0] = -3
		}
		var total int32
		for _, f := range factors {
			total += f
		}
		for i, count := range []int{5, 30_001, 30_002} {
			values := filled(n*count, func(k int) int32 { return int32(k) })
			src, factor := upload(r, values...), bridge.View(tutti.Of(factors[me:][:1]))
			if i == 1 {
				factor = bridge.View(upload(r, factors[me]))
			}
			call, dst, first := comm.Call{Request: plan.Request{Operation: plan.AllReduce, Op: elem.Sum}}, src, 0
			if i == 2 {
				call.Operation, dst, first = plan.ReduceScatter, upload(r, make([]int32, count)...), me*count
			}
			if call.Dst, call.Src = bridge.View(dst), bridge.View(src); factors[me] != 1 {
				call.Factor = &factor
			}
			r.must(bridge.Engine(r.Comm).Check(&call))
			r.must(bridge.Engine(r.Comm).Collective(r.ctx, &call))
			if expect(r, "the sum", dst, filled(dst.Len(), func(k int) int32 { return int32(first+k) * total })...); i == 2 {
				expect(r, "the source", src, values...)
			}
		}
	})
}

// The ranks swap a buffer in place, by way of a copy. A long one takes none of the GPU's memory.
func TestBorrowedMemory(t *testing.T) {
	run(t, withPieces(256<<10, twoProcesses, hosts), false, func(r *rank) {
		fake, _ := r.driver.(*gputest.Fake)
		for _, count := range []int{1001, 3 << 20, 1001} {
			data := func(rank int) []int32 { return filled(count, func(i int) int32 { return int32(rank<<24 | i) }) }
			b, peer, before := upload(r, data(r.Rank())...), 1-r.Rank(), 0
			if fake != nil {
				before = fake.Allocated()
			}
			s, c := cuda.Inner(r.stream), bridge.Engine(r.Comm)
			borrowed, release, err := s.Borrow(c, bridge.View(b))
			r.must(err)
			r.must(s.Copy(r.ctx, borrowed, bridge.View(b)))
			r.must(c.Exchange(r.ctx, []comm.Message{{Buf: bridge.View(b), Peer: peer}}, []comm.Message{{Buf: borrowed, Peer: peer}}))
			release()
			if expect(r, "the message", b, data(peer)...); fake != nil && fake.Allocated()-before > 6<<20 {
				r.Errorf("a message of %d bytes took %d more", 4*count, fake.Allocated()-before)
			}
		}
	})
}

func TestLimitEndsAStuckStream(t *testing.T) {
	t.Parallel() // it mostly waits
	run(t, []layout{twoProcesses}, false, func(r *rank) {
		r.apart(func(r *rank) {
			b := upload[int32](r, 1)
			r.must(r.outcome(r.AllReduce(r.ctx, b, b, tutti.Sum)))
			r.must(r.Barrier(r.ctx))
			if r.Rank() == 0 {
				<-bridge.Engine(r.Comm).Failed()
				return
			}
			cuda.Inner(r.stream).Limit(bridge.Engine(r.Comm), time.Millisecond)
			err := r.outcome(r.AllReduce(r.ctx, b, b, tutti.Sum))
			if !errors.Is(err, context.DeadlineExceeded) || !strings.Contains(err.Error(), "timed out after 1ms") {
				r.Errorf("got the error %v", err)
			}
		})
	})
}
