// Command delay joins two network interfaces like a long cable. Linux's netem does the same, where a kernel has it.
//
//	delay 30ms port0 port1
package main

import (
	"encoding/binary"
	"log"
	"net"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

func main() {
	if len(os.Args) != 4 {
		log.Fatal("usage: delay DURATION INTERFACE INTERFACE")
	}
	delay, err := time.ParseDuration(os.Args[1])
	check(err)
	a, b := open(os.Args[2]), open(os.Args[3])
	go carry(a, b, delay)
	carry(b, a, delay)
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// open returns a socket for an interface's frames. Each has a header that keeps segments and checksums for later.
func open(name string) int {
	iface, err := net.InterfaceByName(name)
	check(err)
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW, 0)
	check(err)
	check(unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_VNET_HDR, 1))
	check(unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_IGNORE_OUTGOING, 1))
	check(unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 64<<20))
	all := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ALL))
	check(unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: all, Ifindex: iface.Index}))
	return fd
}

func carry(from, to int, delay time.Duration) {
	type frame struct {
		data []byte
		due  time.Time
	}
	cable := make(chan frame, 1<<16)
	go func() {
		for f := range cable {
			time.Sleep(time.Until(f.due))
			_, _ = unix.Write(to, f.data) // a full queue drops it, as a switch would
		}
	}()
	for room := make([]byte, 1<<17); ; {
		if n, err := unix.Read(from, room); err != unix.EINTR {
			check(err)
			cable <- frame{slices.Clone(room[:n]), time.Now().Add(delay)}
		}
	}
}
