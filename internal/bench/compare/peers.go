//go:build linux

package main

import (
	"cmp"
	"crypto/rand"
	"embed"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/tutti/tutti/internal/bench"
)

// A peer is a timing program with its settings.
type peer struct {
	name string

	// commands returns the processes that make up a job whose ranks take orders at socket.
	commands func(r *run, ranks int, cpus []int, socket string) ([]*exec.Cmd, error)

	only func(o order) bool // the orders that it is for; nil for all

	baseline *peer // the same in the build that --baseline names, if it can be
}

var (
	tuttiGo    = tuttiPeer("tutti", nil)
	tuttiAlloc = tuttiPeer("tutti-alloc", []string{"--memory", "alloc"})
	tuttiTCP   = tuttiPeer("tutti-tcp", nil, "TUTTI_TRANSPORT=tcp")

	tuttiC        = cPeer("tutti-c", "blocking")
	tuttiCStarted = cPeer("tutti-c-started", "started")

	openMPIShared = openMPIPeers("openmpi", "--mca pml ob1 --mca btl self,sm")
	openMPIUCX    = openMPIPeers("openmpi-ucx", "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_TLS=sm,self")
	openMPITCP    = openMPIPeers("openmpi-tcp", "--mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo")
	mpich         = []*peer{
		mpichPeer("mpich"),
		mpichPeer("mpich-staged", "-genv", "MPIR_CVAR_CH4_CMA_ENABLE", "0"), // without process_vm_readv
	}
)

// tuttiPeer returns this program's worker, with some flags and variables.
func tuttiPeer(name string, flags []string, env ...string) *peer {
	of := func(name string, program func(*run) string) *peer {
		return &peer{name: name, commands: func(r *run, ranks int, cpus []int, socket string) ([]*exec.Cmd, error) {
			worker := slices.Concat([]string{program(r), "worker", socket}, flags)
			if r.Profile != "" {
				worker = append(worker, "--profile", filepath.Join(r.Profile, name))
			}
			return tuttiJob(r.pinned(cpus, worker...), ranks, env)
		}}
	}
	p := of(name, func(r *run) string { return r.self })
	p.baseline = of(name+"-baseline", func(r *run) string { return r.Baseline })
	return p
}

// cPeer returns a program that calls tutti's C interface in one of the ways that c/tutti.c lists.
func cPeer(name, way string) *peer {
	return &peer{name: name, commands: func(r *run, ranks int, cpus []int, socket string) ([]*exec.Cmd, error) {
		program, err := r.build("tutti", r.Tutti, "tutti")
		if err != nil {
			return nil, err
		}
		return tuttiJob(r.pinned(cpus, program, way, socket), ranks, nil)
	}}
}

// tuttiJob returns the ranks of a program that joins as its environment says.
func tuttiJob(program []string, ranks int, env []string) (cmds []*exec.Cmd, err error) {
	port, err := freePort()
	shared := []string{"WORLD_SIZE=" + strconv.Itoa(ranks), "TUTTI_ADDR=" + loopback(port), "TUTTI_TOKEN=" + rand.Text()}
	for rank := range ranks {
		cmd := command(program)
		cmd.Env = slices.Concat(os.Environ(), shared, env, []string{"RANK=" + strconv.Itoa(rank)})
		cmds = append(cmds, cmd)
	}
	return cmds, err
}

func loopback(port int) string { return "127.0.0.1:" + strconv.Itoa(port) }

// freePort returns a port on loopback that nobody listens on.
func freePort() (int, error) {
	listener, err := net.Listen("tcp", loopback(0))
	if err != nil {
		return 0, err
	}
	return listener.Addr().(*net.TCPAddr).Port, listener.Close()
}

// openMPIPeers returns Open MPI with its own choice of algorithms, and with its ring, which can be
// the faster all-reduce for large messages.
func openMPIPeers(name, settings string) []*peer {
	with := func(settings string) func(*run, int, []int, string) ([]*exec.Cmd, error) {
		return func(r *run, ranks int, cpus []int, socket string) ([]*exec.Cmd, error) {
			program, err := r.build("openmpi", r.OpenMPI, "mpi")
			yield := "0"
			if ranks > len(cpus) {
				yield = "1"
			}
			launcher := []string{
				filepath.Join(r.OpenMPI, "bin", "mpirun"), "--allow-run-as-root", "-n", strconv.Itoa(ranks),
				"--oversubscribe", "--bind-to", "none", "--mca", "mpi_yield_when_idle", yield,
			}
			return []*exec.Cmd{command(launcher, strings.Fields(settings), r.pinned(cpus, program, socket))}, err
		}
	}
	return []*peer{{name: name, commands: with(settings)}, {
		name:     name + "-ring",
		commands: with(settings + " --mca coll_tuned_use_dynamic_rules 1 --mca coll_tuned_allreduce_algorithm 4"),
		only:     func(o order) bool { return o.operation == "all_reduce" && o.size >= 16*bench.KiB },
	}}
}

func mpichPeer(name string, settings ...string) *peer {
	return &peer{name: name, commands: func(r *run, ranks int, cpus []int, socket string) ([]*exec.Cmd, error) {
		program, err := r.build("mpich", r.MPICH, "mpi")
		launcher := []string{filepath.Join(r.MPICH, "bin", "mpiexec"), "-n", strconv.Itoa(ranks), "-bind-to", "none"}
		return []*exec.Cmd{command(launcher, settings, r.pinned(cpus, program, socket))}, err
	}}
}

func command(parts ...[]string) *exec.Cmd {
	argv := slices.Concat(parts...)
	return exec.Command(argv[0], argv[1:]...)
}

//go:embed c
var sources embed.FS

// build compiles the timing program of a library, once, and returns its path. The flag --name gives the prefix.
func (r *run) build(name, prefix, library string) (string, error) {
	if prefix == "" {
		return "", fmt.Errorf("say where it is installed with --%s, or use make compare", name)
	}
	program := filepath.Join(r.dir, name)
	if r.built[program] {
		return program, nil
	}
	if len(r.built) == 0 {
		if err := os.CopyFS(r.dir, sources); err != nil {
			return "", err
		}
	}
	source, lib := library+".c", filepath.Join(prefix, "lib")
	cc := exec.Command(cmp.Or(os.Getenv("CC"), "cc"), "-O3", "-march=native", "-Wall", "-Wextra", "-o", program, filepath.Join(r.dir, "c", source),
		"-I", filepath.Join(prefix, "include"), "-L", lib, "-Xlinker", "-rpath", "-Xlinker", lib, "-l"+library)
	if out, err := cc.CombinedOutput(); err != nil {
		return "", fmt.Errorf("cannot compile %s: %w\n%s", source, err, out)
	}
	r.built[program] = true
	return program, nil
}
