//go:build linux

package main

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"slices"
	"sync/atomic"
	"syscall"

	"github.com/tutti/tutti/internal/bench"
	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/kv/optimizer"
	"github.com/tutti/tutti/internal/machine"
	"github.com/tutti/tutti/internal/shared"
)

// kvBare is the floor of a small replicated push-and-pull: three processes that copy, step and yield, and do nothing else.
var kvBare = &peer{
	name: "kv-bare",
	only: func(o order) bool { return o.operation == "push_pull" && o.size < leastLargeValue },
	commands: func(r *run, _ int, _ []int, socket string) ([]*exec.Cmd, error) {
		return []*exec.Cmd{command([]string{r.self, "kv-bare", "worker", socket})}, nil
	},
}

// A mailbox holds the latest message of one process to another.
type mailbox struct {
	number atomic.Int64
	_      [120]byte
	data   [leastLargeValue / 4]float32
}

func (m *mailbox) send(number int64, data []float32) {
	copy(m.data[:], data)
	m.number.Store(number)
}

func (m *mailbox) await(number int64) {
	for m.number.Load() < number {
		machine.Yield()
	}
}

type mailboxes struct{ push, change, ack, answer mailbox }

type kvBareCommand struct {
	Role   string `arg:"" enum:"worker,primary,backup"`
	Socket string `arg:"" optional:""`

	*mailboxes `kong:"-"`
	calls      int64
}

func (c *kvBareCommand) Run() error {
	if c.Role == "worker" {
		return c.work()
	}
	mem, err := shared.Map(3)
	if err != nil {
		return err
	}
	c.mailboxes = &buffer.As[mailboxes](mem)[0]
	for {
		var length, calls int
		if _, err := fmt.Scanln(&length, &calls); err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
		c.serve(make([]float32, length), calls)
	}
}

func (c *kvBareCommand) serve(value []float32, calls int) {
	step := optimizer.NewStep[float32](optimizer.New(optimizer.SGD, 1), 1, 1)
	runs := []optimizer.Run[float32]{{Value: value, Gradient: c.push.data[:len(value)]}}
	for range calls {
		if c.calls++; c.Role == "backup" {
			c.change.await(c.calls)
			runs[0].Gradient = c.change.data[:len(value)]
			step.Apply(runs...)
			c.ack.send(c.calls, nil)
			continue
		}
		c.push.await(c.calls)
		c.change.send(c.calls, runs[0].Gradient)
		step.Apply(runs...)
		copy(c.answer.data[:], value)
		c.ack.await(c.calls)
		c.answer.send(c.calls, nil)
	}
}

// work starts the two servers, which sleep on their input between orders, and end with it.
func (c *kvBareCommand) work() (err error) {
	file, err := shared.Create(len(buffer.Raw(make([]mailboxes, 1))), false)
	if err != nil {
		return err
	}
	c.mailboxes = &buffer.As[mailboxes](file.Mem)[0]
	memory := os.NewFile(uintptr(file.FD), "mailboxes")
	defer memory.Close()
	var inputs []io.Writer
	for _, role := range []string{"primary", "backup"} {
		server := exec.Command("/proc/self/exe", "kv-bare", role)
		server.ExtraFiles, server.Stderr = []*os.File{memory}, os.Stderr
		server.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL} // or it might spin for ever
		input, failure := server.StdinPipe()
		if failure == nil {
			failure = server.Start()
		}
		if failure != nil {
			return failure
		}
		defer func() { err = errors.Join(err, input.Close(), server.Wait()) }()
		inputs = append(inputs, input)
	}
	conn, err := net.Dial("unix", c.Socket)
	if err != nil {
		return err
	}
	defer conn.Close()
	return serve(conn, func(o order) (bench.Batch, error) {
		value, ones := make([]float32, o.size/4), slices.Repeat([]float32{1}, int(o.size/4))
		if _, err := fmt.Fprintln(io.MultiWriter(inputs...), len(value), 2*o.calls); err != nil {
			return bench.Batch{}, err
		}
		b, err := warmAndTime(o.calls, func() error {
			c.calls++
			c.push.send(c.calls, ones)
			c.answer.await(c.calls)
			copy(value, c.answer.data[:])
			return nil
		})
		b.Wrong = countOther(value, -2*o.calls)
		return b, err
	})
}
