// Command member is a rank of an elastic job. It takes steps until its folder has a file named finish, and admits
// newcomers unless that has one named closed. It prints its pid and the job's size whenever its communicator changes. On
// SIGTERM it leaves at the end of a step, and on SIGUSR1 it fails.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/tutti/tutti"
)

func main() {
	ctx := context.Background()
	comm, err := tutti.Join(ctx)
	check(err)
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGTERM, syscall.SIGUSR1)
	for printed := (*tutti.Comm)(nil); ; time.Sleep(10 * time.Millisecond) {
		if comm != printed {
			printed = comm
			fmt.Println(os.Getpid(), "of", comm.Size())
		}
		select {
		case sig := <-signals:
			if sig == syscall.SIGUSR1 {
				log.Fatal("the program's own error")
			}
			fmt.Println("left")
			_ = comm.Close() // others may have left first
			os.Exit(143)
		default:
		}
		next, finished, err := step(ctx, comm)
		if _, lost := errors.AsType[*tutti.PeerError](err); lost {
			next, err = comm.Shrink(ctx)
		}
		if check(err); finished {
			fmt.Println("finished")
			_ = comm.Close() // likewise
			return
		}
		comm = next
	}
}

func step(ctx context.Context, comm *tutti.Comm) (next *tutti.Comm, finished bool, err error) {
	files := []int32{exists("finish"), exists("closed")}
	if err := comm.AllReduce(ctx, tutti.Of(files), tutti.Of(files), tutti.Max); err != nil {
		return nil, false, err
	}
	if files[0] == 0 && files[1] == 0 {
		comm, err = comm.Grow(ctx)
	}
	return comm, files[0] == 1, err
}

func exists(name string) int32 {
	if _, err := os.Stat(name); err != nil {
		return 0
	}
	return 1
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
