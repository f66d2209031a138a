// Package transporttest holds the tests that every transport must pass.
package transporttest

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"net"
	"path/filepath"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/transport"
)

// patience bounds what should be quick, generously enough for an emulated machine.
const patience = 2 * time.Minute

// A Suite tests the links that Open makes.
type Suite struct {
	// Open returns the two ends of a new link. The suite closes them.
	Open func(t *testing.T) (a, b transport.Link)

	// Bytes is about how much a test sends. It should be several times what a link holds.
	Bytes int
}

// Run runs the tests.
func (s Suite) Run(t *testing.T) {
	for name, test := range map[string]func(*testing.T, *end, *end){
		"Stream":   s.testStream,
		"Wakeup":   s.testWakeup,
		"Pressure": s.testPressure,
		"Close":    s.testClose,
		"Get":      s.testGet,
		"Withdraw": s.testWithdraw,
	} {
		t.Run(name, func(t *testing.T) {
			a, b := s.Open(t)
			ends := [2]*end{{Link: a, t: t}, {Link: b, t: t}}
			defer ends[0].close()
			defer ends[1].close()
			test(t, ends[0], ends[1])
		})
	}
}

// Sockets returns the dialling and the accepting end of a connection, on network "tcp" or "unix".
func Sockets(t *testing.T, network string) (dialled, accepted net.Conn) {
	address := "127.0.0.1:0"
	if network == "unix" {
		address = filepath.Join(t.TempDir(), "s")
	}
	listener, err := net.Listen(network, address)
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	if dialled, err = net.Dial(network, listener.Addr().String()); err != nil {
		t.Fatal(err)
	}
	if accepted, err = listener.Accept(); err != nil {
		t.Fatal(err)
	}
	return dialled, accepted
}

// Link opens both ends of a link.
func Link(t *testing.T, tr transport.Transport, dialled, accepted net.Conn) (a, b transport.Link) {
	opened := make(chan error)
	go func() {
		var err error
		b, err = tr.Open(accepted, false)
		opened <- err
	}()
	a, err := tr.Open(dialled, true)
	if err = errors.Join(err, <-opened); err != nil {
		t.Fatal(err)
	}
	return a, b
}

// An end uses a link as the engine does: it sleeps whenever it cannot go on, so a lost wake-up fails
// the test.
type end struct {
	transport.Link
	t      *testing.T
	closed bool
}

func (e *end) close() {
	if !e.closed {
		e.closed = true
		if err := e.Close(); err != nil {
			e.t.Error(err)
		}
	}
}

// sleep reports whether the link stirred within a time.
func (e *end) sleep(room bool, limit time.Duration) bool {
	w := e.Arm(room)
	for armed := time.Now(); time.Since(armed) < 2*time.Microsecond; {
	}
	ready := e.Ready(room)
	fds := []unix.PollFd{{Fd: int32(w.FD), Events: unix.POLLIN}}
	if w.Write {
		fds[0].Events |= unix.POLLOUT
	}
	if w.Out != 0 {
		fds = append(fds, unix.PollFd{Fd: int32(w.Out), Events: unix.POLLOUT})
	}
	for err := error(unix.EINTR); !ready && err == unix.EINTR; {
		_, err = unix.Poll(fds, int(limit.Milliseconds()))
	}
	e.Disarm(fds[0].Revents != 0)
	return ready || fds[0].Revents|fds[len(fds)-1].Revents != 0
}

var errStuck = errors.New("the link never woke its sleeping end")

func (e *end) send(head, body []byte) error {
	for len(head)+len(body) > 0 {
		n, err := e.Send(head, body)
		if err != nil {
			return err
		}
		if n == 0 && !e.sleep(true, patience) {
			return errStuck
		}
		head, body = head[min(n, len(head)):], body[max(n-len(head), 0):]
	}
	return nil
}

// receive takes size bytes in multiples of unit.
func (e *end) receive(size, unit int) ([]byte, error) {
	got := make([]byte, 0, size)
	for len(got) < size {
		var n int
		var err error
		if reader, ok := e.Link.(transport.Reader); ok && unit == 1 {
			n, err = reader.Read(got[len(got):size])
			got = got[:len(got)+n]
		} else {
			var p []byte
			p, err = e.Peek(unit, size-len(got))
			if n = min(len(p), size-len(got)) / unit * unit; n > 0 {
				got = append(got, p[:n]...)
				e.Release(n)
			} else if len(p) > 0 {
				err = errors.New("the link returned fewer bytes than Peek asked for")
			}
		}
		if err != nil {
			return got, err
		}
		if n == 0 && !e.sleep(false, patience) {
			return got, errStuck
		}
	}
	return got, nil
}

func noise(seed uint64, n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8)}).Read(b) // it never fails
	return b
}

type message struct {
	head, body []byte
	unit       int
}

// messages returns about Bytes of them, of every size class.
func (s Suite) messages() (list []message) {
	random := rand.New(rand.NewPCG(1, 2))
	for total := 0; total < s.Bytes; {
		unit := 1 << random.IntN(4)
		size := random.IntN(1<<random.IntN(19)) / unit * unit
		seed := uint64(len(list))
		list = append(list, message{noise(seed, 1+random.IntN(transport.MaxHead)), noise(seed+1, size), unit})
		total += size
	}
	return list
}

func (e *end) expect(list []message) {
	for i, m := range list {
		head, err := e.receive(len(m.head), len(m.head))
		var body []byte
		if err == nil {
			body, err = e.receive(len(m.body), m.unit)
		}
		if err != nil || !bytes.Equal(head, m.head) || !bytes.Equal(body, m.body) {
			e.t.Fatalf("message %d, of %d+%d bytes, did not arrive whole: %v", i, len(m.head), len(m.body), err)
		}
	}
}

// transfer sends list from one end while the other receives it.
func transfer(from, to *end, list []message) {
	sent := make(chan error, 1)
	go func() {
		var err error
		for i := 0; i < len(list) && err == nil; i++ {
			err = from.send(list[i].head, list[i].body)
		}
		sent <- err
	}()
	to.expect(list)
	if err := <-sent; err != nil {
		from.t.Fatal(err)
	}
}

func (s Suite) testStream(_ *testing.T, a, b *end) {
	transfer(a, b, s.messages())
	transfer(b, a, s.messages())
}

func (s Suite) testWakeup(t *testing.T, a, b *end) {
	for i := range 50 {
		transfer(a, b, []message{{noise(uint64(i), 48), noise(1, 8), 4}})
		a, b = b, a
	}
	for range 20 { // what the link has to say for itself dies down
		if p, err := a.Peek(1, 1); len(p) > 0 || err != nil {
			t.Fatalf("an idle link has %d bytes and the error %v", len(p), err)
		}
		if !a.sleep(false, 20*time.Millisecond) {
			return
		}
	}
	t.Error("an idle link does not let its end sleep")
}

// testPressure fills a link that nobody reads.
func (s Suite) testPressure(t *testing.T, a, b *end) {
	m := message{noise(1, 48), noise(2, 64<<10), 8}
	var list []message
	for taken := len(m.head) + len(m.body); ; {
		if taken == len(m.head)+len(m.body) {
			list, taken = append(list, m), 0
		}
		n, err := a.Send(m.head[min(taken, len(m.head)):], m.body[max(taken-len(m.head), 0):])
		if taken += n; err != nil || len(list) > 4096 {
			t.Fatalf("the link took %d messages that nobody read, and then gave the error %v", len(list), err)
		}
		if n == 0 {
			rest := make(chan error, 1)
			go func() { rest <- a.send(m.head[min(taken, len(m.head)):], m.body[max(taken-len(m.head), 0):]) }()
			b.expect(list)
			if err := <-rest; err != nil {
				t.Fatal(err)
			}
			return
		}
	}
}

func (s Suite) testClose(t *testing.T, a, b *end) {
	transfer(a, b, []message{{noise(1, 48), nil, 1}})
	a.close()
	if _, err := b.receive(1, 1); err == nil || errors.Is(err, errStuck) {
		t.Errorf("the peer of a closed end got the error %v", err)
	}
}

// expose returns a window on new data at one end, if the link has such things.
func expose(t *testing.T, e *end, size int) (transport.Direct, transport.Window, []byte) {
	direct, ok := e.Link.(transport.Direct)
	if !ok {
		return nil, transport.Window{}, nil
	}
	data := noise(3, size)
	w := direct.Expose(data, false)
	if w == (transport.Window{}) {
		t.Log("this system does not let ordinary memory be exposed")
		return nil, w, nil
	}
	return direct, w, data
}

func (e *end) get(p []byte, w transport.Window, off int) error {
	for deadline := time.Now().Add(patience); len(p) > 0; {
		n, err := e.Link.(transport.Direct).Get(p, w, off, false)
		if err != nil {
			return err
		}
		if p, off = p[n:], off+n; time.Now().After(deadline) {
			return errStuck
		}
	}
	return nil
}

func (s Suite) testGet(t *testing.T, a, b *end) {
	if direct, w, data := expose(t, a, s.Bytes/4+77); direct != nil {
		got := make([]byte, len(data)-101)
		if err := b.get(got, w, 101); err != nil || !bytes.Equal(got, data[101:]) {
			t.Errorf("Get did not bring the peer's bytes: %v", err)
		}
		direct.Withdraw(w, false)
	}
	transfer(a, b, []message{{noise(1, 48), nil, 1}})
}

func (s Suite) testWithdraw(t *testing.T, a, b *end) {
	if direct, w, data := expose(t, a, 1<<16); direct != nil {
		_, other, _ := expose(t, a, 1<<16)
		direct.Withdraw(w, true)
		if err := b.get(make([]byte, len(data)), w, 0); !errors.Is(err, transport.ErrWithdrawn) {
			t.Errorf("Get from a withdrawn window gave the error %v", err)
		}
		if err := b.get(make([]byte, len(data)), other, 0); err != nil {
			t.Errorf("Get from another window gave the error %v", err)
		}
		direct.Withdraw(other, false)
	}
	transfer(a, b, []message{{noise(1, 48), nil, 1}})
}
