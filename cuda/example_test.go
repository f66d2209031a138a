package cuda_test

import (
	"context"
	"fmt"
	"log"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/cuda"
)

// Two ranks sum a buffer on one GPU. This needs a GPU, so it has no output for go test to check.
func Example() {
	gpu, err := cuda.Open(0)
	if err != nil {
		log.Fatal(err)
	}
	err = tutti.Local(context.Background(), 2, func(ctx context.Context, c *tutti.Comm) error {
		stream, err := gpu.NewStream()
		if err != nil {
			return err
		}
		defer stream.Close()
		values := []float32{1, float32(c.Rank())}
		buf, err := cuda.Alloc[float32](stream, len(values))
		if err != nil {
			return err
		}
		defer cuda.Free(buf)
		if err := cuda.Copy(ctx, buf, tutti.Of(values)); err != nil {
			return err
		}
		if err := c.AllReduce(ctx, buf, buf, tutti.Sum); err != nil {
			return err
		}
		if err := cuda.Copy(ctx, tutti.Of(values), buf); err != nil { // waits for the stream
			return err
		}
		fmt.Println(values)
		return nil
	})
	if err != nil {
		log.Fatal(err)
	}
}
