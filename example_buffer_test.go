package tutti_test

import (
	"context"
	"fmt"

	"github.com/tutti/tutti"
)

func ExampleOf() {
	b := tutti.Of(make([]float32, 6))
	fmt.Println(b.Len(), b.Type())
	// Output: 6 float32
}

// Another library's tensor often comes as bytes.
func ExampleOfBytes() {
	b := tutti.OfBytes(make([]byte, 24), tutti.TypeOf[tutti.BFloat16]())
	fmt.Println(b.Len(), b.Type())
	// Output: 12 bfloat16
}

func ExampleTypeOf() {
	fmt.Println(tutti.TypeOf[float32](), tutti.TypeOf[int]())
	// Output: float32 int64
}

func ExampleBuffer_Slice() {
	show(func(ctx context.Context, c *tutti.Comm) (any, error) {
		s := []int{1, 1, 1}
		tail := tutti.Of(s).Slice(1, 3)
		return s, c.AllReduce(ctx, tail, tail, tutti.Sum)
	})
	// Output: [1 3 3] [1 3 3] [1 3 3]
}

func ExampleAlloc() {
	show(func(ctx context.Context, c *tutti.Comm) (any, error) {
		grad, err := tutti.Alloc[float32](c, 1<<20)
		if err != nil {
			return nil, err
		}
		defer c.Free(tutti.Of(grad))
		grad[0] = 2
		err = c.AllReduce(ctx, tutti.Of(grad), tutti.Of(grad), tutti.Sum)
		return grad[0], err
	})
	// Output: 6 6 6
}

func ExampleComm_Free() {
	show(func(_ context.Context, c *tutti.Comm) (any, error) {
		grad, err := tutti.Alloc[float32](c, 1024)
		if err != nil {
			return nil, err
		}
		partRefused := c.Free(tutti.Of(grad[512:])) != nil
		return partRefused, c.Free(tutti.Of(grad))
	})
	// Output: true true true
}

func ExampleNewBFloat16() {
	fmt.Println(tutti.NewBFloat16(3.14159).Float32())
	// Output: 3.140625
}

func ExampleNewFloat16() {
	fmt.Println(tutti.NewFloat16(2049).Float32(), tutti.NewFloat16(1e5))
	// Output: 2048 +Inf
}
