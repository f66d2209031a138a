package launch

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/tutti/tutti/internal/launch/agent"
)

// slowLogin is when the user is told which host holds the start up.
const slowLogin = 10 * time.Second

// loginLimit is how long a host may take over one step of getting ready. ssh's own limit comes first, and names a better
// cause.
func loginLimit(timeout time.Duration) time.Duration {
	if timeout == 0 {
		return 0
	}
	return 2*timeout + 3*time.Second
}

// outcome is how one attempt at a job ended.
type outcome struct {
	status      int
	restartable bool // ranks ran and failed, and nobody asked for the end
	hurried     bool // somebody did
}

// attempt runs the job once, with fresh agents, ports and token.
func (l *launcher) attempt(restart int) outcome {
	if l.restart, l.token = restart, ""; l.Share == nil && !l.hasOutsideServers() {
		l.token = rand.Text() // the launchers of shares cannot agree on one, so their ranks find one themselves
	}
	ctx, hangUp := context.WithCancel(context.Background())
	restoreTerminal := noteTerminal()
	nodes, err := l.startNodes(ctx)
	started := false
	defer func() {
		hangUp()
		for _, n := range nodes {
			n.hangUp() // one that came later has a context of its own
		}
		limit, cancel := context.WithTimeout(context.Background(), hangUpLimit)
		defer cancel()
		for _, n := range nodes {
			n.await(limit)
		}
		if !started && len(l.Hosts) > 0 {
			restoreTerminal()
		}
	}()
	prepared := make(chan error, 1)
	var meeting []rendezvous
	go func() {
		if err == nil {
			meeting, err = l.prepare(nodes)
		}
		if err == nil && l.Elastic != nil {
			err = l.meetElastic(nodes, meeting)
		}
		prepared <- err
	}()
	for {
		select {
		case sig := <-l.signals:
			if agent.Ends(sig) {
				for _, n := range nodes {
					n.abandon()
				}
				return outcome{status: 128 + int(sig.(syscall.Signal)), hurried: true}
			}
		case err := <-prepared:
			if err != nil {
				l.console.say("%v", err)
				return outcome{status: statusOf(err)}
			}
			started = true
			l.startRanks(nodes, meeting)
			return l.supervise(ctx, nodes, meeting)
		}
	}
}

// startNodes starts a process for each host, and returns those that it could start.
func (l *launcher) startNodes(ctx context.Context) (nodes []*node, err error) {
	commands, proxied := make([]*exec.Cmd, len(l.places)), make([]bool, len(l.places))
	err = inParallel(l.places, func(i int, p place) (err error) {
		commands[i], proxied[i], err = l.agentCommand(ctx, p)
		return err
	})
	for i := 0; i < len(l.places) && err == nil; i++ {
		var n *node
		p := l.places[i]
		if n, err = startNode(ctx, p, commands[i], l.console.hostStream(p.host.Name)); err == nil {
			n.proxied, nodes = proxied[i], append(nodes, n)
		}
	}
	if errors.Is(err, syscall.EMFILE) {
		err = fmt.Errorf("%w; raise ulimit -n", err)
	}
	return nodes, err
}

// agentCommand returns the command that is a host's agent, or leads to it, and whether that waits for its turn.
func (l *launcher) agentCommand(ctx context.Context, p place) (cmd *exec.Cmd, proxied bool, err error) {
	if p.remote {
		return remoteAgent(ctx, p.host, l.setup.Timeout)
	}
	self, err := agent.Self()
	return localAgent(self), false, err
}

// inParallel calls do for all items at once. It returns at the first error, and leaves the other calls running.
func inParallel[T any](items []T, do func(int, T) error) error {
	results := make(chan error, len(items))
	for i, item := range items {
		go func() { results <- do(i, item) }()
	}
	for range items {
		if err := <-results; err != nil {
			return err
		}
	}
	return nil
}

// eachNode is inParallel with errors that say which host is at fault, and why.
func (l *launcher) eachNode(nodes []*node, do func(int, *node) error) error {
	return inParallel(nodes, func(i int, n *node) error { return l.onHost(n, n.explain(do(i, n))) })
}

// onHost names the host in an error, if the user has named hosts.
func (l *launcher) onHost(n *node, err error) error {
	if err == nil || len(l.Hosts) == 0 {
		return err
	}
	if n.remote && statusOf(err) == agent.StatusNotFound {
		err = fmt.Errorf("%w; --copy ships a program", err)
	} else if info, missing := os.Stat(n.host.Name); n.conn == nil && missing == nil && !info.IsDir() {
		err = fmt.Errorf("%w; to read the hosts from that file, write --hostfile %s", err, n.host.Name)
	}
	return fmt.Errorf("cannot start on %s: %w", n.host.Name, err)
}

// prepare makes all hosts ready, and returns where each finds the rendezvous. No rank starts unless all can.
func (l *launcher) prepare(nodes []*node) ([]rendezvous, error) {
	err := l.eachNode(nodes, func(_ int, n *node) (err error) {
		n.ready, err = l.setUp(n)
		return err
	})
	if err == nil {
		err = l.findServers(nodes)
	}
	if err != nil {
		return nil, err
	}
	if i := slices.IndexFunc(nodes, func(n *node) bool { return n.ready.Program != nodes[0].ready.Program }); i > 0 && !l.Copy && l.setup.Program != "tutti" {
		l.console.say("%s is %s on %s, but %s on %s", l.setup.Program,
			nodes[0].ready.Program, nodes[0].host.Name, nodes[i].ready.Program, nodes[i].host.Name)
	}
	endpoint := nodes[0].ready.Endpoint
	if l.Share != nil || l.joins() {
		return slices.Repeat([]rendezvous{l.shared}, len(nodes)), nil
	}
	loopback := endpoint.Addresses[len(endpoint.Addresses)-1]
	meeting := slices.Repeat([]rendezvous{{host: loopback, port: endpoint.Port, masterPort: endpoint.MasterPort}}, len(nodes))
	var first sync.Once
	err = l.eachNode(nodes[1:], func(i int, n *node) error {
		n.conn.Send(endpoint)
		reached, err := agent.Expect[agent.Reached](n.conn)
		if failure, ok := err.(agent.Failure); ok {
			return fmt.Errorf("it cannot reach %s: %w", nodes[0].host.Name, failure)
		}
		meeting[i+1].host = reached.Address
		if reached.Address != loopback {
			first.Do(func() { meeting[0].host = reached.Address })
		}
		return err
	})
	return meeting, err
}

func (l *launcher) setUp(n *node) (agent.Ready, error) {
	if !l.Copy && !n.again { // copying may well take long
		defer time.AfterFunc(slowLogin, func() { l.console.say("still waiting for %s to get ready", n.host.Name) }).Stop()
	}
	limit := loginLimit(l.setup.Timeout)
	platform, err := n.connect(l.setup.Env, limit)
	if err == nil && l.Copy {
		err = l.checkPlatform(platform)
	}
	if err == nil && l.Elastic != nil && !strings.HasPrefix(platform, "linux/") {
		err = fmt.Errorf("--elastic needs Linux to see which ranks are members, and this is %s", platform)
	}
	if err != nil {
		return agent.Ready{}, err
	}
	setup := l.setup
	if !n.remote {
		setup.Timeout = 0 // a pipe cannot break in silence
	} else if platform == agent.Platform {
		setup.Path = os.Getenv("PATH")
	}
	switch setup.Servers = l.serversOn(n.place); {
	case n.index > 0 && setup.Servers.Numbers == nil || l.Share != nil || l.joins() || n.again:
	case len(l.places) == 1:
		setup.Meeting = agent.OneHost
	default:
		setup.Meeting = agent.ManyHosts
	}
	n.conn.Send(setup)
	n.conn.KeepAlive(setup.Timeout)
	if l.Copy {
		if err := l.ship(n.conn); err != nil {
			return agent.Ready{}, err
		}
	} else if limit > 0 {
		defer time.AfterFunc(limit, func() {
			n.conn.Close(fmt.Errorf("it has not found %s in %s within %v; a file system may be stuck there", setup.Program, setup.Dir, limit))
		}).Stop()
	}
	return agent.Expect[agent.Ready](n.conn)
}

// startOrder returns what all hosts' orders to start have in common.
func (l *launcher) startOrder() agent.Start {
	return agent.Start{Args: l.Command, Bind: !l.NoBind, Grace: l.Grace}
}

func (l *launcher) startRanks(nodes []*node, meeting []rendezvous) {
	// An elastic job can lose any host, and so could not keep a store.
	store := l.Python != "" && !slices.Contains(l.setup.Env, agent.NoStore) && l.Elastic == nil
	for i, n := range nodes {
		start := l.startOrder()
		if n.index == 0 && store {
			start.Store = &agent.Store{Port: meeting[i].masterPort, Private: l.Share == nil && len(nodes) == 1}
		}
		for local, rank := range n.ranks {
			r := agent.Rank{Rank: rank, Env: l.rankVariables(n, local, meeting[i], store)}
			if rank == l.reader() {
				r.Stdin, r.Window = l.stdinFor(n.place), windowSize()
			}
			start.Ranks = append(start.Ranks, r)
		}
		n.conn.Send(start)
	}
}
