// Store counts in a store, and prints the result. Rank 0 waits for a line of input halfway, after a checkpoint
// and one more step. The argument "die" has rank 1 die there, "wait" has it wait there for a file named go,
// "async" sets the mode, and "unsaved" leaves the checkpoint out.
package main

import (
	"bufio"
	"context"
	"fmt"
	"log"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/kvstore"
)

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	ctx := context.Background()
	c, err := tutti.Join(ctx)
	must(err)
	config := kvstore.Config{Optimizer: kvstore.SGD(1), Checkpoints: "saved"}
	if slices.Contains(os.Args, "async") {
		config.Mode = kvstore.Async
	}
	if slices.Contains(os.Args, "unsaved") {
		config.Checkpoints = ""
	}
	st, err := kvstore.Open(ctx, c, config)
	must(err)
	value := make([]float32, 200_000)
	must(st.Init(ctx, "w", tutti.Of(value)))
	first, err := st.Step("w")
	must(err)
	for step := first + 1; step <= 4; step++ {
		must(st.PushPull(ctx, "w", tutti.Of(value), tutti.Of(slices.Repeat([]float32{-1}, len(value)))))
		switch {
		case step == 1 && config.Checkpoints != "":
			must(st.Checkpoint(ctx))
		case step == 2 && c.Rank() == 1 && slices.Contains(os.Args, "die"):
			must(syscall.Kill(os.Getpid(), syscall.SIGKILL))
		case step == 2 && c.Rank() == 1 && slices.Contains(os.Args, "wait"):
			for _, err := os.Stat("go"); err != nil; _, err = os.Stat("go") {
				time.Sleep(10 * time.Millisecond)
			}
		case step == 2 && c.Rank() == 0 && first == 0:
			fmt.Println("halfway", os.Getenv("TUTTI_TOKEN"))
			bufio.NewReader(os.Stdin).ReadString('\n')
		}
	}
	fmt.Println(slices.Min(value), "to", slices.Max(value), "lost", len(st.Lost()))
	must(st.Close())
	c.Close()
}
