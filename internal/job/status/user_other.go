//go:build !linux

package status

import "net"

// userOf knows nobody: only Linux has the sockets that servers use.
func userOf(net.Conn) int { return -1 }
