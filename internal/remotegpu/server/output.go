package server

import (
	"errors"
	"os"
	"runtime/debug"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/remotegpu/protocol"
)

// An output collects what is written to a worker's standard output and error, which is where the driver puts what
// kernels print and the assertions that they fail. It does that during a wait for the GPU, and does not say whose
// kernel it was. So the text goes to the client whose wait is answered next.
type output struct {
	stderr *os.File // the first, whose descriptor would be closed if it were collected

	mu    sync.Mutex
	pipes [2]int // their reading ends
	texts [2][]byte
}

// maxOutput is the most text of either kind that waits for a client. As in CUDA, the oldest gives way.
const maxOutput = 16 << 20

const pipeBytes = 1 << 20 // the most that a pipe holds

// captureOutput takes the process's standard output and error. The worker's own messages still go to the server's.
func captureOutput() (*output, error) {
	own, err := unix.FcntlInt(2, unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	o := &output{stderr: os.Stderr}
	os.Stderr = os.NewFile(uintptr(own), "stderr")
	if err := debug.SetCrashOutput(os.Stderr, debug.CrashOptions{}); err != nil {
		return nil, err
	}
	for i := range o.pipes {
		var ends [2]int
		if err := unix.Pipe(ends[:]); err != nil {
			return nil, err
		} else if err := errors.Join(unix.SetNonblock(ends[0], true), unix.Dup2(ends[1], 1+i), unix.Close(ends[1])); err != nil {
			return nil, err
		}
		o.pipes[i] = ends[0]
	}
	// A crash stops the reader below, and then writes all stacks to this pipe. So it drops text rather than wait.
	const setPipeSize = 1031 // Linux's F_SETPIPE_SZ; without it, less of a burst is kept
	_, _ = unix.FcntlInt(2, setPipeSize, pipeBytes)
	if err := unix.SetNonblock(2, true); err != nil {
		return nil, err
	}
	driver.UnbufferOutput()
	go func() {
		for { // so that the driver never waits for room
			o.wait(-1)
			o.mu.Lock()
			o.read()
			o.mu.Unlock()
		}
	}()
	return o, nil
}

// wait reports whether a pipe may have text, after at most so many milliseconds.
func (o *output) wait(milliseconds int) bool {
	n, err := unix.Poll([]unix.PollFd{{Fd: int32(o.pipes[0]), Events: unix.POLLIN}, {Fd: int32(o.pipes[1]), Events: unix.POLLIN}}, milliseconds)
	return n > 0 || err != nil
}

// read needs the lock.
func (o *output) read() {
	piece := make([]byte, 16<<10)
	for i, pipe := range o.pipes {
		for range pipeBytes / len(piece) {
			n, _ := unix.Read(pipe, piece)
			if n <= 0 {
				break
			}
			o.texts[i] = append(o.texts[i], piece[:n]...)
		}
		o.texts[i] = o.texts[i][max(len(o.texts[i])-maxOutput, 0):]
	}
}

// sendTo adds all that has been written so far to a client's batch.
func (o *output) sendTo(conn *protocol.Conn) {
	if o == nil {
		return
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.wait(0) {
		o.read()
	}
	for i, text := range o.texts {
		for piece := range slices.Chunk(text, protocol.MaxPayload) {
			conn.Add(0, &protocol.Printed{Error: i == 1, Text: piece}, nil)
		}
	}
	o.texts = [2][]byte{}
}
