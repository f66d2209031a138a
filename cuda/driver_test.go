//go:build linux && !tutti_static

package cuda_test

import (
	"strings"
	"testing"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/cuda"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/gputest"
)

// These hold tutti to the rules of NVIDIA's driver, which the fake does not have.

func onRealGPU(t *testing.T, l layout, body func(r *rank)) {
	if !gputest.Real() {
		t.Skip("needs a GPU")
	}
	run(t, []layout{l}, oneQueue(false), body)
}

func TestCallsBesideACapture(t *testing.T) {
	onRealGPU(t, twoProcesses, func(r *rank) {
		captured := r.newStream()
		gputest.Capture(r, r.driver, cuda.Inner(captured).Handle, func() {
			b := upload[int32](r, 1)
			r.must(r.AllReduce(r.ctx, b, b, tutti.Sum))
			expect[int32](r, "the sum", b, 2)
			r.must(r.driver.Err())
			r.must(r.Barrier(r.ctx))
			r.must(cuda.Free(b))
		}).Destroy()
		r.must(captured.Close())
	})
}

func TestLimitsOfALaunch(t *testing.T) {
	onRealGPU(t, alone, func(r *rank) {
		out, roomy, wordy, one := upload[uint64](r, 0), r.kernel("roomy"), r.kernel("wordy"), cuda.Grid{Blocks: 1, Threads: 1}
		r.must(r.stream.Launch(roomy, cuda.Grid{Blocks: 1, Threads: 1, SharedBytes: 64 << 10}, out, uint32(64<<10)))
		expect[uint64](r, "the end of the shared memory", out, 7)
		r.refused(r.stream.Launch(roomy, cuda.Grid{Blocks: 1, Threads: 1, SharedBytes: 1 << 30}, out, uint32(1)), "invalid")

		args := filled(512, func(i int) any { return uint64(i) << 48 })
		args[0] = out
		r.must(r.stream.Launch(wordy, one, args...))
		expect[uint64](r, "the last parameter", out, 511<<48)
		if err := r.driver.Launch(r.handle(), 0, driver.Grid{}, make([]byte, 4097)); err == nil || !strings.Contains(err.Error(), "the limit is 4096") {
			r.Errorf("too many parameters gave the error %v", err)
		}

		m, err := r.device.Load(gputest.PTX)
		r.must(err)
		_, err = m.Kernel("roomy\x00")
		r.refused(err, "zero byte")
		_, err = m.Kernel(strings.Repeat("x", 5000))
		r.refused(err, "not found")
		r.must(m.Close())
	})
}
