package address

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/tutti/tutti/internal/after"
	"github.com/tutti/tutti/internal/job/wire"
)

const (
	headStart     = 100 * time.Millisecond // of each target over the next, unless it fails sooner
	connectTime   = 5 * time.Second        // then a new attempt beats the kernel's growing pauses
	handshakeTime = 10 * time.Second
	longestPause  = 500 * time.Millisecond

	scanners = 8 // each looks at one unlikely target in a headStart
)

// States of a target that has not failed in any plainer way.
var (
	errTimedOut = errors.New("timed out")
	ErrSilent   = errors.New("connected, but got no answer")
)

// A Search tries a peer's addresses side by side, each again and again, until one proves to be the peer.
type Search struct {
	// Targets are HOST:PORT or, starting with @, abstract Unix sockets. The best comes first.
	Targets []string

	// Unlikely targets are looked at in turn, so that their number costs time and not load. One that listens joins Targets.
	Unlikely []string

	// ManyHosts says that a name may stand for several hosts, so that the first of them to listen need not be the peer.
	ManyHosts bool

	// Shake checks who has answered. It returns the connection to go on with and the peer's greeting.
	Shake func(net.Conn) (net.Conn, []byte, error)

	// GiveUp, if set, is called after each failure with the latest error of each target, nil if there is
	// none yet. An error from it ends the search. Calls do not overlap, and must not call the Search.
	GiveUp func(errs []error) error

	mu   sync.Mutex
	errs []error
}

// Found is the result of a Search.
type Found struct {
	Conn     net.Conn
	Socket   net.Conn // beneath Conn, or the same
	Greeting []byte
	Target   string
}

// Run searches until it succeeds, gives up, or ctx ends.
func (s *Search) Run(ctx context.Context) (Found, error) {
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	s.mu.Lock()
	s.errs = make([]error, len(s.Targets))
	s.mu.Unlock()

	found := make(chan Found, 1)
	var running sync.WaitGroup
	for i, n := 0, len(s.Targets); i < n && ctx.Err() == nil; i++ {
		failed := make(chan struct{}, 1)
		running.Go(func() { s.keepTrying(ctx, stop, i, found, failed) })
		select {
		case <-ctx.Done():
		case <-failed:
		case <-time.After(headStart):
		}
	}
	for first := range min(scanners, len(s.Unlikely)) {
		running.Go(func() {
			s.scan(ctx, first, func(i int) { running.Go(func() { s.keepTrying(ctx, stop, i, found, nil) }) })
		})
	}
	<-ctx.Done()
	running.Wait()
	select {
	case f := <-found:
		return f, nil
	default:
		return Found{}, context.Cause(ctx)
	}
}

// scan goes round one scanner's share of the unlikely targets, and calls promoted with the new index of each that listens.
func (s *Search) scan(ctx context.Context, first int, promoted func(int)) {
	var share []string
	for i := first; i < len(s.Unlikely); i += scanners {
		share = append(share, s.Unlikely[i])
	}
	for dialer := (net.Dialer{Timeout: time.Second}); len(share) > 0; share = share[1:] {
		select {
		case <-ctx.Done():
			return
		case <-time.After(headStart):
		}
		conn, err := dialer.DialContext(ctx, "tcp", share[0])
		if err != nil {
			share = append(share, share[0])
			continue
		}
		conn.Close()
		s.mu.Lock()
		s.Targets, s.errs = append(slices.Clip(s.Targets), share[0]), append(s.errs, nil)
		i := len(s.Targets) - 1
		s.mu.Unlock()
		promoted(i)
	}
}

func (s *Search) keepTrying(ctx context.Context, stop func(error), i int, found chan<- Found, failed chan<- struct{}) {
	for start := time.Now(); ; {
		f, err := s.try(ctx, i)
		if err == nil {
			select {
			case found <- f:
				stop(nil)
			default:
				f.Socket.Close()
			}
			return
		}
		if ctx.Err() != nil {
			return
		}
		if err := s.note(i, err, s.GiveUp); err != nil {
			stop(err)
		}
		select {
		case failed <- struct{}{}:
		default:
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(min(time.Millisecond+time.Since(start)/8, longestPause)):
		}
	}
}

func (s *Search) note(i int, err error, giveUp func([]error) error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.errs[i] = err
	if giveUp == nil {
		return nil
	}
	return giveUp(s.errs)
}

// anyHost returns a target with one of its name's addresses, drawn by lot.
func anyHost(ctx context.Context, target string) string {
	host, port, _ := net.SplitHostPort(target)
	ips, err := net.DefaultResolver.LookupHost(ctx, host)
	if err != nil { // the dialler will say so
		return target
	}
	return net.JoinHostPort(ips[rand.IntN(len(ips))], port)
}

func (s *Search) try(ctx context.Context, i int) (Found, error) {
	s.mu.Lock()
	network, target := "tcp", s.Targets[i]
	s.mu.Unlock()
	if strings.HasPrefix(target, "@") {
		network = "unix"
	} else if s.ManyHosts {
		target = anyHost(ctx, target)
	}
	dialer := net.Dialer{Timeout: connectTime, KeepAlive: -1}
	raw, err := dialer.DialContext(ctx, network, target)
	if err != nil {
		return Found{}, plain(err, errTimedOut)
	}
	wire.CloseOnFork(raw)
	s.mu.Lock()
	if s.errs[i] == nil || s.errs[i] == syscall.ECONNREFUSED {
		s.errs[i] = ErrSilent
	}
	s.mu.Unlock()

	raw.SetDeadline(time.Now().Add(handshakeTime))
	keep := after.Done(ctx, func() { raw.Close() })
	conn, greeting, err := s.Shake(raw)
	if !keep() && err == nil {
		err = ctx.Err()
	}
	if err != nil {
		raw.Close()
		return Found{}, plain(err, ErrSilent)
	}
	raw.SetDeadline(time.Time{})
	return Found{conn, raw, greeting, target}, nil
}

// plain strips err of the addresses that Tried gives anyway.
func plain(err, timeout error) error {
	if dns, ok := errors.AsType[*net.DNSError](err); ok {
		return fmt.Errorf("the name does not resolve: %s", dns.Err)
	}
	if e, ok := errors.AsType[net.Error](err); ok && e.Timeout() {
		return timeout
	}
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return errno
	}
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return errors.New("closed without an answer")
	}
	return err
}

// Met reports whether the latest attempt at some target ended in, or is stuck at, err.
func (s *Search) Met(err error) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return errors.Is(errors.Join(s.errs...), err)
}

// Tried lists the targets, each with its latest error.
func (s *Search) Tried() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	parts := make([]string, len(s.Targets))
	for i, target := range s.Targets {
		err := errTimedOut
		if i < len(s.errs) && s.errs[i] != nil {
			err = s.errs[i]
		}
		parts[i] = fmt.Sprintf("%s (%v)", target, err)
	}
	return strings.Join(parts, ", ")
}
