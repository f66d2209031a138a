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
	"github.com/tutti/tutti/internal/gpu"
)

// These test what only the C library asks of a stream.

func TestMultiply(t *testing.T) {
	run(t, []layout{alone}, false, func(r *rank) {
		room := bridge.View(upload(r, make([]uint8, gpu.MultiplyRoom)...))
		for _, count := range []int{1, 5, gpu.MultiplyRoom/4 + 3} {
			values, want := make([]int32, count), make([]int32, count)
			for i := range values {
				values[i], want[i] = int32(i+1), int32(-3*(i+1))
			}
			for _, factor := range []tutti.Buffer{tutti.Of([]int32{-3}), upload[int32](r, -3)} {
				src, dst := upload(r, values...), upload(r, values...)
				r.must(cuda.Inner(r.stream).Multiply(bridge.View(dst), bridge.View(src), bridge.View(factor), room))
				expect(r, "the product", dst, want...)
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
