//go:build linux && !tutti_static

package cuda_test

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/cuda"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/gputest"
	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/remotegpu"
	"github.com/tutti/tutti/internal/remotegpu/remotetest"
	"github.com/tutti/tutti/internal/remotegpu/server"
)

var (
	served      = layout{name: "served", processes: []int{0, 1}, servers: []int{1, 1}, transport: "tcp"}
	servedPeers = layout{name: "served-peers", processes: []int{0, 1, 1}, servers: []int{1, 1}, gpus: []int{0, 1, 0}}
	twoServers  = layout{name: "2servers", processes: []int{0, 1, 2}, servers: []int{1, 2, 1}}
	halfServed  = layout{name: "half-served", processes: []int{0, 1, 2, 3}, servers: []int{0, 0, 1, 1}}

	servedLayouts = []layout{servedPeers, served, twoServers, halfServed}
)

func (l layout) oneServer() bool { return len(slices.Compact(slices.Clone(l.servers))) <= 1 }

func workForServer() {
	remotetest.Work(gputest.Either{Fake: &gputest.Host{GPUs: 2}})
}

// startServers returns the variables with which each process finds its server.
func startServers(t *testing.T, l layout) map[int][]string {
	servers, env := map[int]*remotetest.Server{}, map[int][]string{}
	for process, number := range l.servers {
		if number > 0 {
			if servers[number] == nil {
				servers[number] = remotetest.Serve(t, server.Config{})
			}
			env[process] = append(servers[number].Env(), "TUTTI_GPU_JOB=test")
		}
	}
	return env
}

func openServed(t *testing.T, l layout) (drv driver.Driver, devices []*cuda.Device) {
	count, err := cuda.Count()
	for i := 0; i <= slices.Max(append([]int{0}, l.gpus...)) && err == nil; i++ {
		devices = append(devices, nil)
		devices[i], err = cuda.Open(i % count)
	}
	if err == nil {
		drv, err = remotegpu.Open(0)
	}
	if err != nil {
		t.Fatal(err)
	}
	return drv, devices
}

// job returns what this rank's server says of its job.
func (r *rank) job() server.Job {
	config, err := remotegpu.FromEnv("")
	r.must(err)
	text, err := remotegpu.Status(config)
	r.must(err)
	var status server.Status
	r.must(json.Unmarshal(text, &status))
	return status.Jobs[0]
}

func TestServedCalls(t *testing.T) {
	run(t, servedLayouts, oneQueue(true), func(r *rank) {
		space := r.space(1 << 20)
		for _, c := range slices.Concat(
			calls(elem.Float32, elem.Sum, 1031, r.Size()), calls(elem.BFloat16, elem.Avg, 77, r.Size()), calls(elem.Int64, elem.Max, 0, r.Size()),
		) {
			c.check(r, space)
		}
		checkExchange(r)
		r.must(cuda.Free(space))
	})
}

func TestServedTypesAndReductions(t *testing.T) {
	run(t, []layout{twoServers}, oneQueue(true), func(r *rank) {
		space := r.space(1 << 20)
		for typ := elem.Int8; typ <= elem.LastType; typ++ {
			for op := elem.Sum; op <= elem.LastOp; op++ {
				if op.Takes(typ) {
					call{operation: plan.AllReduce, typ: typ, op: op, count: 259, shift: int(op)}.check(r, space)
				}
			}
		}
	})
}

func TestNoPayloadLeavesTheServer(t *testing.T) {
	run(t, []layout{served}, oneQueue(true), func(r *rank) {
		const n, rounds = 1 << 20, 10
		a, err := cuda.Alloc[int32](r.stream, 2*n)
		r.must(err)
		a, b, peer := a.Slice(0, n), a.Slice(n, 2*n), 1-r.Rank()
		r.must(cuda.Copy(r.ctx, a.Slice(n-1, n), tutti.Of([]int32{1})))
		for range rounds {
			r.must(r.AllReduce(r.ctx, b, a, tutti.Sum))
			r.must(r.Exchange(r.ctx, []tutti.Message{{Buf: a, Peer: peer}}, []tutti.Message{{Buf: b, Peer: peer}}))
		}
		expect[int32](r, "the sum", a.Slice(n-1, n), 1<<rounds)
		job := r.job()
		for job.Passes < 3*rounds && r.ctx.Err() == nil {
			job = r.job()
		}
		if job.Passes != 3*rounds || job.Received+job.Sent > 4*n { // loading tutti's kernels takes some
			r.Errorf("the job is %+v", job)
		}
		r.must(r.Barrier(r.ctx))
	})
}

func TestServedStreamsKeepTheirOrder(t *testing.T) {
	run(t, []layout{served}, oneQueue(false), func(r *rank) {
		b, other := upload[int32](r, 1), r.newStream()
		same, err := other.Wrap(cuda.Addr(b), 1, b.Type())
		r.must(err)
		for range 10 {
			r.must(r.AllReduce(r.ctx, same, same, tutti.Sum))
			r.must(r.AllReduce(r.ctx, b, b, tutti.Sum))
		}
		expect[int32](r, "the sum", b, 1<<20)
		r.must(other.Close())
		checkManyMessages(r)
	})
}

func TestServedMemoryIsBeyondQueuesAndChannels(t *testing.T) {
	run(t, []layout{halfServed}, oneQueue(false), func(r *rank) {
		_, err := cuda.Connect(r.ctx, r.Comm, upload[int64](r, 0))
		r.refused(err, "rank 2: a kernel on a GPU server")
		if remotegpu.Wanted() {
			_, err = r.device.NewQueue(1, func(_, _ uint64) error { return nil })
			r.refused(err, "a kernel on a GPU server")
		}
		r.must(r.Barrier(r.ctx))
	})
}

// hasLiveThread reports whether a signal has yet to stop or end a process.
func hasLiveThread(pid int) bool {
	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/stat", pid))
	return slices.ContainsFunc(threads, func(name string) bool {
		stat, _ := os.ReadFile(name)
		return regexp.MustCompile(`\) [RSD] `).Match(stat)
	})
}

func TestLostWorkerFailsEveryRank(t *testing.T) {
	t.Parallel()
	for name, signal := range map[string]syscall.Signal{"dead": syscall.SIGKILL, "known": syscall.SIGKILL, "frozen": syscall.SIGSTOP} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			if os.Getenv("TEST_PROCESS") != "" && signal == syscall.SIGSTOP {
				os.Setenv("TUTTI_TIMEOUT", "3s")
			}
			run(t, []layout{halfServed}, oneQueue(true), func(host *rank) {
				host.apart(func(r *rank) {
					b := upload[int32](r, 1)
					r.must(r.outcome(r.AllReduce(r.ctx, b, b, tutti.Sum)))
					if r.must(host.Barrier(r.ctx)); r.Rank() == 3 {
						worker := r.job().Pid
						r.must(syscall.Kill(worker, signal))
						for hasLiveThread(worker) {
							time.Sleep(time.Millisecond)
						}
					}
					for name == "known" && remotegpu.Wanted() && r.stream.Sync(r.ctx) == nil { // so the call is never queued
						time.Sleep(time.Millisecond)
					}
					r.refused(r.outcome(r.AllReduce(r.ctx, b, b, tutti.Sum)), "lost the GPU server at 127.0.0.1")
				})
				if !host.Failed() && host.Comm.Close() == nil { // its stream cannot be closed without an error
					os.Exit(victimStatus)
				}
			})
		})
	}
}
