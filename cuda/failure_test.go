//go:build linux && !tutti_static

package cuda_test

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"os"
	"slices"
	"testing"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/cuda"
	"github.com/tutti/tutti/internal/bridge"
)

// outcome returns the error of a call, or else of its stream, which must not be stuck either way.
func (r *rank) outcome(err error) error { return cmp.Or(err, r.stream.Sync(r.ctx)) }

func failsWith[E error](r *rank, what string, err error) (found E) {
	r.Helper()
	if !errors.As(err, &found) {
		r.Fatalf("rank %d: %s: got the error %v, want a %T", r.Rank(), what, err, found)
	}
	if !errors.As(r.Err(), new(E)) {
		r.Errorf("rank %d: %s: Err is %v", r.Rank(), what, r.Err())
	}
	return found
}

func TestMismatches(t *testing.T) {
	cases := map[string]func(r *rank, b tutti.Buffer, odd bool) error{
		"count": func(r *rank, b tutti.Buffer, odd bool) error {
			if odd {
				b = b.Slice(0, 3)
			}
			return r.AllReduce(r.ctx, b, b, tutti.Sum)
		},
		"operation": func(r *rank, b tutti.Buffer, odd bool) error {
			if odd {
				return r.AllToAll(r.ctx, b, b)
			}
			return r.Broadcast(r.ctx, b, 0)
		},
		"host": func(r *rank, b tutti.Buffer, odd bool) error {
			if odd {
				b = tutti.Of(make([]int32, b.Len()))
			}
			return r.AllReduce(r.ctx, b, b, tutti.Sum)
		},
		"message": func(r *rank, b tutti.Buffer, odd bool) error {
			if odd {
				return r.Recv(r.ctx, b.Slice(0, 3), 0, 0)
			} else if r.Rank() == 0 {
				return cmp.Or(r.Send(r.ctx, b, r.Size()-1, 0), r.AllReduce(r.ctx, b, b, tutti.Sum))
			}
			return r.AllReduce(r.ctx, b, b, tutti.Sum)
		},
	}
	t.Parallel() // it mostly waits
	for _, l := range []layout{goroutines, twoProcesses, distinct, teams, hosts, servedPeers, served} {
		t.Run(l.name, func(t *testing.T) {
			t.Parallel()
			run(t, []layout{l}, oneQueue(true), func(host *rank) {
				for _, name := range slices.Sorted(maps.Keys(cases)) {
					host.apart(func(r *rank) {
						b := upload(r, make([]int32, 12)...)
						r.must(r.outcome(r.AllReduce(r.ctx, b, b, tutti.Sum)))
						r.must(host.Barrier(r.ctx))
						failsWith[*tutti.MismatchError](r, name, r.outcome(cases[name](r, b, r.Rank() == r.Size()-1)))
					})
				}
			})
		})
	}
}

// A rank dies after the others have queued calls that wait for it. They shrink, and go on.
func TestDeadPeer(t *testing.T) {
	t.Parallel()
	run(t, []layout{processes, peers, distinct, teams, hosts, twoServers, served}, oneQueue(true), func(r *rank) {
		b, victim, partner := upload[int32](r, 1), r.Size()-1, 0
		if !r.isolated { // the rank that has run the kernels
			victim, partner = partner, victim
		}
		recv := func() error { return r.Recv(r.ctx, b, victim, 0) }
		if r.Rank() == victim {
			r.must(r.Send(r.ctx, b, partner, 0))
		} else if r.Rank() == partner {
			r.must(recv())
		}
		r.must(r.outcome(r.AllReduce(r.ctx, b, b, tutti.Max)))
		if r.Rank() == victim {
			for i := range r.Size() - 1 {
				r.must(r.Recv(r.ctx, tutti.Buffer{}, (victim+1+i)%r.Size(), 1))
			}
			os.Exit(victimStatus)
		}
		for range 3 {
			r.must(r.AllReduce(r.ctx, b, b, tutti.Sum))
		}
		if r.Rank() == partner {
			r.must(recv())
		}
		_ = r.Send(r.ctx, tutti.Buffer{}, victim, 1) // the victim may die before this returns
		if e := failsWith[*tutti.PeerError](r, "Sync", r.stream.Sync(r.ctx)); e.Rank != victim {
			r.Errorf("the error names rank %d: %v", e.Rank, e)
		}

		survivors, err := r.Shrink(r.ctx)
		r.must(err)
		r.Comm, b = survivors, upload[int32](r, 1)
		r.must(r.AllReduce(r.ctx, b, b, tutti.Sum))
		expect(r, "the survivors' sum", b, int32(r.Size()))
	})
}

// Rank 0 queues the kernel, but its stream is held until the communicator has failed and rank 1 has moved on.
func TestNoWriteAfterFailure(t *testing.T) {
	t.Parallel()
	run(t, []layout{twoProcesses}, oneQueue(false), func(host *rank) {
		host.apart(func(r *rank) {
			b, produce, hold := upload[int32](r, 1), r.kernel("produce"), make(chan struct{})
			r.must(r.outcome(r.AllReduce(r.ctx, b, b, tutti.Max)))
			q, err := r.device.NewQueue(1, func(_, _ uint64) error { <-hold; return nil })
			r.must(err)
			if r.Rank() == 0 {
				r.must(r.stream.Launch(produce, cuda.Grid{Blocks: 1, Threads: 1}, q, uint64(1), uint64(0)))
			}
			host.inTurn(true, func() { r.must(r.AllReduce(r.ctx, b, b, tutti.Sum)) })
			if r.Rank() == 1 {
				r.Abort(errors.New("enough"))
				r.refused(r.stream.Sync(r.ctx), "enough")
			}
			r.must(host.Barrier(r.ctx))
			if close(hold); r.Rank() == 0 {
				r.refused(r.stream.Sync(r.ctx), "enough")
			}
			r.must(host.Barrier(r.ctx))
			expect[int32](r, "the buffer", b, 1)
			r.must(q.Close())
		})
	})
}

// Freeing memory waits for all streams, inside the driver. Another goroutine hears of the failure.
func TestFailureReachesAStreamBehindFree(t *testing.T) {
	t.Parallel()
	run(t, []layout{twoProcesses, hosts}, oneQueue(true), func(host *rank) {
		host.apart(func(r *rank) {
			b, spare := upload[int32](r, 1), r.space(8<<20)
			r.must(r.outcome(r.AllReduce(r.ctx, b, b, tutti.Sum)))
			if r.Rank() == 1 {
				r.must(host.Barrier(r.ctx))
				r.refused(r.AllReduce(r.ctx, tutti.Buffer{}, tutti.Buffer{}, tutti.Sum), "differs")
				return
			}
			r.must(r.AllReduce(r.ctx, b, b, tutti.Sum))
			r.must(host.Barrier(r.ctx))
			go func() {
				<-bridge.Engine(r.Comm).Failed()
				_ = r.Err()
			}()
			r.must(r.driver.Free(cuda.Addr(spare)))
			failsWith[*tutti.MismatchError](r, "Sync", r.stream.Sync(r.ctx))
		})
	})
}

func TestCancelledSync(t *testing.T) {
	t.Parallel()
	run(t, []layout{twoProcesses, hosts, served}, oneQueue(true), func(host *rank) {
		host.apart(func(r *rank) {
			b := upload[int32](r, 1)
			r.must(r.outcome(r.AllReduce(r.ctx, b, b, tutti.Sum)))
			r.must(host.Barrier(r.ctx))
			if ctx, cancel := context.WithCancel(r.ctx); r.Rank() == 0 {
				r.must(r.AllReduce(ctx, b, b, tutti.Sum))
				cancel()
				if err := r.stream.Sync(ctx); !errors.Is(err, context.Canceled) {
					r.Errorf("Sync returned %v", err)
				}
			} else {
				cancel()
			}
			r.must(host.Barrier(r.ctx))
		})
	})
}

func TestPeerThatCloses(t *testing.T) {
	t.Parallel()
	run(t, []layout{twoProcesses, hosts, served}, oneQueue(true), func(r *rank) {
		r.apart(func(r *rank) {
			b := upload[int32](r, 1)
			if r.Rank() == 1 {
				r.must(r.Send(r.ctx, b, 0, 0))
				return
			}
			r.must(r.Recv(r.ctx, b, 1, 0))
			r.refused(r.outcome(r.Recv(r.ctx, b, 1, 0)), "closed the communicator")
		})
	})
}

// A fault leaves a process without its GPU, so it has a process of its own.
func TestFaultingKernel(t *testing.T) {
	t.Parallel()
	run(t, []layout{twoProcesses}, oneQueue(true), func(host *rank) {
		host.apart(func(r *rank) {
			b, crash := upload[int32](r, 1), r.kernel("crash")
			r.must(r.outcome(r.AllReduce(r.ctx, b, b, tutti.Sum)))
			r.must(host.Barrier(r.ctx))
			if r.Rank() == 1 {
				_ = r.stream.Launch(crash, cuda.Grid{Blocks: 1, Threads: 1}) // it may already report the fault
			}
			err := r.outcome(r.AllReduce(r.ctx, b, b, tutti.Sum))
			if r.Rank() == 0 {
				failsWith[*tutti.PeerError](r, "Sync", err)
			} else if err == nil {
				r.Error("the fault was not reported")
			}
		})
		if host.Rank() == 1 && !host.Failed() {
			host.must(host.Comm.Close())
			os.Exit(victimStatus)
		}
	})
}
