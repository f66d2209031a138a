package protocol

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/tutti/tutti/internal/job/address"
	"github.com/tutti/tutti/internal/job/handshake"
)

// ErrRefused is in the error of a Dial that would fail again.
var ErrRefused = errors.New("refuses this worker")

// call tries a server until ctx ends or, with once set, until that fails. Its errors read on from the server's name.
func (n *Network) call(ctx context.Context, server string, h hello, once bool) (net.Conn, welcome, error) {
	h.Version = version
	greeting, _ := json.Marshal(h) // it has nothing that could fail
	search := &address.Search{Targets: []string{server}, GiveUp: refusalIn, Shake: func(socket net.Conn) (net.Conn, []byte, error) {
		keepAlive(socket, h.Timeout)
		return n.key.Client(socket, greeting)
	}}
	if once {
		search.GiveUp = func(errs []error) error { return errs[0] }
	}
	reminder := time.AfterFunc(10*time.Second, func() { n.log.Warn("tutti: the store is waiting for a server", "tried", search.Tried()) })
	found, err := search.Run(ctx)
	reminder.Stop()
	var w welcome
	if errors.Is(err, ErrRefused) {
		return nil, w, err
	} else if err != nil {
		return nil, w, fmt.Errorf("does not answer at %s: %w", search.Tried(), err)
	}
	if err := json.Unmarshal(found.Greeting, &w); err != nil || w.Refusal != "" {
		found.Conn.Close()
		return nil, w, fmt.Errorf("%w: %s", ErrRefused, cmp.Or(w.Refusal, "its answer makes no sense"))
	}
	return found.Conn, w, nil
}

func refusalIn(errs []error) error {
	switch errs[0] {
	case handshake.ErrToken:
		return fmt.Errorf("%w, whose token differs; set TUTTI_TOKEN to one secret for the workers and the servers", ErrRefused)
	case handshake.ErrEncryption:
		return fmt.Errorf("%w: %w", ErrRefused, errs[0])
	case handshake.ErrStranger, handshake.ErrOtherJob:
		return fmt.Errorf("%w: what listens there is not tutti kv serve", ErrRefused)
	}
	return nil
}

// Attend returns a connection that tells a server, for as long as it is open, that the job is still on.
func (n *Network) Attend(ctx context.Context, server string, r Route) (net.Conn, Host, error) {
	conn, w, err := n.call(ctx, server, hello{Purpose: forPresence, Route: r}, false)
	return conn, w.Host, err
}

// Dial returns a Conn to a server, for which it waits until ctx ends. Its Start must follow.
func (n *Network) Dial(ctx context.Context, server string, r Route) (*Conn, error) {
	control, w, err := n.call(ctx, server, hello{Route: r, RDMA: r.allows("rdma") && n.noRDMA() == nil}, false)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var interrupt func() bool
	c, err := n.open(r, w.RDMA, true, control, func(stripe int) (conn net.Conn, err error) {
		h := hello{Purpose: forLink, Name: w.Name, Stripe: stripe}
		if w.Socket != "" && stripe == 0 && r.allows("shm") {
			conn, _, _ = n.call(ctx, w.Socket, h, true)
		}
		if conn == nil {
			conn, _, err = n.call(ctx, control.RemoteAddr().String(), h, true)
		}
		if err == nil && stripe == 0 {
			interrupt = context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Unix(1, 0)) })
		}
		return conn, err
	})
	if interrupt != nil {
		interrupt()
	}
	if errors.Is(err, ErrRefused) {
		return nil, err
	} else if err != nil {
		return nil, fmt.Errorf("answered, but could not be linked to: %w", err)
	}
	return c, nil
}
