package launch

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/job/address"
	detect "github.com/tutti/tutti/internal/job/launcher"
	"github.com/tutti/tutti/internal/launch/agent"
)

// environment returns the variables to carry to all hosts, and how long a host may be silent.
func (l *launcher) environment() (env []string, timeout time.Duration, err error) {
	chosen, err := Variables(l.Env)
	if err != nil {
		return nil, 0, err
	}
	isSetting := func(entry string) bool { return strings.HasPrefix(entry, "TUTTI_") }
	for _, entry := range slices.Concat(os.Environ(), chosen) {
		if isSetting(entry) {
			env = append(env, entry)
		}
	}
	// A bad setting is refused here once, and not by every rank. Warnings are left to the ranks.
	if err := agent.Apply(env); err != nil {
		return nil, 0, err
	}
	config, err := job.FromEnv(func(c *job.Config) { c.Log = slog.New(slog.DiscardHandler) })
	// Python holds back what it prints to a pipe, and loses it when it is killed.
	env = append(env, "PYTHONUNBUFFERED="+cmp.Or(os.Getenv("PYTHONUNBUFFERED"), "1"))
	for _, name := range []string{"VIRTUAL_ENV", "CONDA_PREFIX", "CONDA_DEFAULT_ENV", "PYTHONPATH", "OMP_NUM_THREADS"} {
		if value, ok := os.LookupEnv(name); ok {
			env = append(env, name+"="+value)
		}
	}
	env = append(env, "TORCH_NCCL_ASYNC_ERROR_HANDLING="+cmp.Or(os.Getenv("TORCH_NCCL_ASYNC_ERROR_HANDLING"), "1"))
	return append(env, chosen...), config.Timeout, err
}

// Variables returns the variables that the user has chosen as NAME=VALUE. A bare NAME has its present value.
func Variables(choices []string) (env []string, err error) {
	for _, choice := range choices {
		name, value, found := strings.Cut(choice, "=")
		if !found {
			value, found = os.LookupEnv(name)
		}
		if name == "" {
			return nil, errors.New("-x has no variable's name; write -x NAME or -x NAME=VALUE")
		} else if !found {
			return nil, fmt.Errorf("-x %s: no such variable is set; export it, or write -x %[1]s=VALUE", name)
		}
		env = append(env, name+"="+value)
	}
	return env, nil
}

// newRunID returns an id that is the same in all attempts, and for all launchers of a job.
func newRunID(job Job) string {
	if job.Share != nil {
		return detect.RunIDPrefix
	}
	return detect.RunIDPrefix + "-" + strings.ToLower(rand.Text()[:12])
}

// rankVariables are those of one of a node's ranks, given by its number there.
func (l *launcher) rankVariables(n *node, local int, meeting rendezvous, store bool) []string {
	return slices.Concat(l.attemptVariables(), meeting.variables(store), n.servers, n.variables(local))
}

// attemptVariables are the same for all ranks of one attempt. They include those of torchrun.
func (l *launcher) attemptVariables() []string {
	hosts := len(l.places)
	if l.Share != nil {
		hosts = l.Share.Nodes
	}
	env := []string{
		"WORLD_SIZE=" + strconv.Itoa(l.size), "ROLE_WORLD_SIZE=" + strconv.Itoa(l.size), "ROLE_NAME=default",
		"GROUP_WORLD_SIZE=" + strconv.Itoa(hosts), "TUTTI_RESTART=" + strconv.Itoa(l.restart),
		"TORCHELASTIC_RESTART_COUNT=" + strconv.Itoa(l.restart), "TORCHELASTIC_MAX_RESTARTS=" + strconv.Itoa(l.Restarts),
		"TORCHELASTIC_RUN_ID=" + l.runID,
	}
	if l.token != "" {
		env = append(env, "TUTTI_TOKEN="+l.token)
	}
	if l.Elastic != nil {
		env = append(env, "TUTTI_ELASTIC="+strconv.Itoa(l.Elastic.Min), "TUTTI_JOIN")
	}
	if l.joins() {
		env = append(env, "TUTTI_JOIN="+address.JoinList(l.shared.hosts(), l.shared.port))
	}
	if l.Debug != nil {
		env = append(env, "TUTTI_TIMEOUT=off")
	}
	return env
}

// variables are those of one of the place's ranks, given by its number there.
func (p place) variables(local int) []string {
	return []string{
		"RANK=" + strconv.Itoa(p.ranks[local]), "ROLE_RANK=" + strconv.Itoa(p.ranks[local]), "GROUP_RANK=" + strconv.Itoa(p.index),
		"LOCAL_RANK=" + strconv.Itoa(local), "LOCAL_WORLD_SIZE=" + strconv.Itoa(len(p.ranks)),
	}
}

// rendezvous is where ranks meet. PyTorch has a port of its own there, since a program may use both.
type rendezvous struct {
	host             string
	others           []string // where else an elastic job may be found
	port, masterPort int
}

func (r rendezvous) hosts() []string { return append([]string{r.host}, r.others...) }

// variables say where ranks meet, and whether they find PyTorch's store there.
func (r rendezvous) variables(store bool) []string {
	master := strconv.Itoa(r.masterPort)
	env := []string{"TUTTI_ADDR=" + address.JoinList(r.hosts(), r.port), "MASTER_ADDR=" + r.host, "MASTER_PORT=" + master}
	if store {
		return append(env, "TORCHELASTIC_USE_AGENT_STORE=True", "TUTTI_STORE_PORT="+master)
	}
	return append(env, agent.NoStore, "TUTTI_STORE_PORT")
}

// sharedRendezvous returns what all launchers of a job take for its rendezvous: addr, or else the port after
// PyTorch's. A port that is given for only one of tutti and PyTorch puts the other next to it.
func sharedRendezvous(addr string) (r rendezvous, err error) {
	master := func(name string) string { return cmp.Or(os.Getenv("PET_"+name), os.Getenv(name)) }
	masterPort := master("MASTER_PORT")
	hosts, ok := []string{master("MASTER_ADDR")}, masterPort != ""
	if addr = cmp.Or(addr, os.Getenv("TUTTI_ADDR")); addr != "" {
		if hosts, r.port, ok = address.SplitList(addr); !ok || r.port == 65535 {
			return r, fmt.Errorf("the rendezvous is %.80q; write HOST:PORT, with a free port of node 0, which must be 1 to 65534", addr)
		}
	}
	if !ok || hosts[0] == "" {
		return r, errors.New("--nodes needs the place where ranks meet; add --addr HOST:PORT, with a free port of node 0")
	}
	r.host, r.others = hosts[0], hosts[1:]
	if r.masterPort, err = strconv.Atoi(masterPort); masterPort != "" && (err != nil || r.masterPort < 1 || r.masterPort > 65534) {
		return r, fmt.Errorf("the rendezvous has the port %q, which must be 1 to 65534", masterPort)
	}
	if r.port == 0 {
		r.port = r.masterPort + 1
	} else if r.masterPort == 0 || r.masterPort == r.port {
		r.masterPort = r.port + 1
	}
	return r, nil
}
