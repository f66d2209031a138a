//go:build linux

package main

import (
	_ "embed"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"

	"github.com/tutti/tutti/internal/bench"
)

//go:embed torch_worker.py
var torchWorker string

// orderStep is a training step with DDP, of a network whose parameters take about the order's size.
const orderStep = "ddp_step"

// torchSuites sets tutti's backend for PyTorch against Gloo.
func torchSuites() []suite {
	tutti, gloo := torchPeer("tutti"), torchPeer("gloo")
	of := func(title, operation string, targets [3]float64, sizes ...bench.Size) suite {
		return suite{"torch", 2, 0, []string{operation}, sizes, []table{
			{title, column{"tutti", []*peer{tutti}}, []column{{"Gloo", []*peer{gloo}}}, nil, targets},
		}}
	}
	return []suite{
		of("PyTorch's `all_reduce`, small", "all_reduce", [3]float64{10, 10, 1.5}, 8, bench.KiB, 64*bench.KiB),
		of("PyTorch's `all_reduce`, large", "all_reduce", [3]float64{10, 5, 1.5}, bench.MiB, 16*bench.MiB, 64*bench.MiB),
		of("A DDP step", orderStep, [3]float64{1, 1, 1}, 96*bench.MiB),
	}
}

func torchPeer(backend string) *peer {
	return &peer{
		name: backend + "-torch",
		only: func(o order) bool { return o.operation != orderStep || o.fresh == 1 },
		commands: func(r *run, ranks int, cpus []int, socket string) (cmds []*exec.Cmd, err error) {
			if r.PyTorch == "" {
				return nil, errors.New("say where it is installed with --pytorch, or use make compare")
			}
			folder, err := os.MkdirTemp(r.dir, backend)
			for rank := range ranks {
				cmd := command(r.pinned(cpus, filepath.Join(r.PyTorch, "bin", "python"), "-c", torchWorker, backend, folder, socket))
				cmd.Env = append(os.Environ(), "RANK="+strconv.Itoa(rank), "WORLD_SIZE="+strconv.Itoa(ranks),
					"GLOO_SOCKET_IFNAME=lo", "TUTTI_IFACE=lo", "OMP_NUM_THREADS=1")
				cmds = append(cmds, cmd)
			}
			return cmds, err
		},
	}
}
