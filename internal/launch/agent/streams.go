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
func (f *family) openFiles(rank Rank) (files []*os.File, err error) {
	var stdin *os.File
	switch rank.Stdin {
	case Terminal:
		if f.input, stdin, err = pty.Open(); err != nil {
			return nil, err
		}
		f.terminal = true
		f.resize(rank.Window)
		f.relay(f.input, Output{Rank: rank.Rank})
		return []*os.File{stdin, stdin, stdin}, nil
	case Forwarded:
		stdin, f.input, err = os.Pipe()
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
		f.relay(r, Output{Rank: rank.Rank, Restart: rank.Restart, Stderr: stderr})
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
func (f *family) relay(file *os.File, output Output) {
	f.outputs.Store(file, true)
	f.relays.Go(func() {
		if f.elastic { // which may start any number of processes
			defer f.outputs.Delete(file)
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
			if err != nil && !f.elastic {
				return
			}
			select {
			case f.unprinted <- struct{}{}:
				f.conn.Send(output)
			case <-f.conn.ctx.Done():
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
func (f *family) drain() {
	for file := range f.outputs.Range {
		_ = file.(*os.File).SetReadDeadline(time.Now().Add(drainLimit))
	}
	f.relays.Wait()
}

// feed passes input on. Once the rank has closed its end, nothing is acknowledged, so the launcher reads no more.
func (f *family) feed(data []byte) {
	if len(data) == 0 {
		if !f.terminal {
			f.input.Close()
		}
	} else if _, err := f.input.Write(data); err == nil {
		f.conn.Send(Taken{})
	}
}

func (f *family) resize(window Window) {
	if f.terminal {
		_ = pty.Setsize(f.input, &pty.Winsize{Rows: window.Rows, Cols: window.Columns})
	}
}
