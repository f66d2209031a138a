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

// torchSuites sets tutti's backend for PyTorch against Gloo. That has threads of its own, which can do better
// without pinning.
func torchSuites() []suite {
	tutti, gloo := []*peer{torchPeer("tutti-torch", "tutti", true)}, []*peer{torchPeer("gloo", "gloo", true), torchPeer("gloo-unpinned", "gloo", false)}
	of := func(title, operation string, least aims, sizes ...bench.Size) suite {
		return suite{
			name: "torch", ranks: 2, operations: []string{operation}, sizes: sizes,
			tables: []table{{title, column{"tutti", tutti}, column{"Gloo", gloo}, least}},
		}
	}
	return []suite{
		of("PyTorch's `all_reduce`, small", "all_reduce", aims{10, 10, 1.5}, 8, bench.KiB, 64*bench.KiB),
		of("PyTorch's `all_reduce`, large", "all_reduce", aims{10, 5, 1.5}, bench.MiB, 16*bench.MiB, 64*bench.MiB),
		of("A DDP step", orderStep, aims{1, 1, 1}, 96*bench.MiB),
	}
}

func torchPeer(name, backend string, pinned bool) *peer {
	return &peer{
		name: name,
		commands: func(r *run, ranks int, cpus []int, socket string) (cmds []*exec.Cmd, err error) {
			if r.PyTorch == "" {
				return nil, errors.New("say where it is installed with --pytorch, or use make compare")
			}
			folder, err := os.MkdirTemp(r.dir, backend)
			program := []string{filepath.Join(r.PyTorch, "bin", "python"), "-Pc", torchWorker, backend, folder, socket}
			if pinned {
				program = r.pinned(cpus, program...)
			}
			for rank := range ranks {
				cmd := command(program)
				cmd.Env = append(os.Environ(), "RANK="+strconv.Itoa(rank), "WORLD_SIZE="+strconv.Itoa(ranks),
					"GLOO_SOCKET_IFNAME=lo", "TUTTI_IFACE=lo", "OMP_NUM_THREADS=1")
				cmds = append(cmds, cmd)
			}
			return cmds, err
		},
	}
}
