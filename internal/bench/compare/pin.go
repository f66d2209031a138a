//go:build linux

package main

import (
	"cmp"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// pinCommand stands between a launcher and a rank, so that every launcher's ranks are pinned alike.
type pinCommand struct {
	CPUs    []int    `name:"cpus"`
	Program []string `arg:"" passthrough:""`
}

func (p *pinCommand) Run() error {
	rank, err := strconv.Atoi(cmp.Or(os.Getenv("OMPI_COMM_WORLD_RANK"), os.Getenv("PMI_RANK"), os.Getenv("RANK")))
	if err != nil {
		return fmt.Errorf("the launcher gave no rank: %w", err)
	}
	cpu := p.CPUs[rank%len(p.CPUs)]
	var set unix.CPUSet
	set.Set(cpu)
	runtime.LockOSThread() // the program inherits the affinity of the thread that starts it
	if err := unix.SchedSetaffinity(0, &set); err != nil {
		return fmt.Errorf("cannot run on processor %d: %w", cpu, err)
	}
	return unix.Exec(p.Program[0], p.Program, os.Environ())
}

// pinned returns a command line that runs a rank on its one of cpus.
func (r *run) pinned(cpus []int, program ...string) []string {
	var list []string
	for _, cpu := range cpus {
		list = append(list, strconv.Itoa(cpu))
	}
	return append([]string{r.self, "pin", "--cpus", strings.Join(list, ",")}, program...)
}

// usableCores returns one processor of each core that this process may use.
func usableCores() (cpus []int, err error) {
	var set unix.CPUSet
	if err := unix.SchedGetaffinity(0, &set); err != nil {
		return nil, err
	}
	seen := map[string]bool{}
	for cpu, left := 0, set.Count(); left > 0; cpu++ {
		if !set.IsSet(cpu) {
			continue
		}
		left--
		siblings, err := os.ReadFile(fmt.Sprintf("/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu))
		if err != nil || !seen[string(siblings)] {
			cpus = append(cpus, cpu)
		}
		seen[string(siblings)] = true
	}
	return cpus, nil
}
