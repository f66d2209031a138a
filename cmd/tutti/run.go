package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/alecthomas/kong"

	"github.com/tutti/tutti/internal/job/launcher"
	"github.com/tutti/tutti/internal/launch"
	"github.com/tutti/tutti/internal/launch/agent"
	"github.com/tutti/tutti/internal/launch/hostfile"
)

type runCommand struct {
	Ranks    *int     `short:"n" placeholder:"N" help:"Start N ranks. With hosts, the default is one for each slot."`
	Hosts    []string `short:"H" sep:"none" xor:"hosts" placeholder:"A:4,B:4" help:"Start ranks on these hosts, through ssh."`
	Hostfile *string  `xor:"hosts" placeholder:"FILE" help:"Read the hosts from a file in Open MPI's, MPICH's, Horovod's or a scheduler's form."`
	Copy     copyFlag `help:"Ship the program to hosts that lack it. Each --copy=PATH ships a file or folder too."`
	Env      []string `short:"x" sep:"none" placeholder:"NAME[=VALUE]" help:"Set a variable for all ranks, or carry it to other hosts. TUTTI_ variables always travel."`
	Servers  int      `placeholder:"S" help:"Start S parameter servers too, dealt out to the hosts in turn."`
	NCCL     bool     `name:"nccl" help:"Put tutti in the place of NCCL, and let ranks share GPUs if they outnumber them."`
	Gloo     bool     `help:"Give tutti to a PyTorch script that names Gloo, or no backend."`
	GPU      *string  `name:"gpu" placeholder:"HOST:PORT" help:"Use the GPUs of this server, with tutti in the place of NCCL and CUDA. With local, start a private one on this host."`

	KeepGoing bool      `help:"When a rank fails, let the others run."`
	Restarts  int       `placeholder:"K" help:"When the job fails, restart all ranks, up to K times. A parameter server that dies is restarted alone, as often."`
	Debug     *int      `placeholder:"RANK" help:"Give this rank the terminal, and suspend the liveness timeouts."`
	Grace     *duration `placeholder:"30s" help:"How long ranks have to end before they are killed."`
	NoBind    bool      `help:"Do not give each rank its own share of the cores."`
	Unmarked  bool      `help:"Do not mark lines of output with their rank."`

	Elastic *int    `group:"Surviving failures" placeholder:"MIN" help:"Replace lost ranks and hosts, and go on while MIN ranks live."`
	Join    *string `group:"Surviving failures" placeholder:"HOST:PORT" help:"Add the ranks to the elastic job that has a member there."`
	Port    *int    `group:"Surviving failures" placeholder:"P" help:"The port of an elastic job, on all its hosts. Default: any free one."`

	Nodes    *int   `group:"One node's share of a larger job" placeholder:"M" help:"The job has M nodes of N ranks each. Default: $$PET_NNODES."`
	NodeRank *int   `group:"One node's share of a larger job" placeholder:"K" help:"This is node K, from 0. Default: $$PET_NODE_RANK."`
	Addr     string `group:"One node's share of a larger job" placeholder:"HOST:PORT" help:"A free port of node 0. Default: $$TUTTI_ADDR, or the port after $$MASTER_PORT."`

	Program program `arg:"" passthrough:"partial" help:"The program and its arguments."`
}

func (runCommand) Help() string {
	return "In an allocation of Slurm, PBS, LSF or SGE, the hosts are those of the allocation. " +
		"Otherwise, without -n or hosts, the program takes the place of this process, as one rank of whatever launched it."
}

func (c *runCommand) Run() error {
	job, err := c.job()
	if err != nil {
		return err
	}
	if c.Gloo {
		job.Env = append(job.Env, "TUTTI_GLOO=1")
	}
	starts := c.Ranks != nil || job.Hosts != nil
	if !starts && (c.Copy.given || c.KeepGoing || c.Restarts != 0 || c.Servers != 0 || c.Debug != nil || c.Grace != nil || job.Share != nil || job.Elastic != nil) {
		return errors.New("these options are for ranks that tutti run starts; add -n N or hosts")
	}
	if c.GPU != nil && *c.GPU == "local" {
		var stop func()
		if *c.GPU, stop, err = serveLocally(&job); err != nil {
			return err
		}
		defer stop()
		if !starts {
			return runBeside(*c.GPU, job.Command)
		}
	}
	if c.GPU != nil {
		err = withServer(&job, *c.GPU)
	} else if c.NCCL {
		err = withNCCL(&job)
	}
	if err != nil {
		return err
	} else if starts {
		return runJob(job)
	}
	status, err := launch.Become(job)
	fmt.Fprintln(os.Stderr, "tutti:", err)
	return exitCode(status)
}

func (c *runCommand) job() (job launch.Job, err error) {
	job = launch.Job{
		Env: c.Env, Copy: c.Copy.given, Files: c.Copy.paths, KeepGoing: c.KeepGoing, Restarts: c.Restarts,
		Debug: c.Debug, NoBind: c.NoBind, Unmarked: c.Unmarked, Servers: c.Servers,
	}
	if job.Command, err = c.Program.words(); err != nil {
		return job, err
	}
	if c.Ranks != nil {
		if job.Ranks = *c.Ranks; job.Ranks < 1 {
			return job, fmt.Errorf("-n is %d, and must be at least 1", job.Ranks)
		}
	}
	if c.Grace != nil {
		job.Grace = cmp.Or(time.Duration(*c.Grace), time.Nanosecond) // 0 would be the default
	}
	if job.Elastic, err = c.elastic(); err != nil {
		return job, err
	}
	if c.Hostfile != nil {
		job.Hosts, err = hostfile.Read(*c.Hostfile)
	} else if c.Hosts != nil {
		job.Hosts, err = c.listedHosts(job.Command)
	}
	if err == nil {
		job.Share, err = c.share()
	}
	if err == nil && job.Hosts == nil && job.Share == nil {
		err = c.allocate(&job)
	}
	withPython(&job)
	return job, err
}

func (c *runCommand) elastic() (*launch.Elastic, error) {
	switch {
	case c.Elastic == nil && c.Join != nil:
		return nil, errors.New("--join adds ranks to an elastic job; add --elastic MIN, with the MIN of the first tutti run")
	case c.Elastic == nil && c.Port != nil:
		return nil, errors.New("--port is that of an elastic job; add --elastic MIN, or name the ports of any job in TUTTI_PORTS")
	case c.Elastic == nil:
		return nil, nil
	}
	elastic := &launch.Elastic{Min: *c.Elastic}
	if c.Join != nil {
		if elastic.Join = *c.Join; elastic.Join == "" {
			return nil, errors.New("--join is empty; write a member's host and the job's port, such as node1:29400")
		}
	}
	if c.Port != nil {
		if elastic.Port = *c.Port; elastic.Port == 0 {
			return nil, errors.New("--port is 0; leave it out for any free port")
		}
	}
	return elastic, nil
}

func (c *runCommand) listedHosts(command []string) ([]hostfile.Host, error) {
	hosts, err := hostfile.ParseList(c.Hosts...)
	if info, missing := os.Stat(c.Hosts[0]); err != nil && missing == nil && !info.IsDir() {
		return nil, fmt.Errorf("%s is a file; write --hostfile %[1]s", c.Hosts[0])
	}
	if c.Program[0] != "--" && slices.Contains(command, "--") && !strings.Contains(command[0], "/") {
		if _, missing := agent.Find(command[0]); missing != nil {
			return nil, fmt.Errorf("%q is no program here; if it is a host, put commas between the hosts, and no spaces", command[0])
		}
	}
	return hosts, err
}

// allocate gives the job the hosts of a scheduler's allocation, unless another launcher has started this process or
// is about to be started by it.
func (c *runCommand) allocate(job *launch.Job) error {
	if place, err := launcher.Detect(); err != nil || place.Launcher != "" {
		return nil
	}
	if c.Ranks == nil && slices.ContainsFunc(job.Command, isLauncher) {
		return nil
	}
	hosts, err := hostfile.Allocation(context.Background())
	// salloc leaves its user on the login node. The other schedulers run a job's script on its first host.
	outside := os.Getenv("SLURM_JOB_NODELIST") != "" && os.Getenv("SLURMD_NODENAME") == ""
	if len(hosts) > 1 || len(hosts) == 1 && (outside || c.Ranks == nil && hosts[0].Slots > 1) {
		job.Hosts, job.Allocated = hosts, true
	}
	return err
}

func isLauncher(word string) bool {
	return slices.Contains([]string{"srun", "mpirun", "mpiexec", "torchrun", "torch.distributed.run", "accelerate", "deepspeed"}, filepath.Base(word))
}

// share returns this node's place in a larger job, if the flags give it one or, as for torchrun, Kubeflow does.
func (c *runCommand) share() (*launch.Share, error) {
	nodes, node := c.Nodes, c.NodeRank
	if c.Ranks != nil && c.Hosts == nil && c.Hostfile == nil && c.Join == nil {
		var errNodes, errNode error
		if nodes == nil {
			nodes, errNodes = numberIn("PET_NNODES")
		}
		if node == nil {
			node, errNode = numberIn("PET_NODE_RANK")
		}
		if err := cmp.Or(errNodes, errNode); err != nil {
			return nil, err
		}
	}
	switch {
	case nodes == nil && (node != nil || c.Addr != ""):
		return nil, errors.New("a node's rank or an address is given, but not how many nodes there are; add --nodes M")
	case nodes == nil || *nodes == 1 && (c.NodeRank == nil || *node == 0) && c.Addr == "":
		return nil, nil
	case node == nil:
		return nil, fmt.Errorf("the job has %d nodes, but which is this one? Add --node-rank K", *nodes)
	}
	return &launch.Share{Node: *node, Nodes: *nodes, Addr: c.Addr}, nil
}

// numberIn returns the number in a variable, or nil if that is not set.
func numberIn(name string) (*int, error) {
	text := os.Getenv(name)
	if text == "" {
		return nil, nil
	}
	if least, most, _ := strings.Cut(text, ":"); least == most { // an elastic job of a fixed size
		text = most
	}
	n, err := strconv.Atoi(text)
	if err != nil {
		return nil, fmt.Errorf("%s is %q, and must be one whole number", name, text)
	}
	return &n, nil
}

// runJob runs a job, and returns its outcome as a command does.
func runJob(job launch.Job) error {
	status, err := launch.Run(job)
	if err == nil && status != 0 {
		return exitCode(status)
	}
	return err
}

// program is the end of a command line. It keeps its words as they are; kong's own decoding passes them
// through JSON, which mangles whatever is not UTF-8.
type program []string

func (p *program) Decode(ctx *kong.DecodeContext) error {
	for !ctx.Scan.Peek().IsEOL() {
		*p = append(*p, fmt.Sprint(ctx.Scan.Pop().Value))
	}
	return nil
}

func (p program) words() ([]string, error) {
	if len(p) > 0 && p[0] == "--" {
		p = p[1:]
	}
	if len(p) == 0 || p[0] == "" {
		return nil, errors.New("no program is given; write it after --")
	}
	return p, nil
}

// duration is a time, in seconds if it has no unit.
type duration time.Duration

func (d *duration) UnmarshalText(text []byte) error {
	parsed, err := time.ParseDuration(string(text))
	if err != nil {
		parsed, err = time.ParseDuration(string(text) + "s")
	}
	if *d = duration(parsed); err != nil {
		return fmt.Errorf("%q is no time such as 30s or 2m", text)
	}
	return nil
}

// copyFlag is --copy, which may have a path: after "=", or as the next word if "--" marks where the program begins.
type copyFlag struct {
	given bool
	paths []string
}

func (*copyFlag) IsBool() bool { return true }

func (f *copyFlag) Decode(ctx *kong.DecodeContext) error {
	f.given = true
	next := ctx.Scan.Peek()
	marked := slices.ContainsFunc(ctx.Scan.PeekAll(), func(t kong.Token) bool { return t.Value == "--" })
	if next.Type == kong.FlagValueToken || marked && next.IsValue() {
		path := fmt.Sprint(ctx.Scan.Pop().Value)
		if path == "" {
			return errors.New("the path is empty")
		}
		f.paths = append(f.paths, path)
	}
	return nil
}

// agentCommand is what tutti run starts on each host.
type agentCommand struct {
	Speaks *int `help:"Only check that this build speaks the given protocol."`
	Child  bool `help:"Be the agent, and not its watchdog."`
}

func (c *agentCommand) Run() error {
	switch {
	case c.Child:
		agent.Serve()
	case c.Speaks == nil:
		return agent.Watchdog("agent", "--child")
	case *c.Speaks != agent.Protocol:
		return fmt.Errorf("this agent speaks protocol %d", agent.Protocol)
	}
	return nil
}
