// Fashion trains a small network on Fashion-MNIST, with each batch shared among the ranks.
//
//	tutti run -n 2 -- fashion
//	tutti run -n 3 --keep-going -- fashion                       # the survivors go on
//	tutti run -n 3 --restarts 2 -- fashion -checkpoint weights   # all resume from the file
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/examples/internal/dataset"
)

func main() { os.Exit(command(os.Args[1:], os.Stdout)) }

// command runs the program, and returns its exit code.
func command(args []string, out io.Writer) int {
	flags := flag.NewFlagSet("fashion", flag.ExitOnError)
	data := flags.String("data", dataset.DefaultDir, "the `folder` of the four Fashion-MNIST files, gzipped or not")
	epochs := flags.Uint("epochs", 2, "how many times to go through the training set")
	checkpoint := flags.String("checkpoint", "", "a `file` to save the training in, and to resume it from")
	flags.Parse(args)
	if flags.NArg() > 0 || *epochs < 1 || *epochs > 1000 {
		fmt.Fprintln(os.Stderr, "fashion takes only these flags, and 1 to 1000 epochs:")
		flags.PrintDefaults()
		return 2
	}

	t := &trainer{out: out, epochs: int(*epochs), checkpoint: *checkpoint}
	var err error
	if t.train, t.test, err = dataset.Load(*data); err == nil {
		err = run(context.Background(), t)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "fashion:", err)
		return 1
	}
	return 0
}

// run joins the job and trains. Whenever a rank is lost, it goes on with the others.
func run(ctx context.Context, t *trainer) error {
	comm, err := tutti.Join(ctx)
	if err != nil {
		return err
	}
	// Any rank may become rank 0 before it has heard from the first one, so each one looks.
	if err = t.resume(comm.Rank() == 0); err == nil {
		err = t.work(ctx, comm)
	}
	for {
		lost, ok := errors.AsType[*tutti.PeerError](err)
		if !ok {
			break
		}
		survivors, shrinkErr := comm.Shrink(ctx)
		if shrinkErr != nil {
			err = errors.Join(err, shrinkErr)
			break
		}
		comm.Close()
		comm = survivors
		if comm.Rank() == 0 {
			fmt.Fprintf(t.out, "lost rank %d at step %d; going on with %d\n", lost.Rank, t.Step, comm.Size())
		}
		err = t.work(ctx, comm)
	}
	if err != nil {
		comm.Abort(err) // tells the other ranks why
		comm.Close()
		return err
	}
	return comm.Close()
}
