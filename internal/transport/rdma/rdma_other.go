//go:build !linux

package rdma

import (
	"errors"
	"net"

	"github.com/tutti/tutti/internal/transport"
)

var errNotLinux = errors.New("RDMA needs Linux")

// A Transport makes no links here.
type Transport struct {
	Settings
	Rank
	Warn func(error)
}

// Probe fails.
func Probe(Settings) (string, error) { return "", errNotLinux }

// Open fails.
func (*Transport) Open(net.Conn, bool) (transport.Link, error) { return nil, errNotLinux }

// Close does nothing.
func (*Transport) Close() error { return nil }
