package agent

import (
	"bytes"
	"errors"
	"os"
	"time"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"
)

// drainLimit ends the wait for a pipe that a process outside the job has come to hold.
const drainLimit = time.Second

// openFiles returns a rank's three standard files, and starts to relay what is written to them.
func (t *processTree) openFiles(rank Rank) (files []*os.File, err error) {
	var stdin *os.File
	switch rank.Stdin {
	case Terminal:
		if t.input, stdin, err = pty.Open(); err != nil {
			return nil, err
		}
		t.terminal = true
		t.resize(rank.Window)
		t.relay(t.input, Output{Rank: rank.Rank})
		return []*os.File{stdin, stdin, stdin}, nil
	case Forwarded:
		stdin, t.input, err = os.Pipe()
	case Inherited:
		stdin = os.NewFile(inheritedInput, "stdin")
	default:
		stdin, err = noInput()
	}
	if err != nil {
		return nil, err
	}
	files = append(files, stdin)
	for _, stderr := range []bool{false, true} {
		r, w, err := os.Pipe()
		if err != nil {
			return files, err
		}
		t.relay(r, Output{Rank: rank.Rank, Restart: rank.Restart, Stderr: stderr})
		files = append(files, w)
	}
	return files, nil
}

// noInput opens a file that is at its end: /dev/null or, in a bare chroot, a pipe without a writer.
func noInput() (*os.File, error) {
	if null, err := os.Open(os.DevNull); err == nil {
		return null, nil
	}
	r, w, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	return r, w.Close()
}

// relay sends what it reads from a file as copies of the given message, in the background.
func (t *processTree) relay(file *os.File, output Output) {
	t.outputs.Store(file, true)
	t.relays.Go(func() {
		if t.elastic { // which may start any number of processes
			defer t.outputs.Delete(file)
			defer file.Close()
		}
		buf := make([]byte, 64<<10)
		for {
			n, err := file.Read(buf)
			if errors.Is(err, os.ErrDeadlineExceeded) && readable(file) {
				_ = file.SetReadDeadline(time.Now().Add(drainLimit))
				continue
			}
			output.Data = bytes.Clone(buf[:n])
			if err != nil && !t.elastic {
				return
			}
			select {
			case t.unprinted <- struct{}{}:
				t.conn.Send(output)
			case <-t.conn.ctx.Done():
				return
			}
			if err != nil {
				return
			}
		}
	})
}

// readable reports whether a read would return at once.
func readable(file *os.File) (ready bool) {
	if raw, err := file.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			ready = n > 0 || err == unix.EINTR
		})
	}
	return ready
}

// drain waits until all output is on its way.
func (t *processTree) drain() {
	for file := range t.outputs.Range {
		_ = file.(*os.File).SetReadDeadline(time.Now().Add(drainLimit))
	}
	t.relays.Wait()
}

// feed passes input on. Once the rank has closed its end, nothing is acknowledged, so the launcher reads no more.
func (t *processTree) feed(data []byte) {
	if len(data) == 0 {
		if !t.terminal {
			t.input.Close()
		}
	} else if _, err := t.input.Write(data); err == nil {
		t.conn.Send(InputAck{})
	}
}

func (t *processTree) resize(window Window) {
	if t.terminal {
		_ = pty.Setsize(t.input, &pty.Winsize{Rows: window.Rows, Cols: window.Columns})
	}
}
