package main

import (
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/tutti/tutti/internal/launch"
	"github.com/tutti/tutti/internal/remotegpu"
)

// withServer has a job's program use the GPUs of a server. A Go program needs only the address. Others need tutti's
// libnccl and its stand-ins for CUDA, which each rank puts on its path as for [withNCCL].
func withServer(job *launch.Job, addr string) error {
	addr, err := remotegpu.ParseAddr(strings.TrimSpace(addr))
	if err != nil {
		return err
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	if hasOwnRuntime(job.Command[0]) {
		return fmt.Errorf("%s has CUDA's runtime linked in, and so cannot use a server; build it with nvcc --cudart=shared", job.Command[0])
	}
	job.Env = append(job.Env, "TUTTI_GPU="+addr)
	libraries, err := findStandIns(filepath.Dir(self))
	if job.Copy {
		err = errors.New("--copy cannot ship tutti's libraries; install tutti at one path on all hosts")
	}
	switch {
	case err != nil:
		if name := cudaLibraryOf(job.Command[0]); name != "" {
			return fmt.Errorf("%s links %s, but %w", job.Command[0], name, err)
		}
		return nil
	case job.Ranks > 0 || job.Hosts != nil:
		job.Command = append([]string{self, "run", "--gpu", addr, "--"}, job.Command...)
		return nil
	}
	if err := applyVariables(job); err != nil {
		return err
	}
	job.Env = preload(libraries...)
	os.Unsetenv("CUDA_VISIBLE_DEVICES") // it is about this host's GPUs, but PyTorch would apply it to the server's
	return nil
}

// standIns are preloaded, since programs name NVIDIA's own folders. That for NVML lies beside them, and is found there.
var standIns = []string{"libcudart.so.13", "libcudart.so.12", "libcuda.so.1", "libcublas.so.13", "libcublasLt.so.13", "libcudnn.so.9"}

// findStandIns returns those that are installed, and tutti's libnccl.
func findStandIns(bin string) (libraries []string, err error) {
	nccl, err := findNCCL(bin)
	if err != nil {
		return nil, err
	}
	for _, name := range standIns {
		path := filepath.Join(filepath.Dir(nccl), "remote", name)
		if _, err := os.Stat(path); err == nil {
			libraries = append(libraries, path)
		}
	}
	if len(libraries) == 0 {
		return nil, fmt.Errorf("tutti's CUDA runtime is not in %s; run make lib", filepath.Join(filepath.Dir(nccl), "remote"))
	}
	return append(libraries, nccl), nil
}

func openProgram(name string) (*elf.File, error) {
	path, _ := exec.LookPath(name)
	return elf.Open(path)
}

// hasOwnRuntime reports whether a program is seen to have kernels that it registers with no library.
func hasOwnRuntime(program string) bool {
	file, err := openProgram(program)
	if err != nil {
		return false
	}
	defer file.Close()
	imported, _ := file.ImportedSymbols()
	return file.Section(".nvFatBinSegment") != nil &&
		!slices.ContainsFunc(imported, func(s elf.ImportedSymbol) bool { return s.Name == "__cudaRegisterFatBinary" })
}

// cudaLibraryOf returns the CUDA runtime or the NCCL that a program links, if it can tell.
func cudaLibraryOf(program string) string {
	file, err := openProgram(program)
	if err != nil {
		return ""
	}
	defer file.Close()
	names, _ := file.ImportedLibraries()
	if i := slices.IndexFunc(names, func(name string) bool {
		return strings.HasPrefix(name, "libcudart.so") || name == ncclName
	}); i >= 0 {
		return names[i]
	}
	return ""
}
