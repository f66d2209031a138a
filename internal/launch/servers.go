package launch

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"syscall"

	"github.com/tutti/tutti/internal/kv/shard"
	"github.com/tutti/tutti/internal/launch/agent"
)

func (l *launcher) checkServers() error {
	switch {
	case l.Servers < 0 || l.Servers > shard.MaxServers:
		return fmt.Errorf("--servers is %d, and must be 0 to %d", l.Servers, shard.MaxServers)
	case l.Servers > 0 && l.Share != nil:
		return errors.New("--servers cannot tell other nodes of its servers; start tutti kv serve yourself, and name them in TUTTI_SERVERS")
	}
	return nil
}

// hasOutsideServers reports whether the ranks use servers that something else has started. They then keep the
// user's token, since those servers could not know a fresh one.
func (l *launcher) hasOutsideServers() bool {
	return l.Servers == 0 && strings.TrimSpace(os.Getenv("TUTTI_SERVERS")) != ""
}

// serversOn returns a host's parameter servers. They are dealt out to the hosts in turn.
func (l *launcher) serversOn(p place) agent.Servers {
	servers := agent.Servers{Restarts: l.Restarts}
	for number := p.index; number < l.Servers; number += len(l.places) {
		servers.Numbers = append(servers.Numbers, number)
	}
	return servers
}

// findServers has each host find its way to those with servers.
func (l *launcher) findServers(nodes []*node) error {
	if l.Servers == 0 {
		return nil
	}
	return l.eachNode(nodes, func(_ int, n *node) error {
		addrs := make([]string, l.Servers)
		for _, home := range nodes[:min(len(nodes), l.Servers)] {
			endpoint := home.ready.Endpoint
			host := endpoint.Addresses[len(endpoint.Addresses)-1] // loopback
			if home != n {
				n.conn.Send(endpoint)
				reached, err := agent.Expect[agent.Reached](n.conn)
				if err != nil {
					return fmt.Errorf("it cannot reach the servers on %s: %w", home.host.Name, err)
				}
				host = reached.Address
			}
			for i, number := range l.serversOn(home.place).Numbers {
				addrs[number] = net.JoinHostPort(host, strconv.Itoa(home.ready.ServerPorts[i]))
			}
		}
		n.servers = []string{"TUTTI_SERVERS=" + strings.Join(addrs, ",")}
		if l.Restarts > 0 && l.Servers > 1 {
			n.servers = append(n.servers, "TUTTI_REPLICAS="+cmp.Or(os.Getenv("TUTTI_REPLICAS"), "2"))
		}
		return nil
	})
}

// newServers returns the streams of the servers, by what stands for each in messages.
func (l *launcher) newServers() map[int]*rank {
	servers := map[int]*rank{}
	for number := range l.Servers {
		servers[agent.ServerRank(number)] = newRank(l.console, fmt.Sprintf("[server %d] ", number), false)
	}
	return servers
}

// serverExited ends the job unless the server has been restarted, since no rank can do without it.
func (s *supervisor) serverExited(n *node, exit agent.ServerExit) {
	f := serviceFailure(fmt.Sprint("server ", agent.ServerRank(exit.Rank)), exit.Exit, n.host.Name, s.servers[exit.Rank].streams(0).stderr.tail)
	if exit.Restart > 0 {
		s.console.say("%s; restarting it (%d of %d)", f.what, exit.Restart, s.Restarts)
	} else {
		s.failAll(f)
	}
}

// storeExited ends the job, since ranks that look for PyTorch's store would wait for half an hour.
func (s *supervisor) storeExited(n *node, exit agent.StoreExit) {
	s.failAll(serviceFailure("PyTorch's store", exit.Exit, n.host.Name, n.stderr.tail))
}

// failAll stops the ranks that are left, for a failure that none of them can survive.
func (s *supervisor) failAll(f failure) {
	if s.stopped.IsZero() && s.running() > 0 {
		s.failures, s.spoiled = append([]failure{f}, s.failures...), true
		s.stop(syscall.SIGTERM)
	}
}

// shutDownAgents lets the servers and the store go once all ranks have ended.
func (s *supervisor) shutDownAgents() {
	if !s.shutDown && s.running() == 0 {
		s.shutDown = true
		s.tell(agent.Shutdown{Linger: s.Share != nil && s.finished == len(s.ranks)})
	}
}
