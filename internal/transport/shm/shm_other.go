//go:build !linux

package shm

import (
	"fmt"
	"net"

	"github.com/tutti/tutti/internal/transport"
)

// Open fails.
func (t Transport) Open(net.Conn, bool) (transport.Link, error) {
	return nil, fmt.Errorf("shared rings of %d bytes need Linux; set TUTTI_TRANSPORT=tcp", t.ringSize())
}
