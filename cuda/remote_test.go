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
	"github.com/tutti/tutti/internal/bridge"
	"github.com/tutti/tutti/internal/comm"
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
		if devices[i], err = cuda.Open(i % count); err == nil && l.pieces != 0 {
			cuda.Inner(devices[i].WrapStream(0)).Device().StagingBytes = l.pieces
		}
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

func TestServedCallsOfManyPieces(t *testing.T) {
	run(t, withPieces(2<<10, served, halfServed), oneQueue(true), func(r *rank) {
		space := r.space(1 << 20)
		for _, c := range calls(elem.BFloat16, elem.Sum, 9001, r.Size()) {
			if c.op != 0 || c.operation == plan.AllToAll && !c.uneven {
				c.check(r, space)
			}
		}
	})
}

// Only rank 0 has a factor, and only it is in place in the all-to-all.
func TestServedScratchMemoryIsBounded(t *testing.T) {
	run(t, withPieces(256<<10, served), oneQueue(true), func(r *rank) {
		const count = 3 << 20
		data := func(rank, i int) int32 { return int32(rank<<24 | i) }
		src := upload(r, filled(count, func(i int) int32 { return data(r.Rank(), i) })...)
		dst := upload(r, make([]int32, count)...)
		call := comm.Call{Request: plan.Request{Operation: plan.AllReduce, Op: elem.Sum}, Dst: bridge.View(dst), Src: bridge.View(src)}
		if r.Rank() == 0 {
			call.Factor = new(bridge.View(tutti.Of([]int32{2})))
		}
		r.must(bridge.Engine(r.Comm).Check(&call))
		r.must(bridge.Engine(r.Comm).Collective(r.ctx, &call))
		if expect(r, "the sum", dst, filled(count, func(i int) int32 { return 2*data(0, i) + data(1, i) })...); r.Rank() == 0 {
			dst = src
		}
		r.must(r.AllToAll(r.ctx, dst, src))
		expect(r, "the blocks", dst, filled(count, func(i int) int32 { return data(i/(count/2), r.Rank()*count/2+i%(count/2)) })...)
		r.must(r.Barrier(r.ctx))
		r.eventually("the server reports both calls", func() bool { return r.job().Passes > 4*count/(4*256<<10)+1 })
		if more := r.job().Memory - 4*4*count; more >= 4*count/2 { // than the ranks' four buffers
			r.Errorf("calls of %d bytes took %d more", 4*count, more)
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
