// Package ticket lets ranks form a job from 128 bytes that one process has made and handed round.
//
// That process need not be rank 0, or a rank at all. So a ticket does not name the rendezvous, but a desk
// in its maker, where rank 0 leaves the rendezvous's address and the others fetch it.
package ticket

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"syscall"

	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/job/address"
	"github.com/tutti/tutti/internal/job/handshake"
)

// A Ticket is a mark, the job's token, and the place of the desk.
type Ticket [tokenEnd + len(place{})]byte

const (
	mark     = "tut1"
	tokenEnd = len(mark) + 16
)

// A place is a port, and then as many addresses as fit, each after its length.
type place [108]byte

// New opens a desk, which closes when all ranks have called at it.
func New() (t Ticket, err error) {
	rand.Read(t[copy(t[:], mark):tokenEnd])
	key, err := t.key()
	if err != nil {
		return Ticket{}, err
	}
	listener, at, err := listen()
	if err != nil {
		return Ticket{}, err
	}
	copy(t[tokenEnd:], at[:])
	openDesk(listener, key)
	return t, nil
}

func (t *Ticket) token() string { return hex.EncodeToString(t[len(mark):tokenEnd]) }

func (t *Ticket) key() (*handshake.Key, error) { return handshake.NewKey(t.token(), "ticket", false) }

// ErrInvalid is the error for bytes that are no ticket.
var ErrInvalid = errors.New("the id was not made by tutti; all ranks need the same library, and all 128 bytes of the id")

// Redeem gives c, which has its rank and size, the job's token and rendezvous. It waits for rank 0.
func (t *Ticket) Redeem(ctx context.Context, c *job.Config) error {
	desk := (*place)(t[tokenEnd:]).targets()
	if string(t[:len(mark)]) != mark || len(desk) == 0 {
		return ErrInvalid
	}
	v := visit{Rank: int32(c.Rank), Size: int32(c.Size)}
	var listener net.Listener
	var err error
	if c.Rank == 0 {
		if listener, v.Rendezvous, err = listen(); err != nil {
			return err
		}
	}
	rendezvous, err := t.call(ctx, desk, v)
	if err != nil {
		if listener != nil {
			listener.Close()
		}
		return err
	}
	c.Token, c.Addr, c.Listener = t.token(), strings.Join(rendezvous.targets(), ","), listener
	return nil
}

var errEarly = errors.New("rank 0 has not come")

// call calls at the desk until that knows the rendezvous.
func (t *Ticket) call(ctx context.Context, desk []string, v visit) (*place, error) {
	key, err := t.key()
	if err != nil {
		return nil, err
	}
	greeting, _ := binary.Append(nil, binary.LittleEndian, v)
	search := address.Search{Targets: desk, GiveUp: closedForGood}
	search.Shake = func(raw net.Conn) (net.Conn, []byte, error) {
		conn, answer, err := key.Client(raw, greeting)
		if err == nil && len(answer) != len(place{}) {
			err = errEarly
		}
		return conn, answer, err
	}
	found, err := search.Run(ctx)
	switch {
	case err != nil && search.Met(errEarly):
		return nil, fmt.Errorf("%w while waiting for rank 0 to join", err)
	case err != nil:
		return nil, fmt.Errorf("rank %d cannot reach the process that made the id, at %s: %w", v.Rank, search.Tried(), err)
	}
	found.Conn.Close()
	if v.Rank == 0 && place(found.Greeting) != v.Rendezvous {
		return nil, errors.New("another rank 0 has joined with this id; give each rank its own number, and each job its own id")
	}
	return (*place)(found.Greeting), nil
}

// closedForGood ends a search whose every target has refused. The desk was open before the ticket existed.
func closedForGood(errs []error) error {
	if slices.ContainsFunc(errs, func(err error) bool { return err != syscall.ECONNREFUSED && err != handshake.ErrToken }) {
		return nil
	}
	return errors.New("it has exited, or the id has been used; an id serves one job")
}

// listen listens where TUTTI_IFACE and TUTTI_PORTS allow.
func listen() (net.Listener, place, error) {
	ports, badPorts := address.PortsFromEnv()
	filter, err := address.FilterFromEnv()
	if err = errors.Join(err, badPorts); err != nil {
		return nil, place{}, err
	}
	ips, err := address.Local(filter, netip.Addr{})
	if err != nil && !filter.All() {
		return nil, place{}, err
	}
	var bind netip.Addr
	if !slices.ContainsFunc(ips, func(ip netip.Addr) bool { return !ip.IsLoopback() }) {
		bind = address.Loopback()
		ips = []netip.Addr{bind}
	}
	listener, err := ports.Listen(bind)
	if err != nil {
		return nil, place{}, err
	}
	return listener, placeOf(ips, address.Of(listener.Addr()).Port()), nil
}

func placeOf(ips []netip.Addr, port uint16) (p place) {
	b := binary.BigEndian.AppendUint16(p[:0], port)
	for _, ip := range ips {
		if raw := ip.AsSlice(); len(b)+1+len(raw) <= len(p) {
			b = append(append(b, byte(len(raw))), raw...)
		}
	}
	return p
}

func (p *place) targets() (list []string) {
	for b := p[2:]; len(b) > 0 && int(b[0]) < len(b); b = b[1+b[0]:] {
		if ip, ok := netip.AddrFromSlice(b[1 : 1+b[0]]); ok {
			list = append(list, netip.AddrPortFrom(ip, binary.BigEndian.Uint16(p[:])).String())
		}
	}
	return list
}
