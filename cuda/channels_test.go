//go:build linux && !tutti_static

package cuda_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"testing"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/cuda"
	"github.com/tutti/tutti/internal/gpu"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/gputest"
)

func TestQueueTakesEachTriggerOnce(t *testing.T) {
	run(t, []layout{alone}, oneQueue(false), func(r *rank) {
		produce := r.kernel("produce")
		for _, c := range []struct{ slots, threads, every int }{{1, 1, 0}, {1, 3, 3}, {8, 6, 0}, {512, 40, 7}} {
			const count, launches = 20, 3
			if gputest.Real() {
				c.threads *= 25
			}
			next := make([]uint64, c.threads)
			q, err := r.device.NewQueue(c.slots, func(thread, i uint64) error {
				if next[thread]++; i != (next[thread]-1)%count {
					return fmt.Errorf("trigger %d of thread %d says %d", next[thread], thread, i)
				}
				return nil
			})
			r.must(err)
			for range launches {
				r.must(r.stream.Launch(produce, cuda.Grid{Blocks: 1, Threads: c.threads}, q, uint64(count), uint64(c.every)))
			}
			r.must(r.stream.Sync(r.ctx))
			r.must(q.Close())
			for thread, n := range next {
				if n != count*launches {
					r.Errorf("%+v: %d triggers of thread %d came, want %d", c, n, thread, count*launches)
				}
			}
			r.refused(r.stream.Launch(produce, cuda.Grid{Blocks: 1, Threads: 1}, q, uint64(1), uint64(0)), "closed")
		}
		_, err := r.device.NewQueue(3, func(_, _ uint64) error { return nil })
		r.refused(err, "power of two")
	})
}

func TestLaunchesNameQueuesInAnyOrder(t *testing.T) {
	if gputest.Real() {
		t.Skip("only the fake lets a kernel ignore an argument")
	}
	run(t, []layout{alone}, oneQueue(false), func(r *rank) {
		produce := r.kernel("produce")
		var queues [2]*cuda.Queue
		for i := range queues {
			var err error
			queues[i], err = r.device.NewQueue(8, func(_, _ uint64) error { return nil })
			r.must(err)
		}
		ended := make(chan error, len(queues))
		for i := range queues {
			s := r.newStream()
			go func() {
				var err error
				for n := 0; n < 500 && err == nil; n++ {
					err = s.Launch(produce, cuda.Grid{Blocks: 1, Threads: 1}, queues[i], uint64(1), uint64(0), queues[1-i])
				}
				ended <- errors.Join(err, s.Close())
			}()
		}
		for range queues {
			select {
			case err := <-ended:
				r.must(err)
			case <-r.ctx.Done():
				r.Fatal("the launches wait for each other")
			}
		}
		r.must(errors.Join(queues[0].Close(), queues[1].Close()))
	})
}

func TestFailedQueueEndsItsKernel(t *testing.T) {
	run(t, []layout{alone}, oneQueue(false), func(r *rank) {
		q, err := r.device.NewQueue(2, func(_, _ uint64) error { return errors.New("no good") })
		r.must(err)
		r.must(r.stream.Launch(r.kernel("produce"), cuda.Grid{Blocks: 1, Threads: 8}, q, uint64(math.MaxUint64), uint64(5)))
		r.refused(r.stream.Sync(r.ctx), "no good")
		r.refused(q.Close(), "no good")
	})
}

type step gputest.Step

// script connects a window, and runs a kernel that follows the steps. It returns the kernel's outcome.
func (r *rank) script(window tutti.Buffer, steps []step, meanwhile func()) error {
	var words []uint64
	for _, s := range steps {
		words = append(words, s.Op, s.Peer, s.Dst, s.Src, s.Size)
	}
	list, kernel := upload(r, words...), r.kernel("script")
	ch, err := cuda.Connect(r.ctx, r.Comm, window)
	if err == nil {
		err = r.stream.Launch(kernel, cuda.Grid{Blocks: 1, Threads: 1}, ch, list, uint64(len(steps)))
		meanwhile()
		err = r.outcome(err)
		if closeErr := ch.Close(); err == nil {
			err = closeErr
		}
	}
	return err
}

// Each rank puts a long block to the next, and overwrites its source as soon as it may. It reads the end of the
// block that it receives as soon as it is signalled. Freeing memory meanwhile must not stop the proxy.
func TestPortChannels(t *testing.T) {
	run(t, []layout{alone, goroutines, twoProcesses, localTeams, hosts, localHosts}, oneQueue(false), func(r *rank) {
		const n, rounds = 300001, 4 // words: a source, a destination, and then one for each round
		me, size := uint64(r.Rank()), uint64(r.Size())
		next, previous := (me+1)%size, (me+size-1)%size
		window := upload(r, filled(2*n+rounds, func(i int) uint64 { return me<<32 | uint64(i) })...)
		var steps []step
		for round := range uint64(rounds) {
			steps = append(steps, step{Op: gputest.Set, Dst: 8 * (n - 1), Size: 100*me + round})
			if round%2 == 0 {
				steps = append(steps, step{gputest.PutWithSignal, next, 8 * n, 0, 8 * n})
			} else {
				steps = append(steps, step{gputest.Put, next, 8 * n, 0, 8}, step{gputest.Put, next, 8*n + 8, 8, 8*n - 8}, step{Op: gputest.Signal, Peer: next})
			}
			steps = append(steps,
				step{Op: gputest.Flush, Peer: next}, step{Op: gputest.Set, Dst: 8 * (n - 1), Size: 999},
				step{Op: gputest.Wait, Peer: previous}, step{Op: gputest.Move, Dst: 8 * (2*n + round), Src: 8 * (2*n - 1)},
				step{Op: gputest.Signal, Peer: previous}, step{Op: gputest.Wait, Peer: next})
		}
		spare, err := cuda.Alloc[uint8](r.newStream(), 4<<20)
		r.must(err)
		r.must(r.script(window, steps, func() { r.must(cuda.Free(spare)) }))
		expect(r, "the block", window.Slice(n, 2*n), filled(n-1, func(i int) uint64 { return previous<<32 | uint64(i) })...)
		expect(r, "its ends", window.Slice(2*n, 2*n+rounds), filled(rounds, func(i int) uint64 { return 100*previous + uint64(i) })...)
	})
}

func TestMemoryChannels(t *testing.T) {
	if !gputest.Real() {
		t.Skip("needs a GPU")
	}
	run(t, []layout{goroutines, twoProcesses, localPeers}, oneQueue(false), func(r *rank) {
		me, size := uint64(r.Rank()), uint64(r.Size())
		next, previous := (me+1)%size, (me+size-1)%size
		window := upload[uint64](r, 0, 0, 0xFEDCBA9800000000|me, 0, 0, 0) // a packet, a source, a mailbox, two results
		r.must(r.script(window, []step{
			{gputest.Store, next, 24, 16, 0}, {Op: gputest.MemorySignal, Peer: next},
			{Op: gputest.MemoryWait, Peer: previous}, {Op: gputest.Move, Dst: 32, Src: 24},
			{gputest.PutPacket, next, 0, 16, 1}, {gputest.WaitPacket, previous, 40, 0, 1},
		}, func() {}))
		expect(r, "the results", window.Slice(4, 6), 0xFEDCBA9800000000|previous, 0xFEDCBA9800000000|previous)
	})
}

// Rank 0 pushes the bad trigger, while the others wait for a signal that never comes.
func TestTriggersOutsideTheWindow(t *testing.T) {
	run(t, []layout{goroutines, hosts}, oneQueue(false), func(r *rank) {
		for _, c := range []struct {
			bad     step
			mention string
		}{
			{step{gputest.Put, 1, 0, 1, 16}, "16 bytes from offset 1 of rank 0's window of 16"},
			{step{gputest.PutWithSignal, 1, 17, 0, 8}, "offset 17 of rank 1's window of 24"},
			{step{gputest.Put, 1, 1 << 36, 0, 8}, "offset 68719476735"},
			{step{gputest.Put, 1, 0, 0, 1 << 40}, "68719476735 bytes"},
			{step{Op: gputest.Signal, Peer: 9}, "channel to rank 9"},
		} {
			r.apart(func(r *rank) {
				steps := []step{{Op: gputest.Wait}}
				if r.Rank() == 0 {
					steps[0] = c.bad
				} else if gputest.Real() && r.Rank() == 2 {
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
		device, err := gpu.NewDevice(drv)
		r.must(err)
		r.device = cuda.DeviceOn(device)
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
