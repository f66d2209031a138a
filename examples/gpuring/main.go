// Command gpuring runs an all-gather inside a kernel of its own, through port channels.
//
//	tutti run -n 4 -- gpuring
package main

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"log"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/cuda"
)

// Elsewhere: nvcc --ptx -arch=compute_70 -I TUTTI/cuda ring.cu
//
//go:generate ../../scripts/ptx ring.cu
//go:embed ring.ptx
var ptx []byte

const count = 1 << 20 // elements from each rank

func main() {
	log.SetFlags(0)
	ctx := context.Background()
	c, err := tutti.Join(ctx)
	if err != nil {
		log.Fatal(err)
	}
	if err := run(ctx, c); err != nil {
		log.Fatal(err)
	}
	if err := c.Close(); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, c *tutti.Comm) error {
	stream, ring, err := open(c.LocalRank())
	if err != nil {
		return err
	}
	window, err := cuda.Alloc[int32](stream, c.Size()*count)
	if err != nil {
		return err
	}
	channels, err := cuda.Connect(ctx, c, window)
	if err != nil {
		return err
	}
	if err := stream.Launch(ring, cuda.Grid{Blocks: 1, Threads: 1024}, channels, int32(count)); err != nil {
		return err
	}
	got := make([]int32, window.Len())
	if err := cuda.Copy(ctx, tutti.Of(got), window); err != nil {
		return err
	}
	for i, x := range got {
		if int(x) != i {
			return fmt.Errorf("element %d is %d", i, x)
		}
	}
	fmt.Printf("rank %d holds the blocks of all %d ranks\n", c.Rank(), c.Size())
	return errors.Join(channels.Close(), cuda.Free(window), stream.Close())
}

// open gives the ranks of a host its GPUs in turn.
func open(localRank int) (*cuda.Stream, *cuda.Kernel, error) {
	gpus, err := cuda.Count()
	if err != nil {
		return nil, nil, err
	}
	gpu, err := cuda.Open(localRank % gpus)
	if err != nil {
		return nil, nil, err
	}
	module, err := gpu.Load(ptx)
	if err != nil {
		return nil, nil, err
	}
	ring, err := module.Kernel("ring")
	if err != nil {
		return nil, nil, err
	}
	stream, err := gpu.NewStream()
	return stream, ring, err
}
