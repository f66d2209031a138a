package job

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"

	"github.com/tutti/tutti/internal/after"
	"github.com/tutti/tutti/internal/job/address"
	"github.com/tutti/tutti/internal/job/handshake"
	"github.com/tutti/tutti/internal/job/status"
	"github.com/tutti/tutti/internal/job/wire"
)

// An epoch is all that a job remembers of its past.
type epoch struct {
	job      session // that of its first epoch
	number   int
	founders int // how many ranks it began with
	nextID   int
	carried  int // how many ranks, which are the first, come from the epoch before
}

// Census counts who has come and gone, as far as this rank knows.
func (j *Job) Census() status.Census {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.census()
}

func (j *Job) census() status.Census {
	live := j.Size() - len(j.states)
	return status.Census{Epoch: j.epoch.number, Members: live, Joins: j.epoch.nextID - j.epoch.founders, Losses: j.epoch.nextID - live}
}

// An endpoint is where one attempt at an epoch meets.
type endpoint struct {
	name  string // drawn for the attempt, so that one who is late for it gets into no other
	addrs []netip.AddrPort
}

// MaxEndpoint is the length of the longest that [Growth.Host] returns.
const MaxEndpoint = 512

func (v endpoint) appendTo(m wire.Message) wire.Message {
	return appendAddrs(m.Text(v.name, maxName), v.addrs)
}
func readEndpoint(r *wire.Reader) endpoint { return endpoint{r.Text(maxName), readAddrs(r)} }

// An invitation gives a process its place in an epoch.
type invitation struct {
	endpoint
	epoch
	rank, size, id int
	loopback       bool // the job admits only processes of its own host
}

func (i invitation) encode() []byte {
	m := i.endpoint.appendTo(wire.Message{msgInvite}).Bytes(i.job[:]).Int(i.number).Int(i.founders).Int(i.nextID).Int(i.carried)
	return m.Int(i.rank).Int(i.size).Int(i.id).Bool(i.loopback)
}

func parseInvitation(msg []byte) (i invitation, err error) {
	r := wire.NewReader(msg[1:])
	i.endpoint = readEndpoint(r)
	copy(i.job[:], r.Bytes(len(i.job)))
	i.number, i.founders, i.nextID, i.carried = r.Int(math.MaxInt), r.Int(MaxSize), r.Int(math.MaxInt), r.Int(MaxSize)
	i.rank, i.size, i.id, i.loopback = r.Int(MaxSize-1), r.Int(MaxSize), r.Int(math.MaxInt), r.Bool()
	if i.rank >= i.size {
		r.Fail()
	}
	return i, r.End()
}

// follow meets the others that were invited, as in a first Join. key is the job's, and listener the endpoint's on rank 0.
func (i invitation) follow(ctx context.Context, cfg Config, key *handshake.Key, listener net.Listener) (_ *Job, err error) {
	cfg.Rank, cfg.Size, cfg.Listener = i.rank, i.size, listener
	j := newJob(cfg)
	j.epoch, j.id = i.epoch, i.id
	var boot bootstrap
	for _, a := range i.addrs {
		boot.targets = append(boot.targets, a.String())
	}
	if j.key, err = handshake.NewKey(string(key.Derive("epochs")), i.name, cfg.TLS); err != nil {
		return nil, err
	}
	ctx, cancel := j.withTimeout(ctx) // all were there a moment ago
	defer cancel()
	if _, err := j.meet(ctx, boot); err != nil {
		return nil, err
	}
	return j, nil
}

// A Growth is one member's part in an attempt at the next epoch. The caller carries the endpoint from the first member to
// the others, and has them decide together whether to [Growth.Commit]. Close must follow in any case.
type Growth struct {
	job       *Job
	admission *admission
	newcomers []*newcomer
	listener  net.Listener
	invited   bool
	next      *Job
}

// NewGrowth begins an attempt with the newcomers that wait at this member. With none, it costs next to nothing.
func (j *Job) NewGrowth() Growth {
	j.mu.Lock()
	g := Growth{job: j, admission: j.admission}
	if j.mu.Unlock(); g.admission != nil {
		g.newcomers = g.admission.ready()
	}
	return g
}

// Newcomers returns how many this member brings.
func (g *Growth) Newcomers() int { return len(g.newcomers) }

// Host opens the rendezvous, and returns its endpoint. It is for the first member.
func (g *Growth) Host() (_ []byte, err error) {
	cfg, bind := g.job.cfg, g.admission.bind
	if g.listener, err = cfg.ports.Listen(bind); err != nil {
		return nil, err
	}
	ips := []netip.Addr{bind}
	if !bind.IsValid() {
		var proven netip.Addr
		if own := g.job.entries[g.job.Rank()].addrs; len(own) > 0 {
			proven = own[0].Addr()
		}
		ips, _ = address.Local(cfg.iface, proven) // with none, loopback may still do
		ips = append(ips[:min(len(ips), address.Max-1)], address.Loopback())
	}
	v := endpoint{name: rand.Text()}
	for _, ip := range ips {
		v.addrs = append(v.addrs, netip.AddrPortFrom(ip, address.Of(g.listener.Addr()).Port()))
	}
	return v.appendTo(nil), nil
}

// Meet invites this member's newcomers, and returns when the epoch has formed. counts has how many each member brings,
// and rank is this one's place in it.
func (g *Growth) Meet(ctx context.Context, endpoint []byte, counts []int, rank int) (err error) {
	members, before, all := len(counts), 0, 0
	for i, n := range counts {
		if all += n; i < rank {
			before += n
		}
	}
	if members+all > MaxSize {
		return fmt.Errorf("a job has 1 to %d ranks, not %d", MaxSize, members+all)
	}
	j := g.job
	own := invitation{readEndpoint(wire.NewReader(endpoint)), j.epoch, rank, members + all, j.id, g.admission.bind.IsValid()}
	own.number++
	own.nextID, own.carried = own.nextID+all, members

	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	g.invited = true
	for i, n := range g.newcomers {
		theirs := own
		theirs.rank, theirs.id = members+before+i, j.epoch.nextID+before+i
		n.frames.Send(theirs.encode())
		defer after.Done(n.gone, func() { cancel(errors.New("a newcomer has gone")) })()
	}
	if g.next, err = own.follow(ctx, j.cfg, g.admission.key, g.listener); err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

// Commit returns the epoch that Meet has formed, and tells the newcomers. The old one admits nobody any more.
func (g *Growth) Commit() *Job {
	next := g.next
	g.next = nil
	g.job.mu.Lock()
	g.job.admission = nil
	g.job.mu.Unlock()
	next.succeed(g.admission)
	for _, n := range g.newcomers {
		n.frames.Send([]byte{msgAdmitted})
		g.admission.remove(n)
	}
	g.invited = false
	return next
}

// succeed makes j the epoch that newcomers and tutti status find.
func (j *Job) succeed(a *admission) {
	j.serveStatus()
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.admission = a; j.excluded != nil {
		j.spawn(j.StopAdmitting)
	}
}

// Close undoes what was not committed. Newcomers that were invited begin again.
func (g *Growth) Close() {
	if g.listener != nil {
		g.listener.Close()
	}
	for i := 0; g.invited && i < len(g.newcomers); i++ {
		g.admission.remove(g.newcomers[i])
		g.newcomers[i].frames.Close()
	}
	if g.next != nil {
		g.next.Close()
	}
}
