package bench

import (
	"context"
	_ "embed"
	"errors"
	"slices"
	"time"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/cuda"
	"github.com/tutti/tutti/internal/bridge"
	"github.com/tutti/tutti/internal/elem"
)

//go:generate ../../scripts/ptx gpu.cu
//go:embed gpu.ptx
var gpuKernels []byte

// gpuMemory is one rank's GPU. The ranks of a host take its GPUs in turn.
type gpuMemory struct {
	comm    *tutti.Comm
	device  *cuda.Device
	stream  *cuda.Stream
	module  *cuda.Module
	shared  bool // all ranks use this GPU
	host    []byte
	started time.Time
}

func openGPU(c *tutti.Comm) (*gpuMemory, error) {
	count, err := cuda.Count()
	if err != nil {
		return nil, err
	}
	m := &gpuMemory{comm: c}
	if m.device, err = cuda.Open(c.LocalRank() % max(count, 1)); err != nil {
		return nil, err
	}
	id := m.device.UUID()
	all := make([]uint8, len(id)*c.Size())
	if err := c.AllGather(context.Background(), tutti.Of(all), tutti.Of(id[:])); err != nil {
		return nil, err
	}
	m.shared = slices.Equal(all, slices.Repeat(id[:], c.Size()))
	if m.module, err = m.device.Load(gpuKernels); err != nil {
		return nil, err
	}
	m.stream, err = m.device.NewStream()
	return m, err
}

func (m *gpuMemory) Alloc(count int, t tutti.Type) (tutti.Buffer, error) {
	b, err := cuda.Alloc[uint8](m.stream, count*elem.Type(t).Size())
	if err != nil {
		return b, err
	}
	return m.stream.Wrap(cuda.Addr(b), count, t)
}

func (m *gpuMemory) Free(b tutti.Buffer) error { return cuda.Free(b) }

// mirror returns host memory of b's size.
func (m *gpuMemory) mirror(b tutti.Buffer) []byte {
	size := bridge.View(b).Size()
	if len(m.host) < size {
		m.host = make([]byte, size)
	}
	return m.host[:size]
}

func (m *gpuMemory) Write(b tutti.Buffer, fill func([]byte)) error {
	host := m.mirror(b)
	fill(host)
	return cuda.Copy(context.Background(), b, tutti.OfBytes(host, b.Type()))
}

func (m *gpuMemory) Read(b tutti.Buffer, inspect func([]byte)) error {
	host := m.mirror(b)
	err := cuda.Copy(context.Background(), tutti.OfBytes(host, b.Type()), b)
	if err == nil {
		inspect(host)
	}
	return err
}

func (m *gpuMemory) Start() error {
	m.started = time.Now()
	return nil
}

func (m *gpuMemory) Stop() (time.Duration, error) {
	err := m.stream.Sync(context.Background())
	return time.Since(m.started), err
}

func (m *gpuMemory) Close() error { return errors.Join(m.stream.Close(), m.module.Close()) }

// timed returns a batch that queues its work and waits for it.
func (m *gpuMemory) timed(ctx context.Context, queue func() error) (b Batch, err error) {
	if err := m.comm.Barrier(ctx); err != nil {
		return b, err
	}
	if err := errors.Join(m.Start(), queue()); err != nil {
		return b, err
	}
	b.Timed, err = m.Stop()
	b.Wall = b.Timed
	return b, err
}

// Annotate adds what an all-reduce among ranks of one GPU is to be judged by: the traffic on that GPU's memory, that
// of a plain copy, and the time of a call where each rank runs a kernel of its own before it, as training does.
func (m *gpuMemory) Annotate(row *Row) error {
	if row.Operation != "all_reduce" || !m.shared {
		return nil
	}
	ctx, n := context.Background(), row.Bytes/4
	both, err := cuda.Alloc[float32](m.stream, 2*n)
	if err != nil {
		return err
	}
	defer cuda.Free(both) // a fault shows in the next call
	dst, src := both.Slice(0, n), both.Slice(n, 2*n)
	nothing, err := m.module.Kernel("nothing")
	if err != nil {
		return err
	}
	copyTime, copyErr := m.repeat(ctx, func() error {
		if m.comm.Rank() != 0 {
			return nil
		}
		return cuda.Copy(ctx, dst, src)
	})
	stepTime, stepErr := m.repeat(ctx, func() error {
		return errors.Join(m.stream.Launch(nothing, cuda.Grid{Blocks: 1, Threads: 1}), m.comm.AllReduce(ctx, dst, src, tutti.Sum))
	})
	row.Extra = append(row.Extra,
		Field{"memory_gbs", NewResult(2*row.Ranks*row.Bytes, row.Time, 1, 0).AlgBW},
		Field{"copy_gbs", NewResult(2*row.Bytes, copyTime, 1, 0).AlgBW},
		Field{"with_kernels_us", stepTime})
	return errors.Join(copyErr, stepErr)
}

// repeat returns the microseconds that queued work takes each time.
func (m *gpuMemory) repeat(ctx context.Context, queue func() error) (float64, error) {
	cfg := Config{Batches: 3, BatchTime: 10 * time.Millisecond}
	us, _, err := measure(ctx, m.comm, cfg, func(ctx context.Context, calls int) (Batch, error) {
		return m.timed(ctx, func() (err error) {
			for i := 0; i < calls && err == nil; i++ {
				err = queue()
			}
			return err
		})
	})
	return us, err
}
