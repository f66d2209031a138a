// Fashion trains a small network on Fashion-MNIST, with each batch shared among the ranks.
//
//	tutti run -n 2 -- fashion
//	tutti run -n 3 --elastic 2 -- fashion                        # the survivors go on, and the lost are replaced
//	tutti run -n 3 --restarts 2 -- fashion -checkpoint weights   # all resume from the file
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"

	"github.com/tutti/tutti/elastic"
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

// run joins the job and trains. At SIGTERM it leaves after the step.
func run(ctx context.Context, t *trainer) error {
	// Any rank may be the first to survive, so each one looks.
	if err := t.resume(); err != nil {
		return err
	}
	job, err := elastic.Join(ctx, &t.state)
	if err != nil {
		return err
	}
	told, stop := signal.NotifyContext(ctx, syscall.SIGTERM)
	defer stop()
	defer context.AfterFunc(told, job.Leave)()
	return errors.Join(t.work(ctx, job), job.Close())
}
