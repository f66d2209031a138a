package verbs

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math/bits"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A Device is an open card with one protection domain. Goroutines may share it.
type Device struct {
	Name     string
	Ports    int
	MaxQueue int  // requests in one queue
	MaxCQ    int  // entries in a completion queue
	MaxReads int  // reads in flight on one connection, either way
	Windows  bool // it has memory windows

	context, domain uintptr
	ops             *cContext
	health
}

// Open opens the InfiniBand and RoCE devices that want accepts. It may return both devices and the
// errors of others.
func Open(want func(name string) bool) (devices []*Device, err error) {
	if err := load(); err != nil {
		return nil, err
	}
	var count int32
	list, err := getDeviceList.create(uintptr(unsafe.Pointer(&count)))
	if errors.Is(err, unix.ENOSYS) { // the kernel has no RDMA
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	defer freeDeviceList.call(list)
	for _, addr := range unsafe.Slice(at[uintptr](list), count) {
		c := at[cDevice](addr)
		d := &Device{Name: unix.ByteSliceToString(c.name[:])}
		if c.transport != transportIB || !want(d.Name) {
			continue
		}
		if openErr := d.open(addr); openErr != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", d.Name, openErr), d.Close())
			continue
		}
		devices = append(devices, d)
	}
	return devices, err
}

func (d *Device) open(device uintptr) (err error) {
	if d.context, err = openDevice.create(device); err != nil {
		return err
	}
	d.ops = at[cContext](d.context)
	if err := unix.SetNonblock(d.EventFD(), true); err != nil {
		return err
	}
	var attr cDeviceAttr
	if err := queryDevice.do(d.context, uintptr(unsafe.Pointer(&attr))); err != nil {
		return err
	}
	d.Ports, d.MaxQueue, d.MaxCQ = int(attr.ports), int(attr.maxQueue), int(attr.maxCQE)
	d.MaxReads = int(min(attr.maxReadsIn, attr.maxReadsOut))
	d.Windows = attr.capabilities&capWindows != 0 && d.ops.allocMW != 0 && d.ops.bindMW != 0
	d.domain, err = allocPD.create(d.context)
	return err
}

// Close closes a device of which nothing is left open.
func (d *Device) Close() error {
	return errors.Join(destroy(freePD, &d.domain), destroy(closeDevice, &d.context))
}

// destroy frees an object, unless it has never been made or is gone already.
func destroy(f *function, object *uintptr) error {
	addr := *object
	if *object = 0; addr == 0 {
		return nil
	}
	return f.do(addr)
}

// A Port describes one of a device's ports.
type Port struct {
	Active     bool
	Ethernet   bool
	Global     bool // packets need a routing header
	LID        uint16
	MTU        int
	MaxMessage int
	GIDs       []GID
	Partitions []uint16 // its table of P_Keys, without the empty end
}

// Describe returns the device's ports. The first has the number 1.
func (d *Device) Describe() ([]Port, error) {
	ports := make([]Port, d.Ports)
	entries := 1
	for i := range ports {
		var attr cPortAttr
		if err := queryPort.do(d.context, uintptr(i+1), uintptr(unsafe.Pointer(&attr))); err != nil {
			return nil, err
		}
		ethernet := attr.linkLayer == linkEthernet
		ports[i] = Port{
			Active: attr.state == portActive, Ethernet: ethernet, Global: ethernet || attr.flags&flagNeedsGRH != 0,
			LID: attr.lid, MTU: 256 << max(attr.mtu-mtu256, 0), MaxMessage: int(attr.maxMessage),
		}
		if entries += int(attr.gids); ports[i].Active {
			ports[i].Partitions = d.partitions(i+1, int(attr.partitions))
		}
	}
	table := make([]GID, entries)
	n, _ := queryGIDTable.call(d.context, uintptr(unsafe.Pointer(&table[0])), uintptr(entries), 0, unsafe.Sizeof(table[0]))
	if int(n) < 0 {
		return nil, fmt.Errorf("reading the GID table: %w", syscall.Errno(-n))
	}
	for _, gid := range table[:n] {
		ports[gid.Port-1].GIDs = append(ports[gid.Port-1].GIDs, gid)
	}
	return ports, nil
}

// FullMember is the bit of a P_Key that limited members of a partition lack. The others are the partition's number,
// which is 0 in an empty entry.
const FullMember = 0x8000

func (d *Device) partitions(port, entries int) []uint16 {
	keys, used := make([]uint16, entries), 0
	for i := range keys {
		var key [2]byte
		_ = queryPKey.do(d.context, uintptr(port), uintptr(i), uintptr(unsafe.Pointer(&key))) // or it counts as empty
		if keys[i] = binary.BigEndian.Uint16(key[:]); keys[i]&^FullMember != 0 {
			used = i + 1
		}
	}
	return keys[:used]
}

func mtuCode(bytes int) int { return mtu256 + bits.Len(uint(bytes/512)) }
