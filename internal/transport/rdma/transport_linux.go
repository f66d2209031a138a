package rdma

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/transport/rdma/verbs"
)

// A Transport makes one rank's RDMA links. It opens the cards when the first is needed.
type Transport struct {
	Settings
	Rank
	Warn func(error) // if set, is told when a large message has to be copied after all

	once      sync.Once
	cards     []*card
	endpoints []endpoint
	err       error // why there are none
}

// Probe describes the ports that this process would use, or says why it can use none, and what to do.
func Probe(s Settings) (string, error) {
	t := &Transport{Settings: s}
	defer t.Close()
	if err := t.open(); err != nil {
		return "", err
	}
	first := t.endpoints[0]
	memory, err := newRingMemory(first.port.card, first.Cells)
	if err != nil {
		return "", err
	}
	var ports []string
	for _, e := range t.endpoints {
		kind := "InfiniBand"
		if e.port.Ethernet {
			kind = "RoCE"
		}
		ports = append(ports, fmt.Sprintf("%s (%s, %g Gb/s, MTU %d)", e.Rail, kind, e.Rate, e.MTU))
	}
	return strings.Join(slices.Compact(ports), ", "), memory.close()
}

func (t *Transport) open() error {
	t.once.Do(func() { t.err = t.findEndpoints() })
	return t.err
}

func (t *Transport) findEndpoints() error {
	names, _ := fs.Glob(os.DirFS(sysfs), "*") // spares most hosts the loading of the library
	if len(names) == 0 {
		return ErrNoDevice
	}
	memlock := raiseMemlock()
	have := strings.Join(names, ", ")
	for _, c := range t.Devices {
		if !slices.Contains(names, c.Device) {
			return fmt.Errorf("TUTTI_RDMA_DEVICE names %.40q, but the devices are %s", c.Device, have)
		}
	}
	ports, err := t.openPorts()
	own, rivals := t.locate("/")
	prefer(ports, own, rivals)
	t.endpoints = endpoints(ports, t.Settings, ownPrefixes)
	for i := range t.endpoints {
		e := &t.endpoints[i]
		e.Cells = min(e.port.card.mostCells(), ringCells(e.Rate, t.Peers, memlock))
	}
	switch {
	case len(t.endpoints) > 0:
		return nil
	case err != nil:
		return err
	case len(t.cards) == 0:
		return fmt.Errorf("libibverbs finds no InfiniBand or RoCE device among %s; install its providers (on Debian, "+
			"ibverbs-providers), and give a container /dev/infiniband", have)
	case t.Partition != 0:
		return fmt.Errorf("TUTTI_RDMA_PKEY is %#x, but no active port is in that partition; see %s/*/ports/*/pkeys", t.Partition, sysfs)
	case t.Devices != nil:
		return errors.New("TUTTI_RDMA_DEVICE names no active port with such a GID; see ibv_devinfo -v")
	}
	return fmt.Errorf("no port of %s is active and has an address in this network namespace; see ibv_devinfo -v", have)
}

// raiseMemlock lifts the soft limit on pinned memory to the hard one, and returns that.
func raiseMemlock() uint64 {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) == nil {
		limit.Cur = limit.Max
		_ = unix.Setrlimit(unix.RLIMIT_MEMLOCK, &limit) // registering says what is missing
	}
	return limit.Cur
}

// openPorts returns the active ports, and the errors of the cards that it had to leave out.
func (t *Transport) openPorts() (active []*port, err error) {
	devices, err := verbs.Open(func(name string) bool {
		return t.Devices == nil || slices.ContainsFunc(t.Devices, func(c Choice) bool { return c.Device == name })
	})
	for _, d := range devices {
		c := newCard(d)
		t.cards = append(t.cards, c)
		ports, portErr := d.Describe()
		err = errors.Join(err, portErr)
		for i, described := range ports {
			if p := (&port{Port: described, card: c, number: i + 1}); p.Active {
				p.describe(sysfs)
				active = append(active, p)
			}
		}
	}
	return active, err
}

// Close closes the cards. All links must be closed before.
func (t *Transport) Close() (err error) {
	for _, c := range t.cards {
		err = errors.Join(err, c.close())
	}
	t.cards = nil
	return err
}
