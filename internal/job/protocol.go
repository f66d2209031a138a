package job

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"time"

	"github.com/tutti/tutti/internal/fault"
	"github.com/tutti/tutti/internal/job/address"
	"github.com/tutti/tutti/internal/job/wire"
)

// wireVersion covers all that ranks send each other, on data links too. Raise it with any change.
const wireVersion = 8

// Limits on what is read from the network.
const (
	maxName  = 255                     // a host's name, or a setting
	maxText  = 2 << 10                 // the cause of a failure
	maxFrame = MaxMessage + 64         // a control message, and any but the table during Join
	maxEntry = MaxMetadata + (1 << 10) // one rank's entry in the table
)

// A session tells a job from earlier ones that had the same token. Rank 0 draws it.
type session [16]byte

// A purpose is what a connection is dialled for, or why it is turned away.
type purpose int

const (
	forJoin     purpose = iota // to the rendezvous
	forNode                    // to learn who holds this host's Unix socket
	forTable                   // to fetch the table
	forControl                 // heartbeats and messages
	forLifeline                // carries nothing, and so ends in good order when its process dies
	forData                    // the engine's
	forReturn                  // likewise, dialled at the request of a rank that could not get through
	forEntry                   // to a member of a running job, which also answers so to forJoin
	notMe                      // answer: this is another rank, or another job
	youAreGone                 // answer: the dialler has been excluded
	iHaveLeft                  // answer: this rank is in Close
)

// A hello is the greeting of either end of a handshake. Its first two fields are the same in all
// versions. The answer to a hello that is accepted repeats its purpose.
type hello struct {
	version int
	from    int
	to      int
	purpose purpose
	session session
}

func (h hello) encode() []byte {
	return wire.Message{}.Int(h.version).Int(h.from).Int(h.to).Int(int(h.purpose)).Bytes(h.session[:])
}

func parseHello(b []byte) (hello, error) {
	r := wire.NewReader(b)
	h := hello{version: r.Int(math.MaxInt32), from: r.Int(MaxSize - 1)}
	if h.version != wireVersion {
		return h, r.Err()
	}
	h.to, h.purpose = r.Int(MaxSize-1), purpose(r.Int(int(iHaveLeft)))
	if copy(h.session[:], r.Bytes(len(h.session))) != len(h.session) {
		r.Fail()
	}
	return h, r.End()
}

// The first byte of each message at the rendezvous, in the order of a Join that succeeds.
const (
	msgRegister byte = iota + 1 // to rank 0: a registration
	msgWaiting                  // both ways, again and again; from rank 0 it names who is missing
	msgListen                   // from rank 0: all are here; whether they are on one host
	msgAddrs                    // to rank 0: where the rank listens
	msgTable                    // to rank 0: the parent has not given it; from rank 0: the table, or
	msgParent                   // from rank 0: the entry of a rank to fetch it from
	msgReady                    // to rank 0: the rank has reached its neighbours
	msgGo                       // from rank 0: all have
	msgFailed                   // both ways: a failure

	// A newcomer sends a member msgRegister, and then msgWaiting, which the member returns.
	msgInvite   // to the newcomer: an invitation
	msgAdmitted // likewise: the members have gone over to that epoch
)

// An entry is a rank's row of the table.
type entry struct {
	Member
	machine int // the same for ranks that share a loopback interface, and one of those ranks
	addrs   []netip.AddrPort
}

func (s entry) String() string { return fmt.Sprintf("pid %d on %s", s.Pid, s.Host) }

func (s entry) lost(rank int, cause error) *fault.PeerError {
	return &fault.PeerError{Rank: rank, Host: s.Host, Pid: s.Pid, Err: cause}
}

func appendEntry(m wire.Message, s entry) wire.Message {
	return appendAddrs(m.Int(s.ID).Text(s.Host, maxName).Int(s.Pid).Int(s.Node).Bytes(s.Metadata).Bool(s.RemoteGPU).Int(s.machine), s.addrs)
}

func readEntry(r *wire.Reader, size int) entry {
	member := Member{ID: r.Int(math.MaxInt), Host: r.Text(maxName), Pid: r.Int(math.MaxInt32), Node: r.Int(size - 1), Metadata: r.Bytes(MaxMetadata), RemoteGPU: r.Bool()}
	return entry{member, r.Int(size - 1), readAddrs(r)}
}

func appendAddrs(m wire.Message, addrs []netip.AddrPort) wire.Message {
	m = m.Int(len(addrs))
	for _, a := range addrs {
		m = m.Bytes(a.Addr().AsSlice()).Int(int(a.Port()))
	}
	return m
}

func readAddrs(r *wire.Reader) []netip.AddrPort {
	addrs := make([]netip.AddrPort, r.Count(address.Max))
	for i := range addrs {
		ip, ok := netip.AddrFromSlice(r.Bytes(16))
		if !ok {
			r.Fail()
		}
		addrs[i] = netip.AddrPortFrom(ip, uint16(r.Int(math.MaxUint16)))
	}
	return addrs
}

// A table is what all ranks know after Join.
type table struct {
	shortest time.Duration // the shortest timeout of any rank, or 0 if none has one
	entries  []entry
}

func (t table) encode() []byte {
	m := wire.Message{msgTable}.Int(int(t.shortest))
	for _, s := range t.entries {
		m = appendEntry(m, s)
	}
	return m
}

func parseTable(msg []byte, size int) (table, error) {
	r := wire.NewReader(msg[1:])
	t := table{shortest: readTimeout(r)}
	for len(t.entries) < size && r.Err() == nil {
		t.entries = append(t.entries, readEntry(r, size))
	}
	return t, r.End()
}

func readTimeout(r *wire.Reader) time.Duration {
	d := time.Duration(r.Int(math.MaxInt))
	if d != 0 && d < minTimeout {
		r.Fail()
	}
	return d
}

// A registration is what a rank says about itself at the rendezvous.
type registration struct {
	entry
	timeout  time.Duration
	spent    bool
	settings []string // the values of Config.settings
}

func (g registration) encode() []byte {
	m := appendEntry(wire.Message{msgRegister}, g.entry).Int(int(g.timeout)).Bool(g.spent).Int(len(g.settings))
	for _, value := range g.settings {
		m = m.Text(value, maxName)
	}
	return m
}

func parseRegistration(msg []byte, settings int) (registration, error) {
	r := wire.NewReader(msg[1:])
	g := registration{entry: readEntry(r, MaxSize), timeout: readTimeout(r), spent: r.Bool()}
	for range r.Count(settings) {
		g.settings = append(g.settings, r.Text(maxName))
	}
	if len(g.settings) != settings {
		r.Fail()
	}
	return g, r.End()
}

// Kinds of failure, so that an error of Join has one type on all ranks.
const (
	failedOther = iota
	failedDeadline
	failedMismatch
	failedRunning
	failedExited
	failedPeer
)

// A lateError stands for the end of another rank's time to join.
type lateError string

func (e lateError) Error() string { return string(e) }
func (e lateError) Unwrap() error { return context.DeadlineExceeded }

func encodeFailure(err error) []byte {
	m := wire.Message{msgFailed}
	if e, ok := errors.AsType[*fault.MismatchError](err); ok {
		m = m.Int(failedMismatch).Text(e.What, maxName)
		return m.Int(e.Ranks[0]).Text(e.Values[0], maxText).Int(e.Ranks[1]).Text(e.Values[1], maxText)
	}
	if e, ok := errors.AsType[*fault.PeerError](err); ok {
		kind := failedPeer
		if errors.Is(e.Err, ErrExited) {
			kind = failedExited
		}
		return m.Int(kind).Int(e.Rank).Text(e.Host, maxName).Int(e.Pid).Text(e.Err.Error(), maxText)
	}
	if err == errRunning {
		return m.Int(failedRunning)
	}
	if errors.Is(err, context.DeadlineExceeded) {
		return m.Int(failedDeadline).Text(err.Error(), maxText)
	}
	return m.Int(failedOther).Text(err.Error(), maxText)
}

// parseFailure returns the failure in msg, or wire.ErrMalformed.
func parseFailure(msg []byte) (failure error) {
	r := wire.NewReader(msg[1:])
	switch kind := r.Int(failedPeer); kind {
	case failedMismatch:
		failure = fault.Mismatch(r.Text(maxName), r.Int(MaxSize), r.Text(maxText), r.Int(MaxSize), r.Text(maxText))
	case failedExited, failedPeer:
		e := &fault.PeerError{Rank: r.Int(MaxSize), Host: r.Text(maxName), Pid: r.Int(math.MaxInt32), Err: errors.New(r.Text(maxText))}
		if kind == failedExited {
			e.Err = ErrExited
		}
		failure = e
	case failedRunning:
		failure = errRunning
	case failedDeadline:
		failure = lateError(r.Text(maxText))
	default:
		failure = errors.New(r.Text(maxText))
	}
	if err := r.End(); err != nil {
		return err
	}
	return failure
}
