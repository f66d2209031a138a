// Package rdma links two ranks through InfiniBand or RoCE cards. It works only on Linux.
//
// A link is several reliable connections. One carries the stream of bytes, as writes into the peer's
// ring. The others, two each way, read the memory that the peer exposes; they are separate because
// revoking a key breaks the connection that is using it. No peer is ever let write anywhere but in
// its ring. The authenticated connection over which the link was set up stays open: it renews those
// others, and closes when the peer dies.
package rdma

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"
)

// Settings are what a user can override.
type Settings struct {
	Devices      []Choice // the only ones to use; nil is all
	TrafficClass uint8
	ServiceLevel uint8
	Partition    uint16 // the P_Key to use; 0 is any
}

// A Choice names a device and, perhaps, its port and GID.
type Choice struct {
	Device string
	Port   int // from 1; 0 is any
	GID    int // an index; anyGID is any
}

const anyGID = -1

// FromEnv reads the TUTTI_RDMA_ variables.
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
	class, badClass := number("TUTTI_RDMA_CLASS", 10, 8, "a traffic class from 0 to 255")
	level, badLevel := number("TUTTI_RDMA_SL", 10, 4, "a service level from 0 to 15")
	key, badKey := number("TUTTI_RDMA_PKEY", 0, 16, "a P_Key such as 0x8012")
	s.TrafficClass, s.ServiceLevel, s.Partition = uint8(class), uint8(level), uint16(key)
	return s, cmp.Or(badClass, badLevel, badKey)
}

// number reads a variable, which is 0 if it is not set.
func number(name string, base, bits int, what string) (uint64, error) {
	text := cmp.Or(strings.TrimSpace(os.Getenv(name)), "0")
	n, err := strconv.ParseUint(text, base, bits)
	if err != nil {
		return 0, fmt.Errorf("%s: %.40q is not %s", name, text, what)
	}
	return n, nil
}

// ErrNoDevice says that the host has nothing of RDMA.
var ErrNoDevice = errors.New("there is no RDMA device; if the host has a card, load its driver")

// A Rank is what a Transport must know of the job.
type Rank struct {
	Before  [][]int       // the processors of each earlier rank of this host, with which it shares the cards
	Peers   int           // on other hosts
	Timeout time.Duration // three quarters of which an outage may last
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
