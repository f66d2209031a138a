//go:build linux

package main

import (
	_ "embed"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/tutti/tutti/internal/bench"
)

//go:embed torch_worker.py
var torchWorker string

// torchCalls lists the calls that are timed. One that is not blocking has its form after a slash.
var torchCalls = []string{
	"all_reduce", "all_reduce/async", "all_reduce/functional",
	"all_gather", "all_gather/async",
	"all_gather_into_tensor", "all_gather_into_tensor/async", "all_gather_into_tensor/functional",
	"reduce_scatter_tensor", "reduce_scatter_tensor/async", "reduce_scatter_tensor/functional",
	"all_to_all_single", "all_to_all_single/async", "all_to_all_single/functional",
	"batch_isend_irecv",
}

// torchSteps has, for each way to train, the largest share of what Gloo adds to a step that tutti should add.
var torchSteps = map[string]float64{"ddp": 1.0 / 4, "fsdp2": 1.0 / 8, "tensor_parallel": 1.0 / 8}

// The aims of a call: a small one's microseconds beyond PyTorch's own, and a large one's ratios.
const (
	mostAdded      = 5
	leastOverGloo  = 2.5
	mostOverGo     = 1.25
	leastLargeCall = 64 * bench.KiB
)

var (
	torchTutti = torchPeer("tutti-torch", "tutti", true)
	torchFake  = torchPeer("fake", "fake", true)

	// Gloo has threads of its own, which can do better without pinning.
	torchGloo = []*peer{torchPeer("gloo", "gloo", true), torchPeer("gloo-unpinned", "gloo", false)}
)

// torch sets the backend against Gloo, and against two floors: PyTorch with no communication, and Go with no PyTorch.
func (r *run) torch() error {
	inGo, deepSpeed := tuttiPeer("tutti-as-torch", []string{"--as-torch"}), torchPeer("deepspeed", "deepspeed", true)
	cpuinfo, _ := os.ReadFile("/proc/cpuinfo") // without it, DeepSpeed is left out
	inGo.only = func(o order) bool { return slices.Contains(torchCalls, o.operation) }
	deepSpeed.only = func(o order) bool {
		return o.operation == "all_reduce" && strings.Contains(string(cpuinfo), "avx512bw")
	}

	var orders []order
	add := func(operations []string, sizes ...bench.Size) {
		for _, size := range r.sizesOr(sizes...) {
			for _, operation := range operations {
				if selected(r.Ops, operation) {
					orders = append(orders, order{operation: operation, size: size})
				}
			}
		}
	}
	add(torchCalls, bench.KiB, 4*bench.MiB)
	add([]string{"ddp", "fsdp2", "tensor_parallel"}, 16*bench.MiB)
	results, err := r.measure(append([]*peer{torchTutti, torchFake, inGo, deepSpeed}, torchGloo...), 2, r.cpusFor(2, 0), orders)
	if err != nil {
		return err
	}

	calls := [][]string{{"call", "size", "in Go", "fake", "tutti", "Gloo", "DeepSpeed", "beyond fake", "Gloo / tutti", "tutti / Go"}}
	steps := [][]string{{"step", "parameters", "fake", "tutti", "Gloo", "tutti adds", "Gloo adds", "share", "aim"}}
	for _, res := range results {
		ours, fake, gloo, floor := res.times[torchTutti], res.times[torchFake], res.fastest(torchGloo), res.times[inGo]
		// figure is the median of each round's own, in which the host's drift cancels. It is empty unless all times were taken.
		figure := func(of func(...float64) float64, met func(float64) bool, times ...[]float64) string {
			figures, ofRound := make([]float64, r.Runs), make([]float64, len(times))
			for round := range figures {
				for i, t := range times {
					if t == nil {
						return ""
					}
					ofRound[i] = t[round]
				}
				figures[round] = of(ofRound...)
			}
			x := bench.Median(figures)
			if met == nil {
				return fmt.Sprintf("%.0f", x)
			}
			return r.judge(fmt.Sprintf("%.2f", x), met(x))
		}
		minus, over := func(t ...float64) float64 { return t[0] - t[1] }, func(t ...float64) float64 { return t[0] / t[1] }
		atMost := func(aim float64) func(float64) bool { return func(x float64) bool { return x <= aim } }
		labels := []string{res.order.operation, res.order.size.String()}
		if aim, ok := torchSteps[res.order.operation]; ok {
			share := func(t ...float64) float64 { return (t[0] - t[2]) / (t[1] - t[2]) }
			steps = append(steps, append(labels, median(fake), median(ours), median(gloo), figure(minus, nil, ours, fake),
				figure(minus, nil, gloo, fake), figure(share, atMost(aim), ours, gloo, fake), fmt.Sprint(aim)))
			continue
		}
		row := append(labels, median(floor), median(fake), median(ours), median(gloo), median(res.times[deepSpeed]))
		if res.order.size < leastLargeCall {
			row = append(row, figure(minus, atMost(mostAdded), ours, fake), figure(over, nil, gloo, ours), "")
		} else {
			row = append(row, "", figure(over, func(x float64) bool { return x >= leastOverGloo }, gloo, ours), figure(over, atMost(mostOverGo), ours, floor))
		}
		calls = append(calls, row)
	}
	if len(calls) > 1 {
		r.printTable("PyTorch's calls (2 ranks on 2 cores)", calls)
	}
	if len(steps) > 1 {
		r.printTable("PyTorch's training steps (2 ranks on 2 cores)", steps)
	}
	return nil
}

// steadyHeap has glibc keep the memory of freed tensors. By default it returns some to the kernel, by a rule that turns on
// the heap's layout, so that one process faults in thousands of pages for each step and its twin none.
const steadyHeap = "GLIBC_TUNABLES=glibc.malloc.mmap_threshold=33554432:glibc.malloc.trim_threshold=4294967296"

func torchPeer(name, backend string, pinned bool) *peer {
	return &peer{
		name: name,
		commands: func(r *run, ranks int, cpus []int, socket string) (cmds []*exec.Cmd, err error) {
			if r.PyTorch == "" {
				return nil, errors.New("say where it is installed with --pytorch, or use make compare")
			}
			folder, err := os.MkdirTemp(r.dir, backend)
			bin := filepath.Join(r.PyTorch, "bin")
			program := []string{filepath.Join(bin, "python"), "-Pc", torchWorker, backend, folder, socket}
			if pinned {
				program = r.pinned(cpus, program...)
			}
			for rank := range ranks {
				cmd := command(program)
				cmd.Env = append(os.Environ(), "RANK="+strconv.Itoa(rank), "WORLD_SIZE="+strconv.Itoa(ranks),
					"GLOO_SOCKET_IFNAME=lo", "TUTTI_IFACE=lo", "OMP_NUM_THREADS=1", "PYTHONHASHSEED=0", steadyHeap,
					"PATH="+bin+":"+os.Getenv("PATH"))
				cmds = append(cmds, cmd)
			}
			return cmds, err
		},
	}
}
