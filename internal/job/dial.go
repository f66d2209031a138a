package job

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/tutti/tutti/internal/job/address"
	"github.com/tutti/tutti/internal/job/handshake"
	"github.com/tutti/tutti/internal/job/wire"
)

// refusalGrace is how long a rank must refuse connections before that counts. By then its neighbours
// have said why, if any of them is alive.
const refusalGrace = 500 * time.Millisecond

// confirmation is the byte with which a dialler picks one of the connections that it has tried side
// by side. The other end does nothing with a connection before it.
var confirmation = []byte{1}

var (
	errNotIt   = errors.New("another rank answers there")
	errRefused = errors.New("refused")
)

// A dial is a connection that is being made.
type dial struct {
	peer    *peer
	purpose purpose
	search  *address.Search
	ctx     context.Context
	stop    context.CancelCauseFunc
	ticks   int
	spare   bool // its failure says nothing about the peer

	returned *address.Found // what the peer has dialled in its place
}

// Dial opens an authenticated data connection to rank, and watches rank. It is a *net.UnixConn on one
// Node, and otherwise a *net.TCPConn or a *tls.Conn. Dial tries until ctx ends or rank is gone, which
// it is if it cannot be reached within the timeout.
func (j *Job) Dial(ctx context.Context, rank int) (net.Conn, error) {
	return j.dialData(ctx, rank, false)
}

// DialSpare is Dial for a connection that the caller can do without. If it cannot be had, rank stays in the job.
func (j *Job) DialSpare(ctx context.Context, rank int) (net.Conn, error) {
	return j.dialData(ctx, rank, true)
}

func (j *Job) dialData(ctx context.Context, rank int, spare bool) (net.Conn, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if err := j.unusable(rank); err != nil {
		return nil, err
	}
	j.watch(rank)
	d := j.newDial(ctx, j.peer(rank), forData)
	d.spare = spare
	found, err := j.connect(d)
	switch {
	case d.returned != nil && err == nil:
		found.Socket.Close()
		fallthrough
	case d.returned != nil:
		found = *d.returned
	case err != nil:
		return nil, err
	default:
		_, _ = wire.Write(found.Conn, confirmation) // a failure shows in the engine's first use
	}
	j.keepAlive(found.Socket)
	return found.Conn, nil
}

// startDial makes a link to p, unless another comes first. A probe is one of many tries during an outage, which lasts
// a short while and proves nothing.
func (j *Job) startDial(p *peer, probe bool) {
	d, before := j.newDial(j.ctx, p, forControl), p.attached
	d.spare = probe
	j.spawn(func() {
		if probe {
			defer time.AfterFunc(max(probeTime, stuckTicks*j.tick), func() { d.stop(nil) }).Stop()
		}
		j.mu.Lock()
		defer j.mu.Unlock()
		found, err := j.connect(d)
		if err != nil {
			return
		}
		if p.attached > before && len(p.links) > 0 {
			found.Socket.Close()
			return
		}
		_, _ = wire.Write(found.Conn, confirmation) // a failure shows as the end of the link
		j.attach(p, found.Conn, true)
		j.dialLifeline(p)
	})
}

func (j *Job) newDial(ctx context.Context, p *peer, why purpose) *dial {
	d := &dial{peer: p, purpose: why, search: j.searchFor(p.rank, j.entries[p.rank], j.entries[j.Rank()], why)}
	d.ctx, d.stop = context.WithCancelCause(ctx)
	p.dials = append(p.dials, d)
	return d
}

func (p *peer) stopDialing(cause error) {
	for _, d := range p.dials {
		d.stop(cause)
	}
}

// connect carries out d. The caller holds mu, which connect gives up meanwhile.
func (j *Job) connect(d *dial) (address.Found, error) {
	p := d.peer
	defer func() {
		d.stop(nil)
		p.dials = slices.DeleteFunc(p.dials, func(other *dial) bool { return other == d })
	}()
	// On another host a refusal may be a firewall's, and pass. That rank's silence is judged in its stead.
	switch local := j.sameMachine(p.rank); {
	case d.spare && d.purpose == forData || local && !p.heard:
		d.search.GiveUp = onRefusal(refusalGrace, j.othersLeft())
	case local && len(p.links) > 0: // they will say more
		d.search.GiveUp = onRefusal(refusalGrace, false)
	case local:
		d.search.GiveUp = onRefusal(exitGrace, true)
	case !p.heard && len(p.links) == 0 && j.othersLeft():
		d.search.GiveUp = onRefusal(2*refusalGrace, true)
	}
	if !j.sameMachine(p.rank) && (d.purpose == forData || d.purpose == forControl && !d.spare && p.attached == 0) {
		j.askForCallBack(d)
	}
	j.mu.Unlock()
	found, err := d.search.Run(d.ctx)
	j.mu.Lock()

	switch answer, _ := parseHello(found.Greeting); {
	case err == errRefused && !d.spare && d.returned == nil:
		j.explainRefusal(p.rank, d.search)
	case err != nil:
		return found, err
	case answer.purpose == iHaveLeft:
		j.declare(departure{rank: p.rank, reason: left})
	case answer.purpose == youAreGone:
		if !j.ignores(p.rank) {
			j.declare(departure{j.Rank(), lost, fmt.Sprintf("was given up by rank %d", p.rank)})
		}
	case j.unusable(p.rank) == nil:
		if target, err := netip.ParseAddrPort(found.Target); err == nil {
			j.routes[j.entries[p.rank].machine] = target.Addr()
		}
		return found, nil
	}
	if found.Conn != nil {
		found.Socket.Close()
	}
	if !j.await(d.ctx, func() bool { return j.unusable(p.rank) != nil }) {
		return address.Found{}, context.Cause(d.ctx)
	}
	return address.Found{}, j.unusable(p.rank)
}

// onRefusal gives a search up once the rank has for the time of grace not been at any of its addresses or, if
// one is enough, at one of them.
func onRefusal(grace time.Duration, oneIsEnough bool) func([]error) error {
	var since time.Time
	return func(errs []error) error {
		absent := 0
		for _, err := range errs {
			switch err {
			case syscall.ECONNREFUSED, errNotIt, handshake.ErrOtherJob, handshake.ErrToken, handshake.ErrStranger:
				absent++
			}
		}
		switch {
		case absent == 0 || absent < len(errs) && !oneIsEnough:
			since = time.Time{}
		case since.IsZero():
			since = time.Now()
		case time.Since(since) > grace:
			return errRefused
		}
		return nil
	}
}

// othersLeft reports whether ranks have gone, and all of them in good order.
func (j *Job) othersLeft() bool {
	return len(j.departures) > 0 && !slices.ContainsFunc(j.departures, func(n departure) bool { return n.cause() != ErrLeft })
}

// explainRefusal judges a rank that no longer listens, and of which nobody has brought news. On another
// host, a firewall looks the same, so it is never known to have exited.
func (j *Job) explainRefusal(rank int, search *address.Search) {
	switch local := j.sameMachine(rank); {
	case j.states[rank] != nil:
	case len(j.peer(rank).links) > 0:
		j.exclude(rank, j.unreachable(search))
	case !j.peer(rank).heard && j.othersLeft() && local:
		j.declare(departure{rank: rank, reason: left})
	case !local:
		j.declare(departure{rank: rank, reason: vanished})
	default:
		j.declare(departure{rank: rank, reason: exited})
	}
}

func (j *Job) sameMachine(rank int) bool {
	return j.entries[rank].machine == j.entries[j.Rank()].machine
}

func (j *Job) unreachable(search *address.Search) string {
	if search.Met(address.ErrSilent) {
		return j.silent()
	}
	return fmt.Sprintf("cannot be reached from rank %d (host %s) at %s; open a port range between the hosts and "+
		"name it in TUTTI_PORTS, or name a network that they share in TUTTI_IFACE", j.Rank(), hostname(), search.Tried())
}

// searchFor prepares to reach rank, which has the entry to, from this rank's entry.
func (j *Job) searchFor(rank int, to, from entry, why purpose) *address.Search {
	greeting := hello{wireVersion, j.Rank(), rank, why, j.session}.encode()
	return &address.Search{
		Targets: j.targets(rank, to, from),
		Shake: func(raw net.Conn) (net.Conn, []byte, error) {
			conn, reply, err := j.key.Client(raw, greeting)
			if answer, bad := parseHello(reply); err == nil && (bad != nil || answer.version != wireVersion || answer.purpose == notMe) {
				err = errNotIt
			}
			return conn, reply, err
		},
	}
}

// targets orders the addresses of a rank. One that has worked for its host comes first. One that this
// host has too, as with container bridges, leads back here and comes last.
func (j *Job) targets(rank int, to, from entry) []string {
	if to.Node == from.Node {
		return []string{j.socketName(fmt.Sprint(rank))}
	}
	var proven, untried, shared []string
	for _, a := range to.addrs {
		switch mine := func(b netip.AddrPort) bool { return b.Addr() == a.Addr() }; {
		case a.Addr() == j.routes[to.machine]:
			proven = append(proven, a.String())
		case to.machine != from.machine && slices.ContainsFunc(from.addrs, mine):
			shared = append(shared, a.String())
		default:
			untried = append(untried, a.String())
		}
	}
	return slices.Concat(proven, untried, shared)
}
