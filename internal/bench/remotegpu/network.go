package main

import (
	"encoding/binary"
	"errors"
	"io"
	"net"
	"slices"
	"syscall"
	"time"

	"github.com/tutti/tutti/internal/bench"
	"github.com/tutti/tutti/internal/machine"
)

// listen runs handle for each connection to a free port of loopback.
func listen(handle func(*net.TCPConn) error) (net.Listener, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() {
				defer conn.Close()
				_ = handle(conn.(*net.TCPConn)) // the other end reports it
			}()
		}
	}()
	return listener, nil
}

// A request to the plain peer has it read so many bytes, and then write so many.
type request struct {
	In, Out uint64
	Polling bool
}

func answerPlainly(conn *net.TCPConn) error {
	room := make([]byte, 512<<10) // it stays in the cache, which favours the baseline
	for r := (request{}); ; {
		if err := binary.Read(reader(conn, r.Polling), binary.LittleEndian, &r); err != nil {
			return err
		}
		for n := 0; r.In > 0; r.In -= uint64(n) {
			var err error
			if n, err = conn.Read(room[:min(r.In, uint64(len(room)))]); err != nil {
				return err
			}
		}
		for n := 0; r.Out > 0; r.Out -= uint64(n) {
			var err error
			if n, err = conn.Write(room[:min(r.Out, uint64(len(room)))]); err != nil {
				return err
			}
		}
	}
}

// exchange sends out to the plain peer, and fills in with its answer.
func exchange(conn *net.TCPConn, out, in []byte, polling bool) error {
	err := binary.Write(conn, binary.LittleEndian, request{uint64(len(out)), uint64(len(in)), polling})
	if err == nil && len(out) > 0 {
		_, err = conn.Write(out)
	}
	if err == nil {
		_, err = io.ReadFull(reader(conn, polling), in)
	}
	return err
}

func reader(conn *net.TCPConn, polling bool) io.Reader {
	if polling {
		return poller{conn}
	}
	return conn
}

// A poller never sleeps.
type poller struct{ conn *net.TCPConn }

func (p poller) Read(b []byte) (int, error) {
	for ; ; machine.Yield() {
		if n, err := tryRead(p.conn, b); n > 0 || err != nil {
			return n, err
		}
	}
}

// tryRead reads what has arrived, which may be nothing.
func tryRead(conn *net.TCPConn, b []byte) (n int, err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return 0, err
	}
	closed := raw.Control(func(fd uintptr) { n, err = syscall.Read(int(fd), b) })
	if err == syscall.EAGAIN || err == syscall.EINTR {
		return 0, nil
	} else if err = errors.Join(closed, err); err == nil && n == 0 {
		err = io.EOF
	}
	return max(n, 0), err
}

func dial(addr string) (*net.TCPConn, error) {
	conn, err := net.Dial("tcp", addr)
	tcp, _ := conn.(*net.TCPConn)
	return tcp, err
}

// roundTrips returns the microseconds of a round trip between two ends that sleep, and two that poll.
func roundTrips(o options) (figures, error) {
	conn, err := dial(o.Peer)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	result, in := figures{}, make([]byte, 8)
	for _, kind := range []string{"sleeping", "polling"} {
		if result[kind], err = median(o.Trips, func() error { return exchange(conn, nil, in, kind == "polling") }); err != nil {
			return nil, err
		}
	}
	return result, nil
}

// median returns the microseconds that fn takes, after a first call that does not count.
func median(times int, fn func() error) (float64, error) {
	var us []float64
	for range times + 1 {
		start := time.Now()
		if err := fn(); err != nil {
			return 0, err
		}
		us = append(us, time.Since(start).Seconds()*1e6)
	}
	return bench.Median(us[1:]), nil
}

// delayTo returns a relay to addr that holds all bytes back for a while, each way, without limiting their rate.
func delayTo(addr string, delay time.Duration) func(*net.TCPConn) error {
	return func(near *net.TCPConn) error {
		far, err := dial(addr)
		if err != nil {
			return err
		}
		defer far.Close()
		go forward(far, near, delay)
		forward(near, far, delay)
		return nil
	}
}

// forward polls, since a sleep or a wake-up would add a tenth to the delay.
func forward(to, from *net.TCPConn, delay time.Duration) {
	type packet struct {
		data []byte
		due  time.Time
	}
	defer to.Close()
	var held []packet
	for room, open := make([]byte, 64<<10), true; open || len(held) > 0; machine.Yield() {
		n, err := tryRead(from, room)
		if open = err == nil; n > 0 {
			held = append(held, packet{slices.Clone(room[:n]), time.Now().Add(delay)})
		}
		if len(held) > 0 && time.Now().After(held[0].due) {
			_, _ = to.Write(held[0].data) // the other direction finds that end gone
			held = held[1:]
		}
	}
}
