package launch

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"golang.org/x/term"
)

const (
	// maxLine is how much of an unfinished line is held back. Only a longer line can be cut by another rank's.
	maxLine = 16 << 20
	// promptDelay is how long an unfinished line is held back from a terminal, where it may be a question.
	promptDelay = 500 * time.Millisecond
)

// console is the launcher's standard output and error.
type console struct {
	stdout, stderr *outlet
	broken         chan struct{} // closed when the reader of either has gone
	breakOnce      sync.Once
	failed         atomic.Bool // a write has failed for another reason
	raw            atomic.Bool // the terminal does not return the carriage at a line feed

	mu   sync.Mutex
	last chan struct{} // closed when the latest notice is printed
}

func newConsole() *console {
	c := &console{broken: make(chan struct{}), last: make(chan struct{})}
	close(c.last)
	c.stdout = &outlet{console: c, file: os.Stdout, terminal: term.IsTerminal(syscall.Stdout)}
	c.stderr = &outlet{console: c, file: os.Stderr, terminal: term.IsTerminal(syscall.Stderr)}
	out, err1 := os.Stdout.Stat()
	err, err2 := os.Stderr.Stat()
	if err1 == nil && err2 == nil && os.SameFile(out, err) {
		c.stderr = c.stdout
	}
	return c
}

// say prints a notice of the launcher's own, after those before it. It does not wait for a reader that has paused.
func (c *console) say(format string, args ...any) {
	text := fmt.Appendf(nil, "tutti: "+format+"\n", args...)
	c.mu.Lock()
	defer c.mu.Unlock()
	before, printed := c.last, make(chan struct{})
	c.last = printed
	go func() {
		defer close(printed)
		<-before
		_, _ = (&stream{outlet: c.stderr, tail: new(tail)}).Write(text)
	}()
}

// said returns a channel that is closed when all notices so far are printed.
func (c *console) said() <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.last
}

func (c *console) hostStream(name string) *stream {
	return &stream{outlet: c.stderr, mark: "[" + name + "] ", tail: new(tail)}
}

// lostOutput reports whether some of the ranks' output could not be written.
func (c *console) lostOutput() bool { return c.failed.Load() }

// outlet is a file that several streams write lines to.
//
// mu guards the outlet and all its streams, and is held while the file is written. At most one stream has left a
// line open, and any other ends that line before it writes.
type outlet struct {
	console  *console
	file     *os.File
	terminal bool

	mu   sync.Mutex
	open *stream
	buf  []byte
}

func (o *outlet) write(p []byte) {
	if o.terminal && o.console.raw.Load() {
		p = bytes.ReplaceAll(p, []byte("\n"), []byte("\r\n"))
	}
	n, err := o.file.Write(p)
	for ; errors.Is(err, syscall.EAGAIN); n, err = o.file.Write(p) {
		p = p[n:]
		awaitFile(o.file, unix.POLLOUT)
	}
	switch {
	case errors.Is(err, syscall.EPIPE):
		o.console.breakOnce.Do(func() { close(o.console.broken) })
	case err != nil && !o.console.failed.Swap(true):
		fmt.Fprintf(os.Stderr, "tutti: output is being lost: %v\n", err)
	}
}

// awaitFile waits for a standard file to be ready. Any process that shares one can make it non-blocking at any
// time, as ssh and event loops do.
func awaitFile(file *os.File, event int16) {
	if raw, err := file.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			for err := error(unix.EINTR); err == unix.EINTR; {
				_, err = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: event}}, -1)
			}
		})
	}
}

// stream is what one process writes to one outlet. A carriage return ends a line as a line feed does, so that
// progress bars move, but it leaves the line open.
type stream struct {
	outlet *outlet
	mark   string // put before each line
	direct bool   // hold nothing back, and add nothing
	tail   *tail

	held   []byte // an unfinished line
	inLine bool   // the mark of the current line is out
	timer  *time.Timer
}

// Write always succeeds: the console deals with failures.
func (s *stream) Write(p []byte) (int, error) {
	s.tail.add(p)
	s.outlet.mu.Lock()
	defer s.outlet.mu.Unlock()
	end := bytes.LastIndexAny(p, "\r\n") + 1
	if s.direct || len(s.held)+len(p) > maxLine {
		end = len(p)
	}
	if end > 0 {
		s.emit(append(s.held, p[:end]...))
		s.held = nil
	}
	wasEmpty := len(s.held) == 0
	s.held = append(s.held, p[end:]...)
	if s.outlet.terminal && wasEmpty && len(s.held) > 0 {
		if s.timer == nil {
			s.timer = time.AfterFunc(promptDelay, func() { s.release("") })
		}
		s.timer.Reset(promptDelay)
	}
	return len(p), nil
}

// flush finishes the last line.
func (s *stream) flush() {
	if !s.direct {
		s.release("\n")
	}
}

// release prints what is held back, and then ending, if a line is unfinished.
func (s *stream) release(ending string) {
	s.outlet.mu.Lock()
	defer s.outlet.mu.Unlock()
	if len(s.held) > 0 || s.outlet.open == s && ending != "" {
		s.emit(append(s.held, ending...))
		s.held = nil
	}
}

// emit prints p, which is not empty, with its lines marked.
func (s *stream) emit(p []byte) {
	o := s.outlet
	out := o.buf[:0]
	if o.open != s {
		if o.open != nil {
			out = append(out, '\n')
		}
		s.inLine = false
	}
	// A line feed needs no mark where it only ends a line that a carriage return has left open.
	for returned := o.open == s; len(p) > 0; {
		end := bytes.IndexAny(p, "\r\n") + 1
		if end == 0 {
			end = len(p)
		}
		if !s.inLine && p[0] != '\r' && (p[0] != '\n' || !returned) {
			out = append(out, s.mark...)
		}
		out = append(out, p[:end]...)
		returned = p[end-1] == '\r'
		s.inLine = !returned && p[end-1] != '\n'
		p = p[end:]
	}
	if o.open = s; out[len(out)-1] == '\n' {
		o.open = nil
	}
	o.write(out)
	o.buf = out
}
