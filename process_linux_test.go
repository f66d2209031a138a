package tutti_test

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/tutti/tutti"
)

// A process is a rank with a process of its own. Its marks let ranks wait for each other without a communicator.
type process struct {
	*tutti.Comm
	ctx context.Context
	dir string
}

// onProcesses runs the test again in n processes, which join a job with some settings and call fn. A process
// exits when fn returns, and closes nothing by itself.
func onProcesses(t *testing.T, n int, settings []string, fn func(ctx context.Context, p process) error) {
	const variable = "TEST_FOLDER_OF_RANKS"
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	if dir := os.Getenv(variable); dir != "" {
		c, err := tutti.Join(ctx)
		if err == nil {
			err = fn(ctx, process{c, ctx, dir})
		}
		if err != nil {
			fmt.Println(err)
			os.Exit(1)
		}
		os.Exit(0)
	}

	var pattern []string
	for name := range strings.SplitSeq(t.Name(), "/") {
		pattern = append(pattern, "^"+regexp.QuoteMeta(name)+"$")
	}
	parent, addr := process{dir: t.TempDir()}, freeAddress(t)
	err := together(n, func(rank int) error {
		var out bytes.Buffer
		cmd := exec.CommandContext(ctx, os.Args[0], "-test.run="+strings.Join(pattern, "/"))
		cmd.Env = append(os.Environ(), variable+"="+parent.dir, fmt.Sprint("RANK=", rank), fmt.Sprint("WORLD_SIZE=", n),
			"TUTTI_ADDR="+addr, "TUTTI_TOKEN="+parent.dir)
		cmd.Env, cmd.Stdout, cmd.Stderr = append(cmd.Env, settings...), &out, &out
		err := cmd.Start()
		if err == nil {
			parent.mark(fmt.Sprint("pid", rank), cmd.Process.Pid)
			err = cmd.Wait()
		}
		if parent.mark(fmt.Sprint("exit", rank), 0); err != nil {
			cancel()
			return fmt.Errorf("rank %d: %w: %s", rank, err, &out)
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
}

// freeAddress returns one on the loopback interface, whose port no outgoing connection is given.
func freeAddress(t *testing.T) string {
	for range 1000 {
		addr := fmt.Sprintf("127.0.0.1:%d", 10000+(os.Getpid()*100+int(addressesTried.Add(1)))%10000)
		if l, err := net.Listen("tcp", addr); err == nil {
			l.Close()
			return addr
		}
	}
	t.Fatal("no port is free")
	return ""
}

var addressesTried atomic.Int64

func (p process) mark(name string, value int) {
	if err := os.Symlink(strconv.Itoa(value), filepath.Join(p.dir, name)); err != nil {
		panic(err)
	}
}

func (p process) marked(name string) bool {
	_, err := os.Readlink(filepath.Join(p.dir, name))
	return err == nil
}

// await returns the value of a mark, once some process has made it.
func (p process) await(name string) int {
	p.until("the mark "+name, func() bool { return p.marked(name) })
	text, _ := os.Readlink(filepath.Join(p.dir, name))
	value, _ := strconv.Atoi(text)
	return value
}

func (p process) until(what string, happened func() bool) {
	for ; !happened(); time.Sleep(time.Millisecond) {
		if p.ctx.Err() != nil {
			panic("waited in vain for " + what)
		}
	}
}

// awaitExit returns when a rank has exited, and the news has most likely spread.
func (p process) awaitExit(rank int) {
	p.await(fmt.Sprint("exit", rank))
	time.Sleep(400 * time.Millisecond)
}

// freeze stops a rank, and returns when it stands still.
func (p process) freeze(rank int) {
	pid := p.await(fmt.Sprint("pid", rank))
	_ = syscall.Kill(pid, syscall.SIGSTOP)
	p.until("a rank to stop", func() bool {
		stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
		return bytes.Contains(stat, []byte(") T "))
	})
}

func (p process) thaw(rank int) { _ = syscall.Kill(p.await(fmt.Sprint("pid", rank)), syscall.SIGCONT) }
