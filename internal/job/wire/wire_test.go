package wire

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"os/signal"
	"syscall"
	"testing"
	"time"
)

func TestFieldsAndTheirLimits(t *testing.T) {
	msg := Message{}.Int(300).Bool(true).Text("abcdef", 3).Bytes([]byte{9})
	read := func(msg []byte, number, text int) error {
		r := NewReader(msg)
		n, b, s, last := r.Int(number), r.Bool(), r.Text(text), r.Bytes(1)
		if r.End() == nil && (n != 300 || !b || s != "abc" || last[0] != 9) {
			t.Errorf("read %v %v %q %v", n, b, s, last)
		}
		return r.Err()
	}
	if err := read(msg, 300, 3); err != nil {
		t.Fatal(err)
	}
	bad := []error{read(msg, 299, 3), read(msg, 300, 2), read(append(msg, 0), 300, 3)}
	for n := range msg {
		bad = append(bad, read(msg[:n], 300, 3))
	}
	for i, err := range bad {
		if err != ErrMalformed {
			t.Errorf("bad message %d gave %v", i, err)
		}
	}
}

func TestSendNeverBlocks(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	near, err := net.Dial("tcp", listener.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	far, err := listener.Accept()
	if err != nil {
		t.Fatal(err)
	}
	sender, receiver := NewConn(near), NewConn(far)
	defer sender.Close()
	defer receiver.Close()
	const size = 100_000
	sent := 0
	for ; !sender.Backlogged() || sent < 100; sent++ {
		sender.Send(bytes.Repeat([]byte{byte(sent)}, size))
	}
	if !receiver.Unread() || sender.Unread() {
		t.Error("Unread does not tell the two ends apart")
	}
	for i := range sent {
		if msg, err := receiver.Receive(size); err != nil || bytes.Count(msg, []byte{byte(i)}) != size {
			t.Fatalf("message %d is wrong: %v", i, err)
		}
	}
	sender.Send(make([]byte, size+1))
	if _, err := receiver.Receive(size); !errors.Is(err, ErrMalformed) {
		t.Errorf("a message over the limit gave %v", err)
	}
}

// A script is a connection that has only these bytes to read.
type script struct {
	net.Conn
	bytes *bytes.Reader
}

func (s script) Read(p []byte) (int, error) { return s.bytes.Read(p) }

func FuzzReceive(f *testing.F) {
	f.Add([]byte("\x00\x00\x00\x02\x01a\x00\x00\x00\x00"))
	f.Add([]byte("\xff\xff\xff\xff"))
	f.Add([]byte("\x00\x00\x00\x0a\xff\xff\xff\xff\xff\xff\xff\xff\xff\x7f"))
	f.Fuzz(func(t *testing.T, stream []byte) {
		c := NewConn(script{bytes: bytes.NewReader(stream)})
		for {
			msg, err := c.Receive(16)
			if err != nil {
				return
			}
			if field := NewReader(msg).Bytes(8); len(msg) == 0 || len(msg) > 16 || len(field) > 8 {
				t.Fatalf("got %q, with the field %q", msg, field)
			}
		}
	})
}

func TestWritingToAPeerThatHasGoneRaisesNoSignal(t *testing.T) {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGPIPE)
	defer signal.Stop(signals)
	fds, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)
	if err != nil {
		t.Fatal(err)
	}
	file := os.NewFile(uintptr(fds[0]), "socket")
	defer file.Close()
	conn, err := net.FileConn(file)
	if syscall.Close(fds[1]); err != nil {
		t.Fatal(err)
	}
	if _, err := Write(conn, []byte{1}); err != syscall.EPIPE {
		t.Errorf("Write returned %v", err)
	}
	frames := NewConn(conn)
	defer frames.Close()
	frames.Send([]byte{1})
	if _, err := frames.Receive(1); err != io.EOF {
		t.Errorf("Receive returned %v", err)
	}
	select {
	case sig := <-signals:
		t.Errorf("got %v", sig)
	case <-time.After(50 * time.Millisecond):
	}
}
