package kvstore_test

import (
	"fmt"
	"os"
	"regexp"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/bridge"
	"github.com/tutti/tutti/internal/kv/kvtest"
	"github.com/tutti/tutti/kvstore"
)

// replicas returns an asynchronous job on two processes that are each other's backups.
func replicas(t *testing.T, workers int, timeout time.Duration) *job {
	config := kvstore.Config{Mode: kvstore.Async, Optimizer: kvstore.SGD(1), Replicas: 2}
	return &job{workers: workers, config: config, servers: kvtest.Spawn(t, 2, *command), options: []tutti.Option{tutti.WithTimeout(timeout)}}
}

func TestWorkersThatMakeNoCallVoteToo(t *testing.T) {
	t.Parallel()
	j := replicas(t, 3, 2*time.Second)
	j.run(t, func(w *worker) {
		w.initCounters()
		if w.barrier(); w.rank == 2 {
			w.must(syscall.Kill(j.servers.Pids[0], syscall.SIGSTOP))
			w.countUp(1)
			w.expectStep(1)
		}
		w.barrier()
	})
}

func TestWorkersThatCloseWhileAServerIsFrozenNeedNotVote(t *testing.T) {
	t.Parallel()
	j := replicas(t, 3, 2*time.Second)
	j.run(t, func(w *worker) {
		w.initCounters()
		w.once(func() {
			w.must(syscall.Kill(j.servers.Pids[0], syscall.SIGSTOP))
			_, err := syscall.Wait4(j.servers.Pids[0], nil, syscall.WUNTRACED, nil) // for all its threads
			w.must(err)
		})
		if w.rank < 2 {
			w.must(w.Close())
		}
		if w.barrier(); w.rank == 2 {
			w.countUp(1)
			w.expectStep(1)
		}
		w.barrier()
	})
}

// Rank 1 votes for server 0 while rank 0 is slow. Then server 1 wakes up, so the election ends without a winner.
func TestAVoteEndsWithItsElection(t *testing.T) {
	t.Parallel()
	j := replicas(t, 2, 2*time.Second)
	j.run(t, func(w *worker) {
		w.initCounters()
		if w.barrier(); w.rank == 0 {
			engine := bridge.Engine(w.comm).Engine()
			engine.Lock()
			time.Sleep(3500 * time.Millisecond)
			engine.Unlock()
			w.must(w.Close())
		} else {
			time.Sleep(100 * time.Millisecond)
			w.must(syscall.Kill(j.servers.Pids[1], syscall.SIGSTOP))
			time.AfterFunc(2700*time.Millisecond, func() { _ = syscall.Kill(j.servers.Pids[1], syscall.SIGCONT) })
			w.countUp(1)
		}
		if w.barrier(); w.rank == 1 {
			for !w.replicated() {
				time.Sleep(time.Millisecond)
			}
			w.must(syscall.Kill(j.servers.Pids[0], syscall.SIGSTOP))
			w.countUp(1)
			w.expectStep(2)
		}
		w.barrier()
	})
}

func TestAPrimaryHoldsWorkersBackForASlowBackup(t *testing.T) {
	const size = 32 << 20 // elements, of which the primary gets half
	j := replicas(t, 1, time.Minute)
	j.run(t, func(w *worker) {
		resident := func() int {
			status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", j.servers.Pids[0]))
			w.must(err)
			n, _ := strconv.Atoi(string(regexp.MustCompile(`RssAnon:\s*(\d+)`).FindSubmatch(status)[1]))
			return n << 10
		}
		grad := filled(size, -1)
		w.init("w", grad)
		before := resident()
		w.must(syscall.Kill(j.servers.Pids[1], syscall.SIGSTOP))
		var pushing sync.WaitGroup
		var err error
		pushing.Go(func() { err = w.Push(w.ctx, "w", tutti.Of(grad)) })
		time.Sleep(500 * time.Millisecond)
		grown := resident() - before
		w.must(syscall.Kill(j.servers.Pids[1], syscall.SIGCONT))
		pushing.Wait()
		w.must(err)
		w.check(grown < size/2, "the primary has taken in %d MiB that its backup has not", grown>>20)
		w.equal("the value", w.pull("w", size), filled(size, 0))
	})
}
