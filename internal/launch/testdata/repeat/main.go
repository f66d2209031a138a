// Command repeat is a rank that meets the others at a barrier, and then all-reduces 16 MiB a given number of times.
package main

import (
	"context"
	"flag"
	"log"

	"github.com/tutti/tutti"
)

func main() {
	calls := flag.Int("calls", 0, "how many all-reduces follow the barrier")
	flag.Parse()
	ctx := context.Background()
	comm, err := tutti.Join(ctx)
	check(err)
	check(comm.Barrier(ctx))
	for range *calls {
		data := tutti.Of(make([]float32, 4<<20))
		check(comm.AllReduce(ctx, data, data, tutti.Sum))
	}
	check(comm.Close())
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
