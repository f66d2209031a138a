// Package uniqueid lets ranks form a job from 128 bytes that one process has made and handed round.
//
// That process need not be rank 0, or a rank at all. So an id does not name the rendezvous, but a bootstrap
// root in its maker, where rank 0 leaves the rendezvous's address and the others fetch it.
package uniqueid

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
	"strconv"
	"strings"
	"syscall"

	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/job/address"
	"github.com/tutti/tutti/internal/job/handshake"
)

// An ID is a mark, the job's token, and the address of the root.
type ID [tokenEnd + len(addrList{})]byte

const (
	mark        = "tut1"
	growMark    = "tug1"
	addressMark = "tua1" // followed only by the text of an address
	tokenEnd    = len(mark) + 16
)

// An addrList is a port, and then as many addresses as fit, each after its length.
type addrList [108]byte

// New starts a bootstrap root, which closes when all ranks have asked it.
func New() (ID, error) {
	id, listener, key, err := open(mark)
	if err == nil {
		startRoot(listener, key)
	}
	return id, err
}

// open makes an id of one kind, with the listener and the key of its root.
func open(kind string) (id ID, _ net.Listener, _ *handshake.Key, _ error) {
	rand.Read(id[copy(id[:], kind):tokenEnd])
	key, err := id.key()
	if err != nil {
		return ID{}, nil, nil, err
	}
	listener, at, err := listen()
	if err != nil {
		return ID{}, nil, nil, err
	}
	copy(id[tokenEnd:], at[:])
	return id, listener, key, nil
}

// At returns the id of a job whose rank 0 serves the rendezvous at HOST:PORT. It is the same in every process, so it has
// no root and no secret: the token is that of a job which is started by hand.
func At(addr string) (id ID, err error) {
	host, text, err := net.SplitHostPort(addr)
	port, badPort := strconv.ParseUint(text, 10, 16)
	if err != nil || badPort != nil || host == "" || port == 0 || copy(id[:], addressMark+addr) < len(addressMark+addr) {
		return ID{}, errors.New("write rank 0's host and a port, such as node1:29400, 10.0.0.1:29400 or [fd00::1]:29400")
	}
	return id, nil
}

func (id *ID) has(kind string) bool { return string(id[:len(kind)]) == kind }

func (id *ID) token() string { return hex.EncodeToString(id[len(mark):tokenEnd]) }

func (id *ID) key() (*handshake.Key, error) { return handshake.NewKey(id.token(), "unique id", false) }

// ErrInvalid is the error for bytes that are no id.
var ErrInvalid = errors.New("the id was not made by tutti; all ranks need the same library, and all 128 bytes of the id")

// An invalidError is an id of the wrong kind.
type invalidError string

func (e invalidError) Error() string { return string(e) }
func (e invalidError) Unwrap() error { return ErrInvalid }

// Resolve gives c, which has its rank and size, the job's token and rendezvous. It waits for rank 0.
func (id *ID) Resolve(ctx context.Context, c *job.Config) error {
	c.Elastic = 0 // that is for the launcher's job, which has an address
	root := (*addrList)(id[tokenEnd:]).targets()
	switch {
	case id.has(addressMark):
		c.Addr = strings.TrimRight(string(id[len(addressMark):]), "\x00")
		return nil
	case id.has(growMark):
		return invalidError("the id is from ncclCommGetUniqueId, and serves only ncclCommGrow")
	case !id.has(mark) || len(root) == 0:
		return ErrInvalid
	}
	h := hello{Rank: int32(c.Rank), Size: int32(c.Size)}
	var listener net.Listener
	var err error
	if c.Rank == 0 {
		if listener, h.Rendezvous, err = listen(); err != nil {
			return err
		}
	}
	rendezvous, err := id.askRoot(ctx, root, h)
	if err != nil {
		if listener != nil {
			listener.Close()
		}
		return err
	}
	c.Token, c.Addr, c.Listener = id.token(), strings.Join(rendezvous.targets(), ","), listener
	return nil
}

var errNoRoot = errors.New("rank 0 has not come")

// askRoot asks the root until that knows the rendezvous.
func (id *ID) askRoot(ctx context.Context, root []string, h hello) (*addrList, error) {
	key, err := id.key()
	if err != nil {
		return nil, err
	}
	greeting, _ := binary.Append(nil, binary.LittleEndian, h)
	search := address.Search{Targets: root, GiveUp: closedForGood}
	search.Shake = func(raw net.Conn) (net.Conn, []byte, error) {
		conn, answer, err := key.Client(raw, greeting)
		if err == nil && len(answer) != len(addrList{}) {
			err = errNoRoot
		}
		return conn, answer, err
	}
	found, err := search.Run(ctx)
	switch {
	case err != nil && search.Met(errNoRoot):
		return nil, fmt.Errorf("%w while waiting for rank 0 to join", err)
	case err != nil:
		return nil, fmt.Errorf("rank %d cannot reach the process that made the id, at %s: %w", h.Rank, search.Tried(), err)
	}
	found.Conn.Close()
	if h.Rank == 0 && addrList(found.Greeting) != h.Rendezvous {
		return nil, errors.New("another rank 0 has joined with this id; give each rank its own number, and each job its own id")
	}
	return (*addrList)(found.Greeting), nil
}

// closedForGood ends a search whose every target has refused. The root was open before the id existed.
func closedForGood(errs []error) error {
	if slices.ContainsFunc(errs, func(err error) bool { return err != syscall.ECONNREFUSED && err != handshake.ErrToken }) {
		return nil
	}
	return errors.New("it has exited, or the id has been used; an id serves one job")
}

// listen listens where TUTTI_IFACE and TUTTI_PORTS allow.
func listen() (net.Listener, addrList, error) {
	ports, badPorts := address.PortsFromEnv()
	filter, err := address.FilterFromEnv()
	if err = errors.Join(err, badPorts); err != nil {
		return nil, addrList{}, err
	}
	ips, err := address.Local(filter, netip.Addr{})
	if err != nil && !filter.All() {
		return nil, addrList{}, err
	}
	var bind netip.Addr
	if !slices.ContainsFunc(ips, func(ip netip.Addr) bool { return !ip.IsLoopback() }) {
		bind = address.Loopback()
		ips = []netip.Addr{bind}
	}
	listener, err := ports.Listen(bind)
	if err != nil {
		return nil, addrList{}, err
	}
	return listener, addrListOf(ips, address.Of(listener.Addr()).Port()), nil
}

func addrListOf(ips []netip.Addr, port uint16) (p addrList) {
	b := binary.BigEndian.AppendUint16(p[:0], port)
	for _, ip := range ips {
		if raw := ip.AsSlice(); len(b)+1+len(raw) <= len(p) {
			b = append(append(b, byte(len(raw))), raw...)
		}
	}
	return p
}

func (p *addrList) targets() (list []string) {
	for b := p[2:]; len(b) > 0 && int(b[0]) < len(b); b = b[1+b[0]:] {
		if ip, ok := netip.AddrFromSlice(b[1 : 1+b[0]]); ok {
			list = append(list, netip.AddrPortFrom(ip, binary.BigEndian.Uint16(p[:])).String())
		}
	}
	return list
}
