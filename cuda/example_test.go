//go:build linux && !tutti_static

package cuda_test

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"log"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/cuda"
)

//go:generate ../scripts/ptx testdata/example.cu
//go:embed testdata/example.ptx
var ptx []byte

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

// Two ranks sum a buffer on one GPU.
func Example() {
	gpu := must(cuda.Open(0))
	check(tutti.Local(context.Background(), 2, func(ctx context.Context, c *tutti.Comm) error {
		stream := must(gpu.NewStream())
		values := []float32{1, float32(c.Rank())}
		buf := must(cuda.Alloc[float32](stream, len(values)))
		check(cuda.Copy(ctx, buf, tutti.Of(values)))
		check(c.AllReduce(ctx, buf, buf, tutti.Sum)) // queued on stream
		check(cuda.Copy(ctx, tutti.Of(values), buf)) // waits for stream
		fmt.Println(values)
		return errors.Join(cuda.Free(buf), stream.Close())
	}))
	// Output:
	// [2 1]
	// [2 1]
}

// The ranks of a host take its GPUs in turn.
func ExampleOpen() {
	c := must(tutti.Join(context.Background()))
	defer c.Close()
	gpu := must(cuda.Open(c.LocalRank() % must(cuda.Count())))
	fmt.Printf("rank %d uses %.5s, whose UUID has %d bytes\n", c.Rank(), gpu, len(gpu.UUID()))
	// Output: rank 0 uses GPU 0, whose UUID has 16 bytes
}

func ExampleAlloc() {
	stream := must(must(cuda.Open(0)).NewStream())
	defer stream.Close()
	buf := must(cuda.Alloc[tutti.BFloat16](stream, 1024))
	defer cuda.Free(buf)
	fmt.Println(buf.Len(), buf.Type())
	// Output: 1024 bfloat16
}

func ExampleCopy() {
	ctx := context.Background()
	stream := must(must(cuda.Open(0)).NewStream())
	defer stream.Close()
	buf := must(cuda.Alloc[int32](stream, 5))
	defer cuda.Free(buf)

	check(cuda.Copy(ctx, buf.Slice(0, 2), tutti.Of([]int32{7, 8}))) // to the GPU
	check(cuda.Copy(ctx, buf.Slice(3, 5), buf.Slice(0, 2)))         // within it
	values := make([]int32, 5)
	check(cuda.Copy(ctx, tutti.Of(values), buf)) // from it
	fmt.Println(values)
	// Output: [7 8 0 7 8]
}

// A failure that comes after a call has been queued shows when its stream is synchronised.
func ExampleStream_Sync() {
	gpu := must(cuda.Open(0))
	_ = tutti.Local(context.Background(), 2, func(ctx context.Context, c *tutti.Comm) error {
		stream := must(gpu.NewStream())
		defer stream.Close()
		buf := must(cuda.Alloc[float32](stream, 10+c.Rank())) // the ranks disagree
		defer cuda.Free(buf)
		err := c.AllReduce(ctx, buf, buf, tutti.Sum)
		if err == nil {
			err = stream.Sync(ctx)
		}
		fmt.Println(errors.As(err, new(*tutti.MismatchError)))
		return nil
	})
	// Output:
	// true
	// true
}

// Another library has a stream, here CUDA's default one, and two floats at some address.
func ExampleStream_Wrap() {
	ctx, gpu := context.Background(), must(cuda.Open(0))
	theirs := gpu.WrapStream(0)
	memory := must(cuda.Alloc[uint8](theirs, 8))
	defer cuda.Free(memory)

	buf := must(theirs.Wrap(cuda.Addr(memory), 2, tutti.TypeOf[float32]()))
	values := []float32{1, 1}
	check(cuda.Copy(ctx, tutti.Of(values), buf))
	fmt.Println(values)
	// Output: [0 0]
}

// The kernel is:
//
//	extern "C" __global__ void scale(float* values, float factor) { values[threadIdx.x] *= factor; }
func ExampleStream_Launch() {
	ctx, gpu := context.Background(), must(cuda.Open(0))
	module := must(gpu.Load(ptx))
	defer module.Close()
	scale := must(module.Kernel("scale"))
	stream := must(gpu.NewStream())
	defer stream.Close()
	values := []float32{1, 2, 3}
	buf := must(cuda.Alloc[float32](stream, len(values)))
	defer cuda.Free(buf)

	check(cuda.Copy(ctx, buf, tutti.Of(values)))
	check(stream.Launch(scale, cuda.Grid{Blocks: 1, Threads: len(values)}, buf, float32(10)))
	check(cuda.Copy(ctx, tutti.Of(values), buf))
	fmt.Println(values)
	// Output: [10 20 30]
}

// The kernels of two ranks trade a number:
//
//	extern "C" __global__ void pass(tutti::Channels ch) {
//	  const tutti::PortChannel peer = ch.port(1 - ch.rank());
//	  peer.putWithSignal(/*dst=*/sizeof(int), /*src=*/0, sizeof(int));
//	  peer.wait();
//	}
func ExampleConnect() {
	gpu := must(cuda.Open(0))
	module := must(gpu.Load(ptx))
	defer module.Close()
	pass := must(module.Kernel("pass"))
	check(tutti.Local(context.Background(), 2, func(ctx context.Context, c *tutti.Comm) error {
		stream := must(gpu.NewStream())
		values := []int32{int32(100 + c.Rank()), 0}
		window := must(cuda.Alloc[int32](stream, len(values)))
		check(cuda.Copy(ctx, window, tutti.Of(values)))

		channels := must(cuda.Connect(ctx, c, window))
		check(stream.Launch(pass, cuda.Grid{Blocks: 1, Threads: 1}, channels))
		check(channels.Close())

		check(cuda.Copy(ctx, tutti.Of(values), window))
		fmt.Println(values)
		return errors.Join(cuda.Free(window), stream.Close())
	}))
	// Unordered output:
	// [100 101]
	// [101 100]
}

// Where windows are mapped, kernels need no proxy:
//
//	extern "C" __global__ void echo(tutti::Channels ch) {
//	  const tutti::MemoryChannel peer = ch.memory(1 - ch.rank());
//	  tutti::u64* words = ch.at<tutti::u64>(0);
//	  *peer.at<tutti::u64>(8) = words[0];
//	  peer.signal();
//	  if (!peer.wait()) return;
//	  peer.putPacket(/*offset=*/32, words[1], /*flag=*/1);
//	  peer.waitPacket(32, &words[2], 1);
//	}
func ExampleConnect_memoryChannel() {
	gpu := must(cuda.Open(0))
	module := must(gpu.Load(ptx))
	defer module.Close()
	echo := must(module.Kernel("echo"))
	check(tutti.Local(context.Background(), 2, func(ctx context.Context, c *tutti.Comm) error {
		stream := must(gpu.NewStream())
		words := []uint64{uint64(100 + c.Rank()), 0, 0}
		window := must(cuda.Alloc[uint64](stream, 6))
		check(cuda.Copy(ctx, window.Slice(0, 3), tutti.Of(words)))

		channels := must(cuda.Connect(ctx, c, window))
		check(stream.Launch(echo, cuda.Grid{Blocks: 1, Threads: 1}, channels))
		check(channels.Close())

		check(cuda.Copy(ctx, tutti.Of(words), window.Slice(0, 3)))
		fmt.Println(words)
		return errors.Join(cuda.Free(window), stream.Close())
	}))
	// Unordered output:
	// [100 101 100]
	// [101 100 101]
}

// The kernel is:
//
//	extern "C" __global__ void squares(tutti::Queue q) {
//	  for (tutti::u64 i = 1; i <= 3; i++) q.push({i, i * i});
//	}
func ExampleDevice_NewQueue() {
	gpu := must(cuda.Open(0))
	module := must(gpu.Load(ptx))
	defer module.Close()
	stream := must(gpu.NewStream())
	defer stream.Close()

	queue := must(gpu.NewQueue(512, func(a, b uint64) error {
		fmt.Println(a, b)
		return nil
	}))
	check(stream.Launch(must(module.Kernel("squares")), cuda.Grid{Blocks: 1, Threads: 1}, queue))
	check(queue.Close())
	// Output:
	// 1 1
	// 2 4
	// 3 9
}
