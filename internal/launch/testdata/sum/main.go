// Command sum is a rank for the launchers' tests. It adds up the numbers 1 to N, one from each rank, and prints the
// result and its arguments. With "forever" as the only argument it then goes on until a call fails.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"slices"

	"github.com/tutti/tutti"
)

func main() {
	ctx := context.Background()
	comm, err := tutti.Join(ctx)
	if err != nil {
		log.Fatal(err)
	}
	src := slices.Repeat([]int32{int32(comm.Rank() + 1)}, 100_000)
	dst := make([]int32, len(src))
	sum := func() {
		if err := comm.AllReduce(ctx, tutti.Of(dst), tutti.Of(src), tutti.Sum); err != nil {
			log.Fatal(err)
		}
	}
	sum()
	fmt.Printf("rank %d of %d: %v %q\n", comm.Rank(), comm.Size(), slices.Compact(slices.Clone(dst)), os.Args[1:])
	for slices.Equal(os.Args[1:], []string{"forever"}) {
		sum()
	}
	if err := comm.Close(); err != nil {
		log.Fatal(err)
	}
}
