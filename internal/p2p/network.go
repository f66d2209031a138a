package p2p

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/transport"
	"github.com/tutti/tutti/internal/transport/rdma"
	"github.com/tutti/tutti/internal/transport/tcp"
)

// networkSettings say how a rank may reach other hosts.
type networkSettings struct {
	tcp, rdma bool // allowed
	cards     rdma.Settings
	noRDMA    error // why this rank cannot use it; nil if it can
}

func prepareNetwork(config *job.Config) (s networkSettings, err error) {
	allows := func(name string) bool { return config.Transports == nil || slices.Contains(config.Transports, name) }
	s.tcp, s.rdma = allows("tcp"), allows("rdma") && !config.TLS
	if s.cards, err = rdma.FromEnv(); err != nil {
		return s, err
	}
	switch {
	case !allows("rdma"):
		s.noRDMA = errors.New("it does not allow rdma either")
	case config.TLS:
		s.noRDMA = errors.New("RDMA is not encrypted, so TUTTI_TLS rules it out")
	default:
		_, s.noRDMA = rdma.Probe(s.cards)
	}
	return s, nil
}

// A network makes the links to other hosts: RDMA where both ends have it and it works, else TCP.
type network struct {
	networkSettings
	job       *job.Job
	log       *slog.Logger
	transport *rdma.Transport
	fellBack  sync.Once
}

// newNetwork fails if the job needs a network that it cannot have. If it has to make do with TCP, the
// lowest rank that is the reason says so, unless its host has no card at all.
func newNetwork(j *job.Job, s networkSettings, log *slog.Logger) (*network, error) {
	n := &network{networkSettings: s, job: j, log: log, transport: &rdma.Transport{Settings: s.cards}}
	var copied sync.Once
	n.transport.Warn = func(cause error) {
		copied.Do(func() { log.Warn("tutti: large RDMA messages are being copied", "cause", cause) })
	}
	me := j.Member(j.Rank())
	own := Profile(me)
	oneHost, without := true, -1
	for rank := j.Size() - 1; rank >= 0; rank-- {
		m := j.Member(rank)
		oneHost = oneHost && m.Node == me.Node
		if !hasRDMA(m) {
			without = rank
		}
		if m.Node != me.Node {
			n.transport.Peers++
		}
		if profile := Profile(m); rank < j.Rank() && profile.SameKernel(own) {
			n.transport.Before = append(n.transport.Before, profile.CPUs())
		}
	}
	slices.Reverse(n.transport.Before)
	n.transport.Timeout = cmp.Or(j.Config().Timeout, time.Hour)
	switch {
	case oneHost || without < 0:
	case !s.tcp:
		cause := cmp.Or(s.noRDMA, fmt.Errorf("rank %d (host %s) cannot use RDMA; its own error says why", without, j.Member(without).Host))
		return nil, fmt.Errorf("the ranks do not all share memory, and TUTTI_TRANSPORT does not allow tcp: %w", cause)
	case s.rdma && without == j.Rank() && (s.noRDMA != rdma.ErrNoDevice || s.cards.Devices != nil):
		n.warn("cause", s.noRDMA)
	}
	return n, nil
}

func (n *network) warn(args ...any) {
	n.fellBack.Do(func() {
		n.log.Warn("tutti: using TCP, not RDMA (TUTTI_TRANSPORT=shm,tcp chooses that quietly)", args...)
	})
}

func (n *network) hasRDMA(ranks ...int) bool {
	return !slices.ContainsFunc(ranks, func(rank int) bool { return !hasRDMA(n.job.Member(rank)) })
}

// RDMA reports whether all of these ranks can use it. The answer is the same on each of them.
func (w *Worker) RDMA(ranks []int) bool { return w.network.hasRDMA(ranks...) }

// open makes a link to a rank on another host, and names its transport.
func (n *network) open(conn net.Conn, rank int, dialer bool) (transport.Link, string, error) {
	if n.hasRDMA(n.job.Rank(), rank) {
		link, err := n.transport.Open(conn, dialer)
		if _, unusable := errors.AsType[*rdma.UnusableError](err); !unusable || !n.tcp {
			return link, n.transport.Name(), err
		}
		if n.job.Rank() < rank { // both ends know the cause
			n.warn("peer", rank, "cause", err)
		}
	}
	link, err := tcp.Transport{}.Open(conn, dialer)
	return link, tcp.Transport{}.Name(), err
}
