package job

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/tutti/tutti/internal/job/address"
	"github.com/tutti/tutti/internal/job/handshake"
	"github.com/tutti/tutti/internal/job/launcher"
	"github.com/tutti/tutti/internal/job/slurm"
)

const (
	// How many ports rank 0 may choose from for a rendezvous that the user has not placed. Those of
	// TUTTI_PORTS are more likely to be taken.
	derivedPorts  = 4
	derivedWithin = 12
)

// A bootstrap says where a job meets, and how its ranks know each other.
type bootstrap struct {
	targets   []string   // where the other ranks look
	unlikely  []string   // and where else, without haste
	launcher  string     // what has given the rank and size, if anything
	bind      netip.Addr // where rank 0 listens; zero for all addresses
	ports     []int      // rank 0 takes the first that is free
	key       *handshake.Key
	fromHome  bool // the token comes from the user's file
	requested bool // the user gave the address
}

// locate fills in c's rank and size from the launcher, and works out the bootstrap. A job of one rank has
// none, unless newcomers could find it.
func (c *Config) locate(ctx context.Context) (p bootstrap, err error) {
	if c.entering() {
		if p, err = parseJoin(c.Join); err != nil {
			return p, err
		}
		return p, p.makeKey(c.Token, "", c.TLS)
	}
	c.Join = ""
	found, err := c.detect()
	if err != nil || c.Size == 1 && (c.Addr == "" || found.OuterAddr || c.Token == "" && c.Elastic == 0) {
		return p, err
	}
	if found.OuterAddr && c.Addr == os.Getenv("TUTTI_ADDR") {
		c.Addr = ""
	}
	name, token := found.JobID, c.Token
	switch {
	case c.Addr != "":
		if p, err = parseAddr(c.Addr); token != "" {
			name = "" // the user has said it all, and may mean to unite several launches
		}
	case c.Listener != nil && c.Rank == 0:
		if token != "" {
			name = ""
		}
	default:
		var secret string
		if secret, err = c.askLauncher(ctx, &found); secret != "" {
			name = fmt.Sprintf("%x", sha256.Sum256([]byte(secret)))
			if token == "" {
				token = secret
			}
		}
		p = c.derive(found, name)
	}
	if err != nil {
		return p, err
	}
	p.launcher = found.Launcher
	return p, p.makeKey(token, name, c.TLS)
}

// makeKey sets p's key. Without a token it takes the user's.
func (p *bootstrap) makeKey(token, name string, encrypt bool) (err error) {
	if p.fromHome = token == ""; p.fromHome {
		if token, err = handshake.UserToken(); err != nil {
			return fmt.Errorf("%w; set TUTTI_TOKEN to one secret for all ranks", err)
		}
	}
	p.key, err = handshake.NewKey(token, "job "+name, encrypt)
	return err
}

// detect asks the launcher. If the caller has given a rank and size, the launcher can still tell where
// rank 0 is, provided that it means the same job.
func (c *Config) detect() (launcher.Placement, error) {
	if c.Size == 1 || c.Size != 0 && (c.Addr != "" || c.Listener != nil) {
		return launcher.Placement{}, nil
	}
	found, err := launcher.Detect()
	if c.Size == 0 && err == nil {
		c.Rank, c.Size = found.Rank, found.Size
		err = c.complete()
	}
	if err == nil && (found.Rank != c.Rank || found.Size != c.Size) {
		found = launcher.ByHand()
	}
	return found, err
}

// askLauncher makes sure that found names rank 0's host. Under an MPI launcher rank 0 tells the others its
// addresses, along with a fresh secret, which it returns.
func (c *Config) askLauncher(ctx context.Context, found *launcher.Placement) (secret string, err error) {
	if found.Channel != nil {
		defer c.LogWait("Join", found.Channel.Awaited)()
		var message string
		if message, err = found.Channel.Broadcast(ctx, c.announcement(found.OneHost)); err == nil {
			secret, hosts, _ := strings.Cut(message, ",")
			if found.Hosts = strings.Split(hosts, ","); hosts == "" && !found.OneHost {
				return "", errors.New("rank 0's host has no address that other hosts can reach; check TUTTI_IFACE")
			}
			return secret, nil
		}
	}
	if len(found.Nodes) > 0 && !found.OneHost {
		if found.Nodes, err = slurm.Addresses(ctx, found.Nodes); err == nil {
			found.Hosts, found.Nodes = slices.Compact(append([]string{found.Nodes[0]}, found.Hosts...)), found.Nodes[1:]
		}
	}
	switch {
	case found.Channel != nil && ctx.Err() != nil && err != nil:
		return "", fmt.Errorf("rank %d gave up waiting for %s: %w", c.Rank, found.Channel.Awaited(), ctx.Err())
	case found.JobID != "" && (found.OneHost || len(found.Hosts) > 0):
		return "", nil
	case err != nil:
		return "", fmt.Errorf("cannot ask %s where rank 0 is: %w; set TUTTI_ADDR to HOST:PORT, a free port on rank 0's host", found.Launcher, err)
	}
	return "", fmt.Errorf("rank %d of %d does not know where rank 0 is; set TUTTI_ADDR to HOST:PORT, a free port on rank 0's host", c.Rank, c.Size)
}

// announcement is what rank 0 broadcasts: a secret and its addresses, with commas between them.
func (c *Config) announcement(oneHost bool) string {
	parts := []string{rand.Text()}
	if c.Rank == 0 && !oneHost {
		ips, _ := address.Local(c.iface, netip.Addr{}) // with none, all ranks say so
		for _, ip := range ips {
			parts = append(parts, ip.String())
		}
	}
	return strings.Join(parts, ",")
}

// derive places the rendezvous on ports that follow from the job's name. It leaves MASTER_PORT to
// PyTorch, whose launcher holds it already.
func (c *Config) derive(found launcher.Placement, name string) bootstrap {
	p := bootstrap{ports: c.ports.Derive(name, derivedPorts)}
	if c.ports != (address.Ports{}) {
		p.ports = c.ports.Derive(name, derivedWithin)
	}
	hosts := found.Hosts
	if found.OneHost || !found.ManyHosts && len(hosts) == 1 && address.LoopbackOf(hosts[0]).IsValid() {
		p.bind = address.Loopback()
		hosts, found.Nodes = []string{p.bind.String()}, nil
	}
	for _, port := range p.ports {
		for _, host := range hosts {
			p.targets = append(p.targets, net.JoinHostPort(host, strconv.Itoa(port)))
		}
		for _, node := range found.Nodes {
			p.unlikely = append(p.unlikely, net.JoinHostPort(node, strconv.Itoa(port)))
		}
	}
	return p
}

// parseAddr reads HOST:PORT, or several of them that differ in the host.
func parseAddr(list string) (bootstrap, error) {
	hosts, port, ok := address.SplitList(list)
	if !ok {
		return bootstrap{}, fmt.Errorf("TUTTI_ADDR=%.80q: write rank 0's host and a port, such as node1:29400, 10.0.0.1:29400 or [fd00::1]:29400", list)
	}
	p := bootstrap{requested: true, ports: []int{port}}
	if ip := address.LoopbackOf(hosts[0]); ip.IsValid() && len(hosts) == 1 {
		p.bind, hosts[0] = ip, ip.String()
	}
	for _, host := range hosts {
		p.targets = append(p.targets, net.JoinHostPort(host, strconv.Itoa(port)))
	}
	return p, nil
}

var errJoinForm = fmt.Errorf("write a member's host and the job's port, such as node2:29400, or up to %d with commas between them", address.MaxHosts)

// parseJoin reads the addresses of members.
func parseJoin(list string) (bootstrap, error) {
	p, err := parseAddr(list)
	if err != nil {
		err = fmt.Errorf("TUTTI_JOIN=%.80q: %w", list, errJoinForm)
	}
	return p, err
}
