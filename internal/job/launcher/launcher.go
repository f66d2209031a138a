// Package launcher works out, from the environment, which launcher started this process and what it
// says about the job.
package launcher

import (
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
)

// A Placement is a process's place in a job.
type Placement struct {
	Launcher   string // empty if there is none
	Rank, Size int
	OneHost    bool     // all ranks are known to be on this host
	ManyHosts  bool     // they are known not to be
	Hosts      []string // names to try for rank 0's host, if there are any
	Nodes      []string // of a Slurm step. Rank 0 is on the first, unless the step has several parts or the user has placed each task.
	JobID      string   // tells this job from others on the same hosts; no secret
	OuterAddr  bool     // TUTTI_ADDR is that of a tutti run around the launcher, and not this job's
	Channel    *Channel // nil if the launcher has none
}

// RunIDPrefix begins the TORCHELASTIC_RUN_ID of tutti run, which sets the variables of torchrun.
const RunIDPrefix = "tutti-run"

// An environment looks a variable up.
type environment func(name string) string

// A kind is a launcher.
type kind struct {
	name       string
	rank, size []string // variables; the first that is set counts
	localSize  string
	present    func(environment) bool // besides a rank; nil if that is enough
	describe   func(environment, *Placement) error
}

// kinds is in the order of the usual nesting, innermost first.
var kinds = []kind{
	{name: "RANK", rank: []string{"RANK"}, size: []string{"WORLD_SIZE"}, localSize: "LOCAL_WORLD_SIZE", present: isProcessRank, describe: describeMaster},
	{name: "mpirun", rank: []string{"OMPI_COMM_WORLD_RANK"}, size: []string{"OMPI_COMM_WORLD_SIZE"}, localSize: "OMPI_COMM_WORLD_LOCAL_SIZE", describe: describeOpenMPI},
	{name: "mpiexec", rank: []string{"PMI_RANK"}, size: []string{"PMI_SIZE"}, localSize: "MPI_LOCALNRANKS", present: isHydra, describe: describeHydra},
	{name: "srun", rank: []string{"SLURM_PROCID"}, size: []string{"SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"}, present: isSlurmStep, describe: describeSlurm},
	{name: "Kubeflow", rank: []string{"PET_NODE_RANK", "JOB_COMPLETION_INDEX"}, size: []string{"PET_NNODES"}, present: isKubeflow, describe: describeKubeflow},
	{name: "an Indexed Job", rank: []string{"JOB_COMPLETION_INDEX"}, size: []string{"WORLD_SIZE"}, describe: describeMaster},
}

func own(name string) string { return strings.TrimSpace(os.Getenv(name)) }

// Detect describes the innermost launcher. With none, this process is rank 0 of 1.
func Detect() (Placement, error) { return detect(own, ancestors) }

// ByHand is what MASTER_ADDR and MASTER_PORT say, for a process that knows its rank by other means.
func ByHand() Placement {
	var p Placement
	describeMaster(own, &p)
	return p
}

func detect(env environment, ancestors func() []ancestor) (Placement, error) {
	line := sync.OnceValue(ancestors)
	found := slices.DeleteFunc(slices.Clone(kinds), func(k kind) bool {
		_, rank := first(env, k.rank...)
		return rank == "" || k.present != nil && !k.present(env) || k.name == "srun" && isTyped(env, line)
	})
	if len(found) == 0 {
		return Placement{Size: 1}, checkAlone(env)
	}
	slices.SortStableFunc(found, func(a, b kind) int {
		return depth(env, line(), slices.Concat(a.rank, a.size)...) - depth(env, line(), slices.Concat(b.rank, b.size)...)
	})
	p, err := found[0].read(env)
	if env("TUTTI_RESTART") != "" && p.Launcher != "RANK" { // both tutti run and another launcher are about
		p.OuterAddr = p.Launcher != "torchrun" || depth(env, line(), "TORCHELASTIC_RUN_ID") < depth(env, line(), "TUTTI_ADDR")
	}
	if found[0].name != "RANK" || env("MASTER_ADDR") != "" || env("TUTTI_ADDR") != "" && err == nil {
		return p, err
	}
	// A script has copied a launcher's rank to RANK, and left the rest to that launcher.
	for _, k := range found[1:] {
		if outer, bad := k.read(env); bad == nil && strconv.Itoa(outer.Rank) == env("RANK") && (outer.Size == p.Size || env("WORLD_SIZE") == "") {
			return outer, nil
		}
	}
	return p, err
}

// checkAlone refuses a size that comes without a rank, and the rank of a launcher that gives no size.
func checkAlone(env environment) error {
	// An MPI library that runs alone sets PMIX_RANK=0 itself.
	if name, rank := first(env, "PMI_ID", "PALS_RANKID", "PMIX_RANK"); name != "" && name+rank != "PMIX_RANK0" {
		return fmt.Errorf("%s is set, by a launcher that does not say the job's size; set RANK, WORLD_SIZE and TUTTI_ADDR, "+
			"or run mpiexec without -pmi-port", name)
	}
	if name, size := first(env, "WORLD_SIZE", "PET_NNODES"); size != "" && size != "1" {
		return fmt.Errorf("%s=%.40q is set, but RANK is not; set it, or unset %s to run alone", name, size, name)
	}
	return nil
}

// depth counts the ancestors in which those variables were already as they are here. The innermost
// launcher's have the fewest.
func depth(env environment, line []ancestor, names ...string) int {
	for n, a := range line {
		if slices.ContainsFunc(names, func(name string) bool { return a.env(name) != env(name) }) {
			return n
		}
	}
	return len(line)
}

func (k kind) read(env environment) (Placement, error) {
	rankName, rank := first(env, k.rank...)
	sizeName, size := first(env, k.size...)
	if size == "" {
		return Placement{}, fmt.Errorf("%s is set, but %s is not; set it to the number of ranks", rankName, k.size[0])
	}
	if least, most, isRange := strings.Cut(size, ":"); isRange && least == most {
		size = most // how Kubeflow writes an elastic job that is not
	}
	p := Placement{Launcher: k.name}
	var badRank, badSize error
	p.Rank, badRank = number(rankName, rank, 0)
	p.Size, badSize = number(sizeName, size, 1)
	if err := errors.Join(badRank, badSize); err != nil {
		return Placement{}, err
	}
	if p.Rank >= p.Size {
		return Placement{}, fmt.Errorf("%s=%d does not fit %s=%d: ranks count from 0", rankName, p.Rank, sizeName, p.Size)
	}
	if local := env(k.localSize); local != "" {
		p.OneHost, p.ManyHosts = local == size, local != size
	}
	err := k.describe(env, &p)
	return p, err
}

func number(name, text string, least int) (int, error) {
	n, err := strconv.Atoi(text)
	if err != nil || n < least || n > math.MaxInt32 {
		return 0, fmt.Errorf("%s=%.40q: write a whole number, %d or more", name, text, least)
	}
	return n, nil
}

// first returns the first of the variables that is set.
func first(env environment, names ...string) (name, value string) {
	for _, name := range names {
		if value := env(name); value != "" {
			return name, value
		}
	}
	return "", ""
}

// addHost adds a name of rank 0's host.
func (p *Placement) addHost(host string) {
	if host = strings.Trim(host, "[]"); host != "" && !slices.Contains(p.Hosts, host) {
		p.Hosts = append(p.Hosts, host)
	}
}

// isProcessRank is false where Kubeflow's operator has set RANK to the number of the pod. Its WORLD_SIZE
// then counts processes that nobody has started.
func isProcessRank(env environment) bool {
	return env("LOCAL_RANK") != "" || env("PET_NNODES") == "" || env("PET_NODE_RANK") != env("RANK")
}

// describeMaster reads the variables of torchrun, which scripts and other launchers set too. The host
// is no part of the job's id, as its name may differ from rank to rank.
func describeMaster(env environment, p *Placement) error {
	p.addHost(env("MASTER_ADDR"))
	if len(p.Hosts) > 0 {
		p.JobID = strings.Join([]string{"master", env("MASTER_PORT"), env("TORCHELASTIC_RUN_ID")}, " ")
	}
	if id := env("TORCHELASTIC_RUN_ID"); p.Launcher == "RANK" && id != "" && !strings.HasPrefix(id, RunIDPrefix) {
		p.Launcher = "torchrun"
	}
	return nil
}

func isKubeflow(env environment) bool { return env("PET_NNODES") != "" || env("PET_NODE_RANK") != "" }

func describeKubeflow(env environment, p *Placement) error {
	_, host := first(env, "PET_MASTER_ADDR", "MASTER_ADDR")
	_, port := first(env, "PET_MASTER_PORT", "MASTER_PORT")
	if host == "" {
		var err error
		if host, port, err = net.SplitHostPort(env("PET_RDZV_ENDPOINT")); err != nil {
			host = env("PET_RDZV_ENDPOINT")
		}
	}
	p.addHost(host)
	p.JobID = "kubeflow " + port
	return nil
}

func describeOpenMPI(env environment, p *Placement) error {
	describeMaster(env, p)
	if namespace := env("PMIX_NAMESPACE"); namespace != "" {
		p.JobID = "mpirun " + namespace
		// A server of version 3 crashes if it fetches a value before the first rank of its host has connected.
		second := strings.HasPrefix(env("PMIX_VERSION"), "3.") && env("OMPI_COMM_WORLD_LOCAL_RANK") != "0"
		p.Channel = &Channel{p.Rank, p.Launcher, second, func(value string) (string, error) { return broadcastPMIx(p.Rank, second, value) }}
	}
	return nil
}

// isHydra is false where srun itself speaks PMI, and has said more in its own variables.
func isHydra(env environment) bool {
	return env("MPI_LOCALNRANKS") != "" || !isSlurmStep(env) || env("PMI_RANK") != env("SLURM_PROCID") || env("PMI_JOBID") == ""
}

func describeHydra(env environment, p *Placement) error {
	describeMaster(env, p)
	if fd, err := strconv.Atoi(env("PMI_FD")); err == nil {
		if p.OneHost {
			p.JobID = fmt.Sprint("mpiexec ", firstWithout("PMI_FD")) // the launcher's proxy
		}
		// Some other launchers that speak PMI leave a question to the name service unanswered.
		names := env("MPI_LOCALNRANKS") != ""
		p.Channel = &Channel{p.Rank, p.Launcher, false, func(value string) (string, error) { return broadcastPMI(fd, p.Rank, names, value) }}
	}
	return nil
}
