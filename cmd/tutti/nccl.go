package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/launch"
	"github.com/tutti/tutti/internal/launch/agent"
)

const ncclName = "libnccl.so.2"

// withNCCL has a job's program use tutti's libnccl. The variables for that depend on a rank's host, so each rank
// of a larger job is this command once more, which sets them and becomes the program.
func withNCCL(job *launch.Job) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	library, err := findNCCL(filepath.Dir(self))
	switch {
	case err != nil:
		return err
	case job.Copy:
		return errors.New("--copy cannot ship the libraries of --nccl; install tutti at one path on all hosts")
	case job.Ranks > 0 || job.Hosts != nil:
		job.Command = append([]string{self, "run", "--nccl", "--"}, job.Command...)
		return nil
	}
	if err := applyVariables(job); err != nil {
		return err
	}
	gpus := func() int {
		n, _ := driver.Count() // a program on host memory needs none
		return n
	}
	job.Env = append(preload(library), shareGPUs(gpus)...)
	return nil
}

// applyVariables gives this process the variables that the user has chosen for the job.
func applyVariables(job *launch.Job) error {
	chosen, err := launch.Variables(job.Env)
	if err != nil {
		return err
	}
	return agent.Apply(chosen)
}

// findNCCL looks where make lib, the Python package and an installation put the library.
func findNCCL(bin string) (string, error) {
	for _, dir := range []string{filepath.Join(bin, "lib"), filepath.Join(bin, "../lib")} {
		_, noNCCL := os.Stat(filepath.Join(dir, ncclName))
		_, noTutti := os.Stat(filepath.Join(dir, "libtutti.so")) // without it, that is NVIDIA's
		switch {
		case noNCCL != nil || noTutti != nil:
		case strings.ContainsAny(dir, ":;$"):
			return "", fmt.Errorf("the dynamic loader cannot take the path %q; move tutti to one without : ; and $", dir)
		default:
			return filepath.Join(dir, ncclName), nil
		}
	}
	return "", fmt.Errorf("tutti's %s is not in lib or ../lib beside %s; run make lib, or install the Python package", ncclName, filepath.Join(bin, "tutti"))
}

// preload returns the variables that make libraries win, even over a program's own run path.
func preload(libraries ...string) []string {
	var dirs, names []string
	for _, library := range libraries {
		if dirs = append(dirs, filepath.Dir(library)); strings.Contains(library, " ") { // which would split the entry
			library = filepath.Base(library)
		}
		names = append(names, library)
	}
	first := func(name string, entries []string) string {
		return name + "=" + strings.TrimSuffix(strings.Join(entries, ":")+":"+os.Getenv(name), ":")
	}
	return []string{first("LD_LIBRARY_PATH", slices.Compact(dirs)), first("LD_PRELOAD", names)}
}

// sharedGPU returns this rank's GPU, if the ranks of its host outnumber the GPUs.
func sharedGPU(count func() int) (index int, shared bool) {
	rank, badRank := strconv.Atoi(os.Getenv("LOCAL_RANK"))
	ranks, badRanks := strconv.Atoi(os.Getenv("LOCAL_WORLD_SIZE"))
	if badRank != nil || badRanks != nil || rank < 0 || rank >= ranks || ranks == 1 {
		return 0, false
	}
	gpus := count()
	return rank * gpus / ranks, gpus > 0 && ranks > gpus
}

// shareGPUs shows a rank that shares its GPU only that one, as its number 0.
func shareGPUs(count func() int) []string {
	index, shared := sharedGPU(count)
	if !shared {
		return nil
	}
	device := strconv.Itoa(index)
	if list := os.Getenv("CUDA_VISIBLE_DEVICES"); list != "" {
		device = strings.TrimSpace(strings.Split(list, ",")[index])
	}
	return []string{"CUDA_VISIBLE_DEVICES=" + device, "LOCAL_RANK=0"}
}
