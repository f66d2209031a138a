package launch

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"

	"github.com/tutti/tutti/internal/launch/agent"
)

const (
	// hangUpLimit is how long an agent, or the ssh that leads to it, gets to end once the launcher has hung up.
	hangUpLimit = 2 * time.Second
	// maxChatter bounds what login scripts may print.
	maxChatter = 1 << 20
)

// node is the launcher's end of one agent.
type node struct {
	place
	proxied   bool            // its ssh waits for its turn
	again     bool            // it takes the place of one that was lost
	ctx       context.Context // ends with hangUp
	hangUp    context.CancelFunc
	process   *os.Process
	to, from  *os.File
	exited    chan struct{}
	exitError error   // of the process, once exited is closed
	stderr    *stream // what ssh and the agent complain of

	conn    *agent.Conn // set by connect
	ready   agent.Ready
	servers []string // the variable that names them, if there are any
}

// startNode starts the process that is the agent, or leads to it. The end of ctx hangs up on it.
func startNode(ctx context.Context, p place, cmd *exec.Cmd, stderr *stream) (*node, error) {
	n := &node{place: p, stderr: stderr, exited: make(chan struct{})}
	stdin, to, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer stdin.Close()
	from, stdout, err := os.Pipe()
	if err != nil {
		to.Close()
		return nil, err
	}
	defer stdout.Close()
	n.to, n.from = to, from
	// A shared ssh connection outlives the ssh that opened it, and may keep its standard error.
	cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.WaitDelay = stdin, stdout, stderr, 100*time.Millisecond
	if err := cmd.Start(); err != nil {
		return nil, errors.Join(err, to.Close(), from.Close())
	}
	n.process = cmd.Process
	n.ctx, n.hangUp = context.WithCancel(ctx)
	context.AfterFunc(n.ctx, func() { to.Close() })
	go func() {
		n.exitError = cmd.Wait()
		stderr.flush()
		close(n.exited)
	}()
	return n, nil
}

// localAgent returns the command for this host's agent. In a session of its own, it is out of reach of what is
// sent to the launcher's process group, and its ranks can read the terminal without being in its foreground.
func localAgent(self string) *exec.Cmd {
	cmd := exec.Command(self, "agent")
	cmd.ExtraFiles = []*os.File{os.Stdin}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	return cmd
}

// connect waits for the agent, and returns its platform. A remote login may be silent for limit at a time.
func (n *node) connect(env []string, limit time.Duration) (platform string, err error) {
	login := &impatientReader{file: n.from}
	from := bufio.NewReader(login)
	if n.proxied {
		defer takeTurn(n.ctx, n.to)()
	}
	if n.remote {
		login.limit = limit
		if err = bootstrap(from, n.to, env); errors.Is(err, os.ErrDeadlineExceeded) {
			n.abandon()
			err = fmt.Errorf("its login has not finished in %v; see whether ssh %s true returns, and what the shell's start-up files do", limit, n.host.Name)
		}
		login.limit = 0
	} else {
		_, err = awaitLine(from, agent.Greeting)
	}
	if err != nil {
		return "", err
	}
	n.conn = agent.NewConn(from, n.to)
	context.AfterFunc(n.ctx, func() { n.conn.Close(n.ctx.Err()) })
	hello, err := agent.Expect[agent.Hello](n.conn)
	return hello.Platform, err
}

// impatientReader gives each read a time limit, if it has one.
type impatientReader struct {
	file  *os.File
	limit time.Duration
}

func (r *impatientReader) Read(p []byte) (int, error) {
	if r.limit > 0 {
		_ = r.file.SetReadDeadline(time.Now().Add(r.limit))
		defer r.file.SetReadDeadline(time.Time{})
	}
	return r.file.Read(p)
}

// awaitLine skips to a line that begins with one of the given words, and returns it.
func awaitLine(from *bufio.Reader, words ...string) (string, error) {
	for skipped := 0; skipped < maxChatter; {
		line, err := from.ReadSlice('\n')
		if err != nil && err != bufio.ErrBufferFull {
			return "", err
		}
		for _, word := range words {
			if strings.HasPrefix(string(line), word) {
				return strings.TrimSpace(string(line)), nil
			}
		}
		skipped += len(line)
	}
	return "", errors.New("its login scripts print without end")
}

// explain improves on the error of a broken stream, with the last words of the process at its other end.
func (n *node) explain(err error) error {
	if !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF) && !errors.Is(err, syscall.EPIPE) {
		return err
	}
	select {
	case <-n.exited:
	case <-time.After(hangUpLimit):
		return errors.New("the connection closed")
	}
	if lines := n.stderr.tail.lines(); len(lines) > 0 {
		return errors.New(lines[len(lines)-1])
	}
	return fmt.Errorf("its agent ended: %w", cmp.Or(n.exitError, err))
}

// abandon kills a node's ssh, which its agent takes as a hang-up. A local agent is left to finish its killing.
func (n *node) abandon() {
	if n.remote {
		_ = n.process.Kill()
	}
}

// close hangs up on a node, and waits for its process.
func (n *node) close() {
	n.hangUp()
	limit, cancel := context.WithTimeout(context.Background(), hangUpLimit)
	defer cancel()
	n.await(limit)
}

// await waits for the process of a node that was hung up on.
func (n *node) await(limit context.Context) {
	select {
	case <-n.exited:
	case <-limit.Done():
		n.abandon()
	}
	n.from.Close()
}
