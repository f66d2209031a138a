// Package rdma links two ranks through InfiniBand or RoCE cards. It works only on Linux.
//
// A link is three reliable connections. One carries the stream of bytes, as writes into the peer's
// ring. The other two, one each way, read the memory that the peer exposes; they are separate because
// revoking a key breaks the connection that is using it. No peer is ever let write anywhere but in
// its ring. The authenticated connection over which the link was set up stays open: it renews those
// two, and closes when the peer dies.
package rdma

import (
	"fmt"
	"os"
	"strconv"
	"strings"
)

// Settings are what a user can override.
type Settings struct {
	Devices      []Choice // the only ones to use; nil is all
	TrafficClass uint8
}

// A Choice names a device and, perhaps, its port and GID.
type Choice struct {
	Device string
	Port   int // from 1; 0 is any
	GID    int // an index; anyGID is any
}

const anyGID = -1

// FromEnv reads TUTTI_RDMA_DEVICE and TUTTI_RDMA_CLASS.
func FromEnv() (s Settings, err error) {
	for text := range strings.SplitSeq(os.Getenv("TUTTI_RDMA_DEVICE"), ",") {
		if text = strings.TrimSpace(text); text == "" {
			continue
		}
		choice, ok := parseChoice(text)
		if !ok {
			return s, fmt.Errorf("TUTTI_RDMA_DEVICE: %.40q is not DEVICE, DEVICE:PORT or DEVICE:PORT:GID, such as mlx5_0:1:3", text)
		}
		s.Devices = append(s.Devices, choice)
	}
	if text := strings.TrimSpace(os.Getenv("TUTTI_RDMA_CLASS")); text != "" {
		class, err := strconv.ParseUint(text, 10, 8)
		if err != nil {
			return s, fmt.Errorf("TUTTI_RDMA_CLASS: %.40q is not a traffic class from 0 to 255", text)
		}
		s.TrafficClass = uint8(class)
	}
	return s, nil
}

func parseChoice(text string) (Choice, bool) {
	device, rest, hasPort := strings.Cut(text, ":")
	portText, gidText, hasGID := strings.Cut(rest, ":")
	port, portErr := strconv.ParseUint(portText, 10, 8)
	gid, gidErr := strconv.ParseUint(gidText, 10, 8)
	c := Choice{Device: device, Port: int(port), GID: anyGID}
	if hasGID {
		c.GID = int(gid)
	}
	return c, device != "" && (!hasPort || portErr == nil && port > 0) && (!hasGID || gidErr == nil)
}

// An UnusableError says why two ranks cannot be linked by RDMA, and what to do about it. When Open
// returns one, it does so at both ends, and the connection is still good for another transport.
type UnusableError struct{ Cause string }

func (e *UnusableError) Error() string { return e.Cause }

// Name returns "rdma".
func (*Transport) Name() string { return "rdma" }
