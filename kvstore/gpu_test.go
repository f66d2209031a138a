//go:build linux && !tutti_static

package kvstore_test

import (
	"testing"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/cuda"
	"github.com/tutti/tutti/internal/devices"
	"github.com/tutti/tutti/internal/gpu/gputest"
	"github.com/tutti/tutti/kvstore"
)

// openGPU returns the host's first GPU, or else a stand-in for its driver.
func openGPU(t *testing.T) *cuda.Device {
	if !gputest.Real() {
		if err := devices.Adopt(&gputest.Fake{}); err != nil {
			t.Fatal(err)
		}
	}
	device, err := cuda.Open(0)
	if err != nil {
		t.Fatal(err)
	}
	t.Log("on", device)
	return device
}

func TestGPUBuffers(t *testing.T) {
	device := openGPU(t)
	withServers(t, []int{0, 2}, func(t *testing.T, servers int) {
		config := kvstore.Config{Checkpoints: t.TempDir()}
		newJob(t, 2, servers, config).run(t, func(w *worker) {
			var streams [2]*cuda.Stream
			var buffers [2]tutti.Buffer
			for i := range streams {
				var err error
				streams[i], err = device.NewStream()
				w.must(err)
				buffers[i], err = cuda.Alloc[float32](streams[i], blocks)
				w.must(err)
			}
			a, b := buffers[0], buffers[1]
			holding := func(on tutti.Buffer, x float32) tutti.Buffer {
				w.must(cuda.Copy(w.ctx, on, tutti.Of(filled(on.Len(), x))))
				return on
			}
			expect := func(what string, on tutti.Buffer, x float32) {
				got := make([]float32, on.Len())
				w.must(cuda.Copy(w.ctx, tutti.Of(got), on))
				w.equal(what, got, filled(on.Len(), x))
			}
			own := float32(w.rank + 1)

			w.must(w.Init(w.ctx, "sum", holding(a, own)))
			w.must(w.Pull(w.ctx, "sum", b))
			expect("the first value", b, 1)
			w.must(w.PushPull(w.ctx, "sum", a, a))
			expect("the sum", a, 3)
			w.must(w.Pull(w.ctx, "sum", b))
			expect("the sum on another stream", b, 3)
			w.equal("the sum on the host", w.pull("sum", blocks), filled(blocks, 3))
			w.push("sum", filled(blocks, 5))
			w.must(w.Pull(w.ctx, "sum", a))
			expect("a sum of host buffers", a, 10)
			w.must(w.Push(w.ctx, "sum", b))

			w.must(w.InitWith(w.ctx, "w", a, kvstore.SGD(2)))
			w.must(w.PushPull(w.ctx, "w", a, holding(b, own)))
			expect("the weights", a, 4)

			w.must(w.InitTable(w.ctx, "t", kvstore.Table{Width: 4, Optimizer: kvstore.SGD(1)}))
			w.must(w.PushRows(w.ctx, "t", count(2), b.Slice(0, 8)))
			w.must(w.PullRows(w.ctx, "t", count(2), a.Slice(0, 8)))
			expect("the rows", a.Slice(0, 8), -3)

			w.must(w.Checkpoint(w.ctx))
			w.must(w.Close())
			for i := range streams {
				w.must(cuda.Free(buffers[i]))
				w.must(streams[i].Close())
			}
		})
		newJob(t, 1, servers, config).run(t, func(w *worker) {
			w.init("sum", filled(blocks, 0))
			w.equal("the sum that was saved", w.pull("sum", blocks), filled(blocks, 6))
		})
	})
}
