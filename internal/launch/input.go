package launch

import (
	"context"
	"errors"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"github.com/tutti/tutti/internal/launch/agent"
)

// reader returns the rank that reads standard input.
func (l *launcher) reader() int {
	if l.Debug != nil {
		return *l.Debug
	}
	return 0
}

// stdinFor says how standard input gets to the reader, if it is in this place.
func (l *launcher) stdinFor(p place) agent.Stdin {
	switch {
	case l.Debug != nil && term.IsTerminal(syscall.Stdin):
		return agent.Terminal
	case p.remote:
		return agent.Forwarded
	default:
		return agent.Inherited
	}
}

func windowSize() agent.Window {
	columns, rows, _ := term.GetSize(syscall.Stdin)
	return agent.Window{Rows: uint16(rows), Columns: uint16(columns)}
}

// makeRaw has the terminal pass on each key as it is, Ctrl-C included, until restore is called.
func (c *console) makeRaw() (restore func()) {
	state, err := term.MakeRaw(syscall.Stdin)
	if err != nil {
		return func() {}
	}
	c.raw.Store(true)
	return func() {
		_ = term.Restore(syscall.Stdin, state)
		c.raw.Store(false)
	}
}

// noteTerminal returns a function that undoes any change to the terminal from now on, such as that of an ssh
// which is killed while it asks for a password.
func noteTerminal() (restore func()) {
	before, err := term.GetState(syscall.Stdin)
	return func() {
		if now, _ := term.GetState(syscall.Stdin); err == nil && now != nil && *now != *before && inForeground() {
			_ = term.Restore(syscall.Stdin, before)
		}
	}
}

// inForeground reports whether this process can use the terminal without being stopped for it.
func inForeground() bool {
	group, err := unix.IoctlGetInt(syscall.Stdin, unix.TIOCGPGRP)
	return err != nil || group == unix.Getpgrp()
}

// input reads standard input for a rank that cannot inherit it. It reads nothing until it is first needed.
type input struct {
	start  sync.Once
	chunks chan []byte // closed at the end
}

func newInput() *input { return &input{chunks: make(chan []byte)} }

// forward sends the input to an agent. It waits for each piece to be acknowledged, so orders never queue behind it.
func (in *input) forward(ctx context.Context, conn *agent.Conn, acks <-chan struct{}) {
	in.start.Do(func() { go in.read() })
	for {
		select {
		case chunk := <-in.chunks:
			if conn.Send(agent.Input{Data: chunk}); chunk == nil {
				return
			}
		case <-ctx.Done():
			return
		}
		select {
		case <-acks:
		case <-ctx.Done():
			return
		}
	}
}

func (in *input) read() {
	defer close(in.chunks)
	for {
		awaitForeground()
		chunk := make([]byte, chunkSize)
		n, err := os.Stdin.Read(chunk)
		if errors.Is(err, syscall.EAGAIN) {
			awaitFile(os.Stdin, unix.POLLIN)
			continue
		} else if err != nil {
			return
		}
		in.chunks <- chunk[:n]
	}
}

// awaitForeground waits until a terminal has input for this process.
func awaitForeground() {
	for term.IsTerminal(syscall.Stdin) {
		if awaitFile(os.Stdin, unix.POLLIN); inForeground() {
			return
		}
		time.Sleep(100 * time.Millisecond)
	}
}
