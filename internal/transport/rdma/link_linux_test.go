package rdma

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/shared"
	"github.com/tutti/tutti/internal/transport"
	"github.com/tutti/tutti/internal/transport/rdma/verbs"
	"github.com/tutti/tutti/internal/transport/transporttest"
)

const patience = 2 * time.Minute

// RunLinkTests needs two devices. The tests of whole jobs, which are outside the package, call it.
func RunLinkTests(t *testing.T) {
	t.Run("Conformance", testConformance)
	t.Run("ConformanceOnASmallCard", testSmallCard)
	t.Run("OnlyExposedBytesCanBeRead", testBounds)
	t.Run("MessageOverAWindow", testOverAWindow)
	t.Run("WithdrawAndAbandonUnderWay", testInterruptions)
	t.Run("WithdrawInsideARead", testWithdrawInsideARead)
	t.Run("WithdrawBeforeARead", testWithdrawBeforeARead)
	t.Run("SeveralGets", testSeveralGets)
	t.Run("RegionsAreKeptWithoutWindows", testKeptRegions)
	t.Run("FreeWhileExposed", testFreeWhileExposed)
	t.Run("Registrations", testRegistrations)
	t.Run("NoAllocation", testNoAllocation)
	t.Run("CompletionError", testCompletionError)
}

// ranks is the transports of two ranks of a host, which therefore use different cards.
type ranks [2]*Transport

func newRanks(t *testing.T) (r ranks) {
	for i := range r {
		r[i] = &Transport{Rank: Rank{Before: slices.Repeat([][]int{{0, 1}}, i)}, Warn: func(err error) { t.Error(err) }}
		if err := r[i].open(); err != nil {
			t.Fatal(err)
		}
		if keys := r[i].endpoints[0].Partitions; len(keys) != 1 || keys[0] != 0xffff {
			t.Errorf("the P_Keys are %x, and RoCE has only the default one", keys)
		}
		t.Cleanup(func() {
			if err := r[i].Close(); err != nil { // a card refuses while anything of it is left
				t.Error(err)
			}
		})
	}
	return r
}

func (ranks) Name() string { return "rdma" }

func (r ranks) Open(conn net.Conn, dialer bool) (transport.Link, error) {
	if dialer {
		return r[0].Open(conn, true)
	}
	return r[1].Open(conn, false)
}

func (r ranks) link(t *testing.T) (a, b transport.Link) {
	dialled, accepted := transporttest.Sockets(t, "tcp")
	return transporttest.Link(t, r, dialled, accepted)
}

func newLinks(t *testing.T) (a, b *link) {
	first, second := newRanks(t).link(t)
	t.Cleanup(func() {
		if err := errors.Join(first.Close(), second.Close()); err != nil {
			t.Error(err)
		}
	})
	a, b = first.(*link), second.(*link)
	if a.card.Name == b.card.Name {
		t.Errorf("both ranks use %s", a.card.Name)
	}
	return a, b
}

func testConformance(t *testing.T) {
	transporttest.Suite{Open: newRanks(t).link, Bytes: 1 << 20}.Run(t)
}

// testSmallCard takes the paths that a card with tight limits and no memory windows needs.
func testSmallCard(t *testing.T) {
	r := newRanks(t)
	for _, tr := range r {
		for i := range tr.endpoints {
			e := &tr.endpoints[i]
			e.Cells, e.MaxMessage, e.Reads, e.MTU, e.port.card.bindErr = 23, 4096, 1, 512, errNoWindows
		}
	}
	transporttest.Suite{Open: r.link, Bytes: 128 << 10}.Run(t)
}

// getAll sleeps whenever it cannot go on, so a lost wake-up shows.
func getAll(l *link, p []byte, w transport.Window) error {
	for off := 0; off < len(p); {
		n, err := l.Get(p[off:], w, off, false)
		if off += n; err != nil {
			return err
		}
		if n == 0 && !sleep(l) {
			return errors.New("the link never woke up")
		}
	}
	return nil
}

func sleep(l *link) bool {
	w, ready := l.Arm(false), l.Ready(false)
	fds := []unix.PollFd{{Fd: int32(w.FD), Events: unix.POLLIN}}
	for err := error(unix.EINTR); !ready && err == unix.EINTR; {
		_, err = unix.Poll(fds, int(patience.Milliseconds()))
	}
	l.Disarm(fds[0].Revents != 0)
	return ready || fds[0].Revents != 0
}

// fetch checks that b gets new data out of src and into dst.
func fetch(t *testing.T, a, b *link, dst, src []byte) {
	t.Helper()
	rand.Read(src)
	w := a.Expose(src, false)
	defer a.Withdraw(w, false)
	if err := getAll(b, dst, w); err != nil || !bytes.Equal(dst, src) {
		t.Errorf("Get did not bring the peer's bytes: %v", err)
	}
}

func alloc(t *testing.T, size int) []byte {
	p, err := shared.Alloc(size)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = shared.Free(p) }) // unless the test has
	return p
}

func testBounds(t *testing.T) {
	a, b := newLinks(t)
	for _, c := range []struct{ windows, alloc bool }{{true, false}, {true, true}, {false, false}, {false, true}} {
		whole := make([]byte, 1<<16)
		if c.alloc {
			whole = alloc(t, len(whole))
		}
		if !c.windows {
			a.card.bindErr = errNoWindows
		}
		part := whole[5000:6000]
		refused := func(w transport.Window, shift int) {
			w.Place += uint64(shift)
			if err := getAll(b, make([]byte, len(part)), w); !errors.Is(err, transport.ErrWithdrawn) {
				t.Errorf("%+v: a read that is off by %d gave the error %v", c, shift, err)
			}
		}
		if w := a.Expose(part, true); w != (transport.Window{}) {
			t.Errorf("%+v: memory was exposed for writing", c)
		}
		w := a.Expose(part, false)
		if used := a.direct.exports[w.Serial].window != nil; used != c.windows {
			t.Errorf("%+v: a window was used: %v (%v)", c, used, a.card.bindErr)
		}
		if !c.windows || !c.alloc { // Linux's software RoCE checks the bounds of a window's region, not its own
			refused(w, -1)
			refused(w, 1)
		}
		a.Withdraw(w, c.alloc && !c.windows) // that region is kept unless the peer may still be reading
		refused(w, 0)
		fetch(t, a, b, make([]byte, len(part)), part)
	}
}

func testOverAWindow(t *testing.T) {
	a, b := newLinks(t)
	a.card.maxWindow = 4096
	for _, size := range []int{4097, 4096} {
		src := alloc(t, size)
		w := a.Expose(src, false)
		if used := a.direct.exports[w.Serial].window != nil; used != (size == 4096) {
			t.Errorf("%d bytes use a window: %v", size, used)
		}
		a.Withdraw(w, false)
		fetch(t, a, b, make([]byte, size), src)
	}
}

func testInterruptions(t *testing.T) {
	a, b := newLinks(t)
	const size = (maxReads + 1) * maxRead // so that one Get cannot post it all
	src, dst := alloc(t, size), alloc(t, size)
	begin := func() transport.Window {
		w := a.Expose(src, false)
		if n, err := b.Get(dst, w, 0, false); n != 0 || err != nil {
			t.Fatalf("the first Get gave %d bytes and the error %v", n, err)
		}
		return w
	}

	w := begin()
	a.Withdraw(w, true)
	if err := getAll(b, dst, w); !errors.Is(err, transport.ErrWithdrawn) {
		t.Errorf("a Get whose window went away gave the error %v", err)
	}
	fetch(t, a, b, dst[:4096], src[:4096])

	rand.Read(src)
	w = begin()
	b.Abandon()
	clear(dst)
	a.Withdraw(w, true)
	fetch(t, a, b, make([]byte, maxRead), make([]byte, maxRead)) // time enough for the abandoned reads
	if !bytes.Equal(dst, make([]byte, size)) {
		t.Error("bytes arrived after Abandon")
	}
}

// Software RoCE refuses the rest of a read in a packet that the reader takes for an old one, and then says no more.
func testWithdrawInsideARead(t *testing.T) {
	const size = (2*maxReads + 1) * maxRead // more than can have been posted by then
	src, dst := alloc(t, size), alloc(t, size)
	a, b := newLinks(t)
	for i := range src {
		src[i] = 1
	}
	for range 20 {
		clear(dst)
		w := a.Expose(src, false)
		var n int
		var err error
		for dst[0] == 0 && err == nil {
			n, err = b.Get(dst, w, 0, false)
		}
		a.Withdraw(w, true)
		for more := 0; n < size && err == nil && sleep(b); n += more {
			more, err = b.Get(dst[n:], w, n, false)
		}
		if !errors.Is(err, transport.ErrWithdrawn) {
			t.Fatalf("a Get whose window went away gave %d bytes and the error %v", n, err)
		}
	}
	fetch(t, a, b, dst[:4096], src[:4096])
}

// If the network loses the card's one refusal, a read ends as if the card were dead.
func testWithdrawBeforeARead(t *testing.T) {
	src, dst := alloc(t, 4096), alloc(t, 4096)
	a, b := newLinks(t)
	w := a.Expose(src, false)
	a.Withdraw(w, true)
	for !b.control.wasWithdrawn(w.Serial) {
		time.Sleep(time.Millisecond)
	}
	if n, err := b.Get(dst, w, 0, false); n != 0 || err != nil {
		t.Fatalf("the call that posts the read gave %d bytes and the error %v", n, err)
	}
	b.onRead(verbs.RetriesExceeded, b.reading.generation, 0)
	if _, err := b.Get(dst, w, 0, false); !errors.Is(err, transport.ErrWithdrawn) {
		t.Fatalf("Get gave the error %v", err)
	}
	fetch(t, a, b, dst, src)
}

// The second of three Gets loses its window, which breaks the connections that the others share.
func testSeveralGets(t *testing.T) {
	const size = 2*maxRead + 64
	a, b := newLinks(t)
	src, dst := alloc(t, 3*size), alloc(t, 3*size)
	rand.Read(src)
	for _, told := range []bool{false, true} {
		clear(dst)
		var windows [3]transport.Window
		for i := range windows {
			windows[i] = a.Expose(src[i*size:][:size], false)
		}
		a.Withdraw(windows[1], told)
		for i, w := range windows {
			if !b.Prefetch(dst[i*size:][:size], w, 0) {
				t.Fatalf("Get %d was not begun", i)
			}
		}
		if flying := b.reading.posted - b.reading.counted; !told && flying != 9 {
			t.Errorf("%d reads are in flight, want 9", flying)
		}
		for i, w := range windows {
			err := getAll(b, dst[i*size:][:size], w)
			if whole := err == nil && bytes.Equal(dst[i*size:][:size], src[i*size:][:size]); i == 1 && err != transport.ErrWithdrawn || i != 1 && !whole {
				t.Errorf("Get %d gave the error %v, or wrong bytes", i, err)
			}
			a.Withdraw(w, false)
		}
	}
}

func testKeptRegions(t *testing.T) {
	a, b := newLinks(t)
	a.card.bindErr = errNoWindows
	src := alloc(t, 8192)
	key := func(early bool) uint64 {
		w := a.Expose(src[:4096], false)
		a.Withdraw(w, early)
		return w.Key
	}
	if first, second, third := key(false), key(true), key(false); first != second || second == third {
		t.Errorf("the keys are %d, %d and %d; only a revoked one should change", first, second, third)
	}
	for range 2 {
		fetch(t, a, b, make([]byte, 4096), src[:4096])
		if err := shared.Find(src).Renew(); err != nil { // which gives it other pages
			t.Fatal(err)
		}
	}
}

// The cleanup of newLinks checks that the region has gone in the end.
func testFreeWhileExposed(t *testing.T) {
	a, b := newLinks(t)
	mem, err := shared.Alloc(4096)
	if err != nil {
		t.Fatal(err)
	}
	first := a.Expose(mem, false)
	a.Expose(mem, false) // left for Close
	if err := shared.Free(mem); err != nil {
		t.Fatal(err)
	}
	a.Withdraw(first, false)
	if fetch(t, a, b, alloc(t, 4096), alloc(t, 4096)); a.card.bindErr != nil {
		t.Errorf("windows are no longer used: %v", a.card.bindErr)
	}
}

func testRegistrations(t *testing.T) {
	pinned := func() (kilobytes int) {
		status, _ := os.ReadFile("/proc/self/status")
		_, line, _ := strings.Cut(string(status), "VmPin:")
		if _, err := fmt.Sscan(line, &kilobytes); err != nil {
			t.Fatal(err)
		}
		return kilobytes << 10
	}
	a, b := newLinks(t)
	const size = 256 << 10
	before := pinned()

	// New pages at an old address, as a C library's free and malloc give.
	mem, err := unix.Mmap(-1, 0, 2*size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		t.Fatal(err)
	}
	defer unix.Munmap(mem)
	for range 2 {
		fetch(t, a, b, mem[:size], mem[size:])
		if err := unix.Madvise(mem, unix.MADV_DONTNEED); err != nil {
			t.Fatal(err)
		}
	}
	if now := pinned(); now != before {
		t.Errorf("%d bytes of ordinary memory stay pinned", now-before)
	}

	segment := alloc(t, 2*size)
	for range 2 {
		for range 2 {
			fetch(t, a, b, segment[:size], segment[size:])
		}
		if now := pinned(); now-before != 2*len(segment) {
			t.Errorf("%d bytes are pinned, want the segment once for each card", now-before)
		}
		if err := shared.Find(segment).Renew(); err != nil {
			t.Fatal(err)
		}
	}
	fetch(t, a, b, segment[:size], segment[size:])
	if err := shared.Free(segment); err != nil || pinned() != before {
		t.Errorf("%d bytes stay pinned after Free, whose error is %v", pinned()-before, err)
	}
}

func testNoAllocation(t *testing.T) {
	a, b := newLinks(t)
	head, body := make([]byte, 48), make([]byte, 64)
	allocations := testing.AllocsPerRun(2*usualCells, func() {
		for n := 0; n == 0; {
			n, _ = a.Send(head, body)
		}
		p, err := b.Peek(1, 1)
		for p == nil && err == nil {
			p, err = b.Peek(1, 1)
		}
		b.Release(len(p))
	})
	if allocations != 0 || a.err != nil || b.err != nil {
		t.Errorf("a message allocates %v times; errors: %v, %v", allocations, a.err, b.err)
	}
}

func testCompletionError(t *testing.T) {
	a, _ := newLinks(t)
	a.ring.peer.Key++
	_, err := a.Send(make([]byte, 48), nil)
	for err == nil && sleep(a) {
		_, err = a.Peek(1, 1)
	}
	if err == nil || !strings.Contains(err.Error(), "RDMA on rxe0: remote access error") {
		t.Errorf("a write with a wrong key gave the error %v", err)
	}
}
