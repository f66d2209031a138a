package launch

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/job/address"
	"github.com/tutti/tutti/internal/job/handshake"
	"github.com/tutti/tutti/internal/launch/agent"
)

// portTries is how many ports are tried for one that is free on all hosts.
const portTries = 16

// Elastic makes a job go on without the ranks that it loses, and replace them.
type Elastic struct {
	Min  int    // the fewest members with which it goes on
	Port int    // on which all members listen; 0 for any
	Join string // members of a running job, which the ranks are to enter: HOST:PORT, or several with commas between them
}

// joins reports whether the ranks are added to a job that something else has started.
func (l *launcher) joins() bool { return l.Elastic != nil && l.Elastic.Join != "" }

// founds reports whether the job is elastic, and its first members are all this launcher's.
func (l *launcher) founds() bool { return l.Elastic != nil && !l.joins() && l.Share == nil }

func (l *launcher) checkElastic() error {
	switch e := l.Elastic; {
	case e == nil:
	case e.Min < 1 || e.Min > job.MaxSize:
		return fmt.Errorf("--elastic is %d, and must be the fewest ranks with which the job may go on: 1 to %d", e.Min, job.MaxSize)
	case e.Min > l.size && !l.joins():
		return fmt.Errorf("--elastic is %d, but the job starts with only %d; lower it, or start more ranks", e.Min, l.size)
	case l.KeepGoing:
		return errors.New("--elastic lets the other ranks run already, and replaces the lost; leave out --keep-going")
	case l.Debug != nil:
		return errors.New("--elastic would replace the rank that --debug holds up; leave one of them out")
	case l.Servers > 0:
		return errors.New("--elastic cannot be used with --servers, whose workers are fixed; use --restarts")
	case l.joins() && l.Share != nil:
		return errors.New("--join adds ranks to a running job, and --nodes starts a share of a new one; leave one of them out")
	case l.joins() && l.Restarts > 0:
		return errors.New("--restarts cannot restart a job that another tutti run has started; leave it out of --join")
	case e.Port != 0 && !l.founds():
		return errors.New("--port is for the tutti run that starts a whole job; --join and --addr have a port of their own")
	case e.Port < 0 || e.Port > 65535:
		return fmt.Errorf("--port is %d, and must be 1 to 65535", e.Port)
	}
	return nil
}

// parseJoin returns the rendezvous of a running job.
func parseJoin(list string) (r rendezvous, err error) {
	hosts, port, ok := address.SplitList(list)
	if !ok {
		return r, fmt.Errorf("--join %.80q: write a member's host and the job's port, as the first tutti run has printed them, "+
			"such as node1:29400 or [fd00::1]:29400; up to %d, with commas between them, may differ in the host", list, address.MaxHosts)
	}
	return rendezvous{hosts[0], hosts[1:], port, port%65535 + 1}, nil
}

func isLoopback(host string) bool { return address.LoopbackOf(host).IsValid() }

// meetElastic completes where each host finds an elastic job, and settles the job's token.
func (l *launcher) meetElastic(nodes []*node, meeting []rendezvous) (err error) {
	port := meeting[0].port
	if l.founds() {
		if port, err = l.agreeOnPort(nodes, port); err != nil {
			return err
		}
	}
	for i, n := range nodes {
		// With one loopback address alone, members would listen nowhere else.
		if meeting[i].port = port; isLoopback(meeting[i].host) && l.Share == nil {
			meeting[i].others = append(slices.Clip(meeting[i].others), n.ready.Endpoint.Addresses[0])
		}
	}
	return l.chooseToken(port)
}

// agreeOnPort has all hosts set one port aside.
func (l *launcher) agreeOnPort(nodes []*node, port int) (int, error) {
	fixed := l.Elastic.Port != 0
	if fixed {
		port = l.Elastic.Port
	}
	for try := 1; ; try, port = try+1, 0 {
		held := make([]agent.Held, len(nodes))
		hold := func(i int, n *node) (err error) {
			n.conn.Send(agent.Hold{Port: port})
			held[i], err = agent.Expect[agent.Held](n.conn)
			return err
		}
		if err := l.eachNode(nodes[:1], hold); err != nil {
			return 0, err
		}
		port = held[0].Port
		if err := l.eachNode(nodes[1:], func(i int, n *node) error { return hold(i+1, n) }); err != nil {
			return 0, err
		}
		switch i := slices.IndexFunc(held, func(h agent.Held) bool { return h.Error != "" }); {
		case i < 0:
			return port, nil
		case fixed:
			return 0, fmt.Errorf("cannot have port %d on %s: %s; name another in --port", port, nodes[i].host.Name, held[i].Error)
		case try == portTries:
			return 0, fmt.Errorf("found no port that is free on all hosts (%d on %s: %s); name one in --port", port, nodes[i].host.Name, held[i].Error)
		}
	}
}

// chooseToken settles on a token that the user's next tutti run comes to as well: that of TUTTI_TOKEN, or else one that
// follows from the secret in the user's home and the job's port. The secret itself stays on this host.
func (l *launcher) chooseToken(port int) error {
	l.token, l.private = os.Getenv("TUTTI_TOKEN"), nil
	if strings.TrimSpace(l.token) != "" || l.hasOutsideServers() {
		return nil
	}
	secret, err := handshake.UserToken()
	switch {
	case err != nil && l.founds():
		l.token, l.private = rand.Text(), err
	case err != nil:
		return fmt.Errorf("%w; set TUTTI_TOKEN to one secret for each tutti run of the job", err)
	default:
		mac := hmac.New(sha256.New, []byte(secret))
		fmt.Fprint(mac, "elastic job at port ", port)
		l.token = fmt.Sprintf("%x", mac.Sum(nil)[:16])
	}
	return nil
}

// joinHint tells the user how to add ranks to the job.
func (l *launcher) joinHint(r rendezvous) string {
	if l.private != nil {
		return fmt.Sprintf("no hosts can be added to this job, as TUTTI_TOKEN is not set and %v", l.private)
	}
	hosts := r.hosts()
	if i := slices.IndexFunc(hosts, func(host string) bool { return !isLoopback(host) }); i > 0 {
		hosts = hosts[i:]
	}
	needs := "with this ~/.tutti/token"
	if strings.TrimSpace(os.Getenv("TUTTI_TOKEN")) != "" {
		needs = "with this TUTTI_TOKEN"
	}
	contact := address.JoinList(hosts[:1], r.port)
	if strings.HasPrefix(contact, "[") { // a pattern, to a shell
		contact = quote(contact)
	}
	return fmt.Sprintf("to add ranks, %s: tutti run --elastic %d --join %s -n N -- PROGRAM", needs, l.Elastic.Min, contact)
}
