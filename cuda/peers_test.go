//go:build linux && !tutti_static

package cuda_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/cuda"
	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/gputest"
	"github.com/tutti/tutti/internal/gpu/kernels"
	"github.com/tutti/tutti/internal/gpu/mem"
	"github.com/tutti/tutti/internal/plan"
)

var (
	fourGPUs = layout{name: "goroutine-4gpus", processes: make([]int, 4), gpus: []int{0, 1, 2, 3}}
	twoHosts = layout{
		name: "2x4gpus", processes: []int{0, 0, 0, 0, 1, 1, 1, 1}, gpus: []int{0, 1, 2, 3, 4, 5, 6, 7}, isolated: true, island: 4,
	}
)

// A counter counts what a rank asks of its GPU.
type counter struct {
	driver.Driver
	launches, blocks, folded, copied, mappings, flags atomic.Int64
}

func (c *counter) Launch(s driver.Stream, f driver.Function, grid driver.Grid, params []byte) error {
	c.launches.Add(1)
	c.blocks.Store(max(c.blocks.Load(), int64(grid.Blocks[0]*max(grid.Blocks[1], 1))))
	if grid.Blocks[1] > 0 {
		if w := &buffer.As[kernels.Work](params)[0]; w.Sources > 1 {
			c.folded.Add(int64(w.Words[0]))
		}
	}
	return c.Driver.Launch(s, f, grid, params)
}

func (c *counter) Copy(s driver.Stream, dst, src driver.Ptr, bytes int) error {
	c.copied.Add(int64(bytes))
	return c.Driver.Copy(s, dst, src, bytes)
}

func (c *counter) Flags(s driver.Stream, ops []driver.FlagOp) error {
	c.flags.Add(int64(len(ops)))
	return c.Driver.Flags(s, ops)
}

func (c *counter) Map(h *driver.Handle) (driver.Ptr, error) {
	c.mappings.Add(1)
	return c.Driver.Map(h)
}

// count must precede the rank's first call.
func (r *rank) count() *counter {
	c := &counter{Driver: r.pose(r.driver, r.gpus[r.Rank()], cmp.Or(os.Getenv("TEST_DIR"), r.TempDir()))}
	r.on(c)
	r.must(r.Barrier(r.ctx))
	return c
}

// The calls take several pieces, and the longer ones two passes.
func TestCollectivesThroughPeerBuffers(t *testing.T) {
	run(t, withPieces(512<<10, fourGPUs, distinct), oneQueue(false), func(r *rank) {
		space := r.space(16 << 20)
		for _, c := range calls(elem.BFloat16, elem.Avg, 70001, r.Size()) {
			if c.operation <= plan.Reduce {
				c.count = 600_001
			}
			if c.inPlace || c.operation == plan.AllReduce || gputest.Real() && !testing.Short() {
				c.check(r, space)
			}
		}
	})
}

// The other ranks' calls return before the last has made its own.
func TestLateHostChangesNoShare(t *testing.T) {
	run(t, []layout{fourGPUs}, oneQueue(false), func(r *rank) {
		const count = 1 << 18
		counted := r.count()
		turns, err := r.Split(r.ctx, 0, 0)
		r.must(err)
		defer turns.Close()
		b := upload(r, slices.Repeat([]int32{1}, count)...)
		sum := func() { r.must(r.AllReduce(r.ctx, b, b, tutti.Sum)) }
		sum()
		for late := range r.Size() {
			before := counted.folded.Load()
			if r.Rank() != late {
				sum()
			}
			if r.must(turns.Barrier(r.ctx)); r.Rank() == late {
				time.Sleep(20 * time.Millisecond)
				sum()
			}
			if share := counted.folded.Load() - before; share != count/4 {
				r.Errorf("with rank %d late, rank %d has summed %d of %d elements", late, r.Rank(), share, count)
			}
		}
		expect(r, "the sum", b, slices.Repeat([]int32{4 * 4 * 4 * 4 * 4}, count)...)
	})
}

func TestPeersMapOnceAndLaunchLittle(t *testing.T) {
	l := distinct
	l.env = []string{"TUTTI_GPU_BLOCKS=3"}
	run(t, []layout{l}, oneQueue(false), func(r *rank) {
		counted := r.count()
		small, large := upload(r, make([]int32, 256)...), r.space(3<<20)
		r.must(r.Broadcast(r.ctx, small, 0))
		mappings, launches := counted.mappings.Load(), counted.launches.Load()
		if r.must(r.AllReduce(r.ctx, small, small, tutti.Sum)); counted.launches.Load() != launches+1 {
			r.Errorf("a small call took %d launches", counted.launches.Load()-launches)
		}
		r.must(r.AllReduce(r.ctx, large, large, tutti.Sum))
		r.must(r.AllToAll(r.ctx, large, large))
		if more, blocks := counted.mappings.Load()-mappings, counted.blocks.Load(); more != 0 || blocks != 3 {
			r.Errorf("the calls took %d more mappings, and up to %d blocks", more, blocks)
		}
		counts := filled(r.Size(), func(peer int) int { return r.Rank() + peer })
		launches, waits := counted.launches.Load(), counted.flags.Load()
		r.must(r.AllToAllV(r.ctx, small.Slice(0, sum(counts)), small.Slice(100, 100+sum(counts)), counts, counts))
		if launches, waits = counted.launches.Load()-launches, counted.flags.Load()-waits; launches != 1 || waits != 0 {
			r.Errorf("an uneven all-to-all took %d launches, and %d writes or waits of the stream", launches, waits)
		}
	})
}

// What a rank copies to and from its host's memory is what crosses its link.
func TestEveryRankRelaysItsShare(t *testing.T) {
	l := twoHosts
	l.env = []string{"TUTTI_GPU_BLOCKS=4"}
	run(t, []layout{l}, oneQueue(false), func(r *rank) {
		const count = 1 << 18
		counted := r.count()
		space := r.space(4 * count)
		call{operation: plan.AllReduce, typ: elem.BFloat16, op: elem.Sum, count: count, inPlace: true}.check(r, space)
		if got, ofHost := counted.copied.Load(), int64(count*(4+2)); got != ofHost/4 { // sums leave wide, and return narrow
			r.Errorf("rank %d has relayed %d of its host's %d bytes", r.Rank(), got, ofHost)
		}
		for _, c := range calls(elem.Float16, elem.Avg, 9001, r.Size()) {
			if c.inPlace {
				c.check(r, space)
			}
		}
	})
}

// One GPU poses as four, and so needs CUDA_DEVICE_MAX_CONNECTIONS=32.
func BenchmarkAllReduceOnDistinctGPUs(b *testing.B) {
	if !gputest.Real() || os.Getenv("CUDA_DEVICE_MAX_CONNECTIONS") != "32" {
		b.Skip("needs a GPU, and CUDA_DEVICE_MAX_CONNECTIONS=32")
	}
	drv, err := realDriver()
	var streams [4]*cuda.Stream
	for i := 0; i < len(streams) && err == nil; i++ {
		var d *gpu.Device
		if d, err = gpu.NewDevice(gputest.Pose{Driver: drv, Number: i, Dir: b.TempDir()}); err == nil {
			streams[i], err = cuda.DeviceOn(d).NewStream()
		}
	}
	if err != nil {
		b.Fatal(err)
	}
	start := newStartFlag(b, drv)
	measure := func(name string, bytes int, call timedCall) {
		b.Run(name, func(b *testing.B) {
			err := tutti.Local(b.Context(), len(streams), func(ctx context.Context, c *tutti.Comm) error {
				return timeCalls(ctx, b, c, streams[c.Rank()], bytes/4, start, call)
			})
			if err != nil {
				b.Fatal(err)
			}
		})
	}
	params := make([]byte, mem.SizeOf[kernels.Work]())
	module, err := drv.Load(fmt.Appendf(nil, emptyKernel, len(params)))
	if err != nil {
		b.Fatal(err)
	}
	empty, err := drv.Function(module, "empty")
	if err != nil {
		b.Fatal(err)
	}
	measure("empty-kernels", 0, func(_ context.Context, _ *tutti.Comm, s *cuda.Stream, _ tutti.Buffer) error {
		return drv.Launch(cuda.Inner(s).Handle, empty, driver.Grid{Blocks: [3]int{1}, Threads: [3]int{256}}, params)
	})
	for _, bytes := range []int{1 << 10, 1 << 20, 256 << 20} {
		measure(fmt.Sprint(bytes), bytes, func(ctx context.Context, c *tutti.Comm, _ *cuda.Stream, buf tutti.Buffer) error {
			return c.AllReduce(ctx, buf, buf, tutti.Sum)
		})
	}
}

// emptyKernel gives the least that one launch on each rank can take.
const emptyKernel = `.version 8.0
.target sm_70
.address_size 64
.visible .entry empty(.param .align 8 .b8 work[%d]) { ret; }
`

type timedCall func(context.Context, *tutti.Comm, *cuda.Stream, tutti.Buffer) error

// timeCalls also times calls that are all queued beforehand, since launches of one context take turns.
func timeCalls(ctx context.Context, b *testing.B, c *tutti.Comm, s *cuda.Stream, count int, start *startFlag, call timedCall) error {
	buf, err := cuda.Alloc[float32](s, count)
	queue := func(calls int) {
		for i := 0; i < calls && err == nil; i++ {
			err = call(ctx, c, s, buf)
		}
	}
	finish := func(then func()) {
		if err = errors.Join(err, s.Sync(ctx), c.Barrier(ctx)); c.Rank() == 0 {
			then()
		}
	}
	queue(3)
	finish(b.ResetTimer)
	queue(b.N)
	if finish(b.StopTimer); count <= 1<<10 {
		const queued = 200
		wait := driver.FlagOp{Wait: true, Flag: start.addr, Value: start.Load() + 1}
		err = errors.Join(err, start.driver.Flags(cuda.Inner(s).Handle, []driver.FlagOp{wait}))
		queue(queued)
		err = errors.Join(err, c.Barrier(ctx))
		began := time.Now()
		start.Store(wait.Value)
		finish(func() { b.ReportMetric(float64(time.Since(began))/queued, "ns/queued-op") })
	}
	return errors.Join(err, cuda.Free(buf))
}

// A startFlag is a word of the host that streams can wait for.
type startFlag struct {
	*atomic.Uint64
	addr   driver.Ptr
	driver driver.Driver
}

func newStartFlag(b *testing.B, drv driver.Driver) *startFlag {
	page, err := unix.Mmap(-1, 0, os.Getpagesize(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		b.Fatal(err)
	}
	addr, err := drv.Pin(page)
	if err != nil {
		b.Fatal(err)
	}
	return &startFlag{&buffer.As[atomic.Uint64](page)[0], addr, drv}
}
