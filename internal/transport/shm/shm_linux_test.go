package shm

import (
	"bytes"
	"errors"
	"math"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/shared"
	"github.com/tutti/tutti/internal/transport"
	"github.com/tutti/tutti/internal/transport/transporttest"
)

func open(t *testing.T, tr Transport) (a, b *link) {
	dialled, accepted := transporttest.Sockets(t, "unix")
	x, y := transporttest.Link(t, tr, dialled, accepted)
	return x.(*link), y.(*link)
}

func TestConformance(t *testing.T) {
	transporttest.Suite{Bytes: 8 << 20, Open: func(t *testing.T) (a, b transport.Link) { return open(t, Transport{}) }}.Run(t)
}

func TestConformanceWithRingsAlone(t *testing.T) {
	transporttest.Suite{Bytes: 8 << 20, Open: func(t *testing.T) (transport.Link, transport.Link) {
		a, b := open(t, Transport{})
		a.bounce.count, b.bounce.count = 0, 0
		return a, b
	}}.Run(t)
}

// The smallest ring, with counters that are about to wrap around.
func TestConformanceLateInLife(t *testing.T) {
	transporttest.Suite{Bytes: 8 << 20, Open: func(t *testing.T) (transport.Link, transport.Link) {
		a, b := open(t, Transport{Peers: 1000})
		late := position{math.MaxUint32 - 40, math.MaxUint32 - 1<<20 + 1}
		for _, l := range []*link{a, b} {
			l.writer.at, l.writer.seen, l.reader.at, l.reader.told = late, late, late, late
			l.reader.consumed.Store(uint64(late.cells)<<32 | uint64(late.bytes))
			for i := range l.reader.cells {
				l.reader.cells[i].stamp.Store(uint64(late.cells) << 32)
			}
		}
		return a, b
	}}.Run(t)
}

func TestMappingsFollowTheSegment(t *testing.T) {
	a, b := open(t, Transport{})
	defer a.Close()
	defer b.Close()
	mem, err := shared.Alloc(3 << 20)
	if err != nil {
		t.Fatal(err)
	}
	w := a.Expose(mem[100:200], true)
	if n, err := b.Put(w, 10, []byte("hello"), false); n != 5 || err != nil || string(mem[110:115]) != "hello" {
		t.Fatalf("Put moved %d bytes, with the error %v, and left %q", n, err, mem[110:115])
	}
	if _, err := b.Map(w, 4<<20); err == nil {
		t.Error("Map reached past the end of the segment")
	}

	// A peer that writes late reaches only the old pages.
	late, _ := b.Map(w, 100)
	a.Withdraw(w, true)
	if err := shared.Find(mem).Renew(); err != nil {
		t.Fatal(err)
	}
	copy(late[10:], "stale")
	if _, err := b.Put(w, 0, []byte{1}, false); !errors.Is(err, transport.ErrWithdrawn) || string(mem[110:115]) != "hello" {
		t.Errorf("a late Put gave the error %v, and the memory has %q", err, mem[110:115])
	}
	if fresh, err := b.Map(a.Expose(mem[110:], false), 5); err != nil || !bytes.Equal(fresh, mem[110:115]) {
		t.Errorf("the renewed segment reads %q, with the error %v", fresh, err)
	}

	if err := shared.Free(mem); err != nil {
		t.Fatal(err)
	}
	if _, err := b.Peek(1, 1); err != nil || len(b.mapped) != 0 {
		t.Errorf("after Free the peer has %d mappings and the error %v", len(b.mapped), err)
	}
}

func TestAWindowAndItsMappingCanBeUsedAgain(t *testing.T) {
	a, b := open(t, Transport{})
	defer a.Close()
	defer b.Close()
	mem, err := shared.Alloc(8192)
	if err != nil {
		t.Fatal(err)
	}
	defer shared.Free(mem)
	w := a.Expose(mem[64:], true)
	mapped, err := b.Map(w, 1)
	if err != nil {
		t.Fatal(err)
	}
	a.Withdraw(w, false)
	if _, err := b.Put(w, 0, []byte{7}, false); err != nil || !b.Exposed(w) || mem[64] != 7 {
		t.Errorf("a window that was done with gave the error %v, and left %d", err, mem[64])
	}
	if mapped[0] != 7 {
		t.Errorf("its mapping reads %d", mapped[0])
	}
}

func TestALostSegmentIsExportedAgain(t *testing.T) {
	a, b := open(t, Transport{})
	defer a.Close()
	defer b.Close()
	var mems [2][]byte
	for i := range mems {
		var err error
		if mems[i], err = shared.Alloc(4096); err != nil {
			t.Fatal(err)
		}
		defer func() { _ = shared.Free(mems[i]) }()
		mems[i][0] = byte(i + 1)
	}
	kept, err := b.Map(a.Expose(mems[0], false), 1)
	if err != nil {
		t.Fatal(err)
	}

	var limit unix.Rlimit
	w := a.Expose(mems[1], false)
	if err := errors.Join(unix.Getrlimit(unix.RLIMIT_NOFILE, &limit), unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Max: limit.Max})); err != nil {
		t.Fatal(err)
	}
	_, lost := b.Map(w, 1)
	if err := unix.Setrlimit(unix.RLIMIT_NOFILE, &limit); err != nil || !errors.Is(lost, unix.EMFILE) || !errors.Is(lost, transport.ErrRefused) {
		t.Fatalf("with no descriptor, Map gave the error %v; restoring the limit gave %v", lost, err)
	}

	for i, mem := range mems {
		if got, err := b.Map(a.Expose(mem, false), 1); err != nil || got[0] != byte(i+1) || kept[0] != 1 {
			t.Errorf("afterwards segment %d reads %v, with the error %v", i, got, err)
		}
	}
}

func TestOrdinaryMemoryIsNotExposed(t *testing.T) {
	a, b := open(t, Transport{})
	defer a.Close()
	defer b.Close()
	for _, write := range []bool{false, true} {
		if w := a.Expose(make([]byte, 100), write); w != (transport.Window{}) {
			t.Errorf("it got the window %v", w)
		}
	}
}

// The others close their links to a frozen rank, and go on to change their memory.
func TestCloseWithdrawsAllWindows(t *testing.T) {
	a, b := open(t, Transport{})
	defer b.Close()
	mem, err := shared.Alloc(100)
	if err != nil {
		t.Fatal(err)
	}
	defer shared.Free(mem)
	w := a.Expose(mem, false)
	if err := a.Close(); err != nil {
		t.Fatal(err)
	}
	if _, err := b.Get(make([]byte, 100), w, 0, false); !errors.Is(err, transport.ErrWithdrawn) {
		t.Errorf("Get gave the error %v", err)
	}
}

func TestRingSizes(t *testing.T) {
	const KiB, MiB = 1 << 10, 1 << 20
	for transport, want := range map[Transport]int{
		{Peers: 1}:                                       512 * KiB,
		{Peers: 1, CoreCache: MiB}:                       2 * MiB,
		{Peers: 1, CoreCache: 16 * MiB}:                  4 * MiB,
		{Peers: 7, CoreCache: 8 * MiB}:                   MiB,
		{Peers: 7, CoreCache: MiB, Oversubscribed: true}: 128 * KiB,
		{Peers: 255, CoreCache: MiB}:                     64 * KiB,
	} {
		if got := transport.ringSize(); got != want {
			t.Errorf("%+v has rings of %d bytes, want %d", transport, got, want)
		}
	}
}

// More segments are freed at once than the socket has room to tell of.
func TestNoMappingOutlivesAFullSocket(t *testing.T) {
	a, b := open(t, Transport{})
	defer a.Close()
	defer b.Close()
	if err := unix.SetsockoptInt(a.socket.fd, unix.SOL_SOCKET, unix.SO_SNDBUF, 1); err != nil {
		t.Fatal(err)
	}
	segments := make([][]byte, 50)
	for i := range segments {
		var err error
		if segments[i], err = shared.Alloc(1); err == nil {
			_, err = b.Map(a.Expose(segments[i], false), 1)
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	for _, mem := range segments {
		if err := shared.Free(mem); err != nil {
			t.Fatal(err)
		}
	}
	for range segments {
		for _, l := range []*link{a, b} {
			if _, err := l.Peek(1, 1); err != nil {
				t.Fatal(err)
			}
		}
	}
	if len(b.mapped) != 0 {
		t.Errorf("the peer still has %d of %d mappings", len(b.mapped), len(segments))
	}
}

func TestATurnOfTheRingUsesEachCellOnce(t *testing.T) {
	r := new(ring)
	for _, start := range []uint32{0, 77, math.MaxUint32 - 100} {
		used := map[*cell]bool{}
		for i := range uint32(cellCount) {
			used[r.cell(start+i)] = true
		}
		if len(used) != cellCount {
			t.Errorf("from %d on, a turn uses %d cells", start, len(used))
		}
	}
}
