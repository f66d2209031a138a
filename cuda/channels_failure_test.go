//go:build linux && !tutti_static

package cuda_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/cuda"
	"github.com/tutti/tutti/internal/bridge"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/gputest"
)

// Rank 0 pushes the bad trigger, while the others wait for a signal that never comes.
func TestTriggersOutsideTheWindow(t *testing.T) {
	runKernels(t, []layout{goroutines, hosts}, func(r *rank) {
		for _, c := range []struct {
			bad     step
			mention string
		}{
			{step{gputest.Put, 1, 0, 1, 16}, "16 bytes from offset 1 of rank 0's window of 16"},
			{step{gputest.PutWithSignal, 1, 17, 0, 8}, "offset 17 of rank 1's window of 24"},
			{step{gputest.Put, 1, 1 << 36, 0, 8}, "offset 68719476735"},
			{step{gputest.Put, 1, 0, 0, 1 << 40}, "68719476735 bytes"},
			{step{gputest.Put, 0, 7, 0, 8}, "of its own window, which overlap"},
			{step{Op: gputest.Signal, Peer: 9}, "channel to rank 9"},
		} {
			r.apart(func(r *rank) {
				steps := []step{{Op: gputest.Wait}}
				if r.Rank() == 0 {
					steps[0] = c.bad
				} else if r.transport == "" && r.Rank() == 2 {
					steps[0].Op = gputest.MemoryWait
				}
				r.refused(r.script(upload(r, make([]uint64, 2+r.Rank())...), steps, func() {}), c.mention)
			})
		}
	})
}

// A lockedDriver answers no question about faults until it is unlocked, as while another library frees memory.
type lockedDriver struct {
	driver.Driver
	asked    chan struct{}
	unlocked context.Context
}

func (d lockedDriver) Err() error {
	select {
	case d.asked <- struct{}{}:
	default:
	}
	<-d.unlocked.Done()
	return d.Driver.Err()
}

func TestFailureReachesAKernelBehindALockedDriver(t *testing.T) {
	run(t, []layout{alone}, oneQueue(false), func(r *rank) {
		unlocked, unlock := context.WithCancel(r.ctx)
		defer unlock()
		drv := lockedDriver{r.driver, make(chan struct{}, 1), unlocked}
		r.on(drv)
		r.apart(func(r *rank) {
			r.refused(r.script(upload[uint64](r, 0), []step{{Op: gputest.Wait}}, func() {
				<-drv.asked
				r.Abort(errors.New("enough"))
				if r.must(r.driver.Sync(r.handle())); unlocked.Err() != nil {
					r.Error("the kernel was released only once the driver answered")
				}
				unlock()
			}), "enough")
		})
	})
}

func TestKernelThatWaitsForADeadPeer(t *testing.T) {
	run(t, []layout{twoProcesses, hosts}, oneQueue(false), func(r *rank) {
		r.apart(func(r *rank) {
			err := r.script(upload[uint64](r, 0), []step{{Op: gputest.Wait, Peer: uint64(1 - r.Rank())}}, func() {
				if _ = r.Barrier(r.ctx); r.Rank() == 1 {
					os.Exit(victimStatus)
				}
			})
			failsWith[*tutti.PeerError](r, "the kernel", err)
			if _ = r.Comm.Close(); !r.Failed() {
				os.Exit(victimStatus) // its job has failed too
			}
		})
	})
}

func TestKernelThatWaitsForAClosedPeer(t *testing.T) {
	runKernels(t, []layout{goroutines, twoProcesses, hosts}, checkClosedPeer)
}

// The last rank closes, with or without a word, while a kernel of rank 0 waits for one more.
func checkClosedPeer(r *rank) {
	last := uint64(r.Size() - 1)
	cases := []struct {
		sent  []step
		wait  uint64
		whole bool // it closes the communicator
	}{{wait: gputest.Wait}, {[]step{{Op: gputest.Signal}}, gputest.Wait, true}}
	if r.transport == "" && r.hosts == nil {
		cases = append(cases, cases...)
		cases[2].wait, cases[3].wait, cases[3].sent = gputest.MemoryWait, gputest.WaitPacket, nil
	}
	for _, c := range cases {
		r.apart(func(r *rank) {
			var steps []step
			if r.Rank() == 0 {
				steps = slices.Repeat([]step{{Op: c.wait, Peer: last, Size: 1}}, len(c.sent)+1)
			} else if r.Rank() == int(last) {
				steps = c.sent
			}
			launch := r.prepare(steps...)
			ch, err := cuda.Connect(r.ctx, r.Comm, upload[uint64](r, 0, 0))
			if err == nil && c.whole && r.Rank() > 0 {
				err = cmp.Or(launch(ch), r.Comm.Close())
			} else if err == nil {
				err = cmp.Or(launch(ch), ch.Close())
			}
			r.refused(err, fmt.Sprintf("a kernel of rank 0 waits for rank %d, which has closed its channels", last))
		})
	}
}

func TestMemoryChannelToAnUnmappedPeer(t *testing.T) {
	runKernels(t, []layout{localHosts}, func(r *rank) {
		for _, op := range []uint64{gputest.MemorySignal, gputest.MemoryWait, gputest.PutPacket, gputest.WaitPacket} {
			r.apart(func(r *rank) {
				steps := []step{{Op: op, Peer: uint64(r.Rank()+1) % 3, Size: 1}}
				r.refused(r.script(upload[uint64](r, 0, 0), steps, func() {}), "whose window it has not mapped")
			})
		}
	})
}

// A logWatcher calls seen at the first line that mentions something.
type logWatcher struct {
	mention string
	seen    context.CancelFunc
}

func (w logWatcher) Write(line []byte) (int, error) {
	if strings.Contains(string(line), w.mention) {
		w.seen()
	}
	return len(line), nil
}

func TestLongWaitOfAKernelIsLogged(t *testing.T) {
	if gputest.Real() {
		t.Skip("only the fake's clock can run fast")
	}
	logged, seen := context.WithCancel(context.Background())
	defer seen()
	l := goroutines
	l.options = []tutti.Option{tutti.WithLogger(slog.New(slog.NewTextHandler(logWatcher{"a kernel of rank 0 has waited 34s for rank 2 (pid", seen}, nil)))}
	run(t, []layout{l}, oneQueue(false), func(r *rank) {
		if r.Rank() == 0 {
			r.driver.(*gputest.Fake).ClockRate = 1000
		}
		launch := r.prepare([][]step{{{Op: gputest.Wait, Peer: 2}}, nil, {{Op: gputest.Signal}}}[r.Rank()]...)
		ch, err := cuda.Connect(r.ctx, r.Comm, upload[uint64](r, 0))
		if r.must(err); r.Rank() == 2 {
			select {
			case <-logged.Done():
			case <-r.ctx.Done():
				r.Error("nothing was logged")
			}
		}
		r.must(cmp.Or(launch(ch), ch.Close()))
	})
}

// A free stops the proxy's copies, and waits for the kernel that waits for one.
func TestPutBehindAFreeFails(t *testing.T) {
	t.Parallel() // it mostly waits
	l := layout{name: "1process", processes: []int{0}, roomy: gputest.Real(), options: []tutti.Option{tutti.WithTimeout(time.Second)}}
	run(t, []layout{l}, oneQueue(false), func(host *rank) {
		host.apart(func(r *rank) {
			produce, spare, freeing := r.kernel("produce"), r.space(8<<20), make(chan struct{})
			launch := r.prepare(step{gputest.PutWithSignal, 0, 8, 0, 8}, step{Op: gputest.Wait})
			q, err := r.device.NewQueue(1, func(_, _ uint64) error { <-freeing; return nil })
			r.must(err)
			ch, err := cuda.Connect(r.ctx, r.Comm, upload[uint64](r, 1, 0))
			r.must(err)
			r.must(r.stream.Launch(produce, cuda.Grid{Blocks: 1, Threads: 1}, q, uint64(1), uint64(0)))
			r.must(launch(ch))
			time.AfterFunc(500*time.Millisecond, func() { close(freeing) })
			r.must(r.driver.Free(cuda.Addr(spare)))
			r.refused(r.stream.Sync(r.ctx), "deadlock: the GPU has not run a put of rank 0's channels")
			r.must(q.Close())
		})
	})
}

func TestWindowIsNotFreedWhileOpen(t *testing.T) {
	run(t, []layout{alone}, oneQueue(false), func(r *rank) {
		b := upload[uint64](r, 0, 0)
		ch, err := cuda.Connect(r.ctx, r.Comm, b.Slice(1, 2))
		r.must(err)
		r.refused(cuda.Free(b), "window of open channels")
		r.must(cmp.Or(ch.Close(), cuda.Free(b)))
	})
}

// Rank 0's kernel stores to rank 1's window, but its stream is held until after the failure. If that is for a moment,
// rank 1's Close outlasts it. If it is for long, Close says so, and the memory is kept until the kernel has ended.
func TestWindowAfterAFailedClose(t *testing.T) {
	t.Parallel()
	run(t, []layout{twoProcesses}, oneQueue(false), func(host *rank) {
		for _, long := range []bool{false, true} {
			host.apart(func(r *rank) {
				window, produce, hold := upload(r, uint64(r.Rank())), r.kernel("produce"), make(chan struct{})
				launch := r.prepare(step{Op: gputest.Store, Peer: 1})
				q, err := r.device.NewQueue(1, func(_, _ uint64) error { <-hold; return nil })
				r.must(err)
				ch, err := cuda.Connect(r.ctx, r.Comm, window)
				if r.must(err); r.Rank() == 0 {
					r.must(r.stream.Launch(produce, cuda.Grid{Blocks: 1, Threads: 1}, q, uint64(1), uint64(0)))
					r.must(launch(ch))
				}
				r.must(host.Barrier(r.ctx))
				if r.Rank() == 1 {
					r.Abort(errors.New("enough"))
					err := ch.Close()
					if r.refused(err, "enough"); long != strings.Contains(err.Error(), "a kernel of rank 0 has not ended") {
						r.Errorf("with a long hold %v, Close returned %v", long, err)
					}
					r.must(cuda.Copy(r.ctx, window, tutti.Of([]uint64{7})))
				} else if <-bridge.Engine(r.Comm).Failed(); !long {
					time.Sleep(300 * time.Millisecond)
				}
				early := long && r.Rank() == 1
				if early {
					if r.must(cuda.Free(window)); !r.isAllocated(window) {
						r.Errorf("Free has given up a window that a kernel has yet to store to")
					}
				}
				if long {
					r.must(host.Barrier(r.ctx))
				}
				if close(hold); r.Rank() == 0 {
					r.refused(ch.Close(), "enough")
				}
				r.must(cmp.Or(q.Close(), host.Barrier(r.ctx)))
				if r.Rank() == 1 && !long {
					expect[uint64](r, "the window", window, 7)
				}
				if !early {
					r.must(cuda.Free(window))
				}
				r.eventually("the window is freed", func() bool { return !r.isAllocated(window) })
			})
		}
	})
}
