//go:build linux && !tutti_static

package remotegpu_test

import (
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/remotegpu/protocol"
	"github.com/tutti/tutti/internal/remotegpu/server"
)

// The server would stop reading before the stream is released.
func TestCallerWaitsWhenFarAheadOfAStream(t *testing.T) {
	for _, c := range []struct{ bytes, calls, mostAhead int }{{16 << 10, 1000, 512}, {16 * mib, 6, 4}} {
		u := dial(t, serve(t).Config, "job")
		p, other, data := u.alloc(c.bytes), u.stream(), make([]byte, c.bytes)
		release := u.holdUp(0)
		var queued atomic.Int64
		var caller sync.WaitGroup
		caller.Go(func() {
			for i := range c.calls {
				if data[0] = byte(i); u.UploadAsync(0, p, data) == nil {
					queued.Add(1)
				}
			}
		})
		for before := int64(-1); queued.Load() != before || before < int64(c.mostAhead/2); time.Sleep(200 * time.Millisecond) {
			before = queued.Load()
		}
		if ahead := int(queued.Load()); ahead > c.mostAhead {
			t.Errorf("%d uploads of %d bytes wait, want at most %d", ahead, c.bytes, c.mostAhead)
		}
		u.expect(other, p, word(0))
		release()
		caller.Wait()
		u.expect(0, p, []byte{byte(c.calls - 1)})
	}
}

func TestTooMuchBehindManyStreamsIsAnError(t *testing.T) {
	t.Parallel()
	config := serve(t).Config
	config.Timeout = 3 * time.Second
	u := dial(t, config, "job")
	data := make([]byte, 16<<10)
	p := u.alloc(len(data))
	for range 40 {
		s, err := u.NewStream(false)
		released := make(chan struct{})
		defer close(released)
		if err == nil {
			err = u.Call(s, func(error) { <-released })
		}
		for i := 0; i < 450 && err == nil; i++ {
			err = u.UploadAsync(s, p, data)
		}
	}
	refused(t, second(u.Alloc(1)), protocol.Unavailable, "more than 256 MiB of calls")
}

// The kernel ends only when a copy on another stream has set its flag.
func TestCopiesBehindAKernelHoldUpNoOtherStream(t *testing.T) {
	for _, c := range []struct{ bytes, streams, calls int }{{9 * mib, 1, 1}, {8, 1, 300}, {mib, 3, 6}} {
		u := dial(t, serve(t).Config, "job")
		flag, p, other, data, aside := u.alloc(8), u.alloc(c.bytes), u.alloc(c.bytes), noise(c.bytes), u.stream()
		u.must(u.Upload(0, p, make([]byte, c.bytes))) // pinning the staging memory may wait for kernels
		started := u.event(false)
		u.launch(0, u.kernel("await"), flag)
		u.must(u.Record(started, 0))
		got := make([][]byte, c.streams)
		for i := range got {
			s := driver.Stream(0)
			if got[i] = make([]byte, c.bytes); i > 0 {
				s = u.stream()
				u.must(u.WaitEvent(s, started), u.DownloadAsync(s, got[i], other))
			}
			for range c.calls {
				u.must(u.UploadAsync(s, p, data))
			}
		}
		u.expect(aside, p, make([]byte, c.bytes))
		u.must(u.Upload(aside, other, data), u.Upload(aside, flag, word(1)), u.SyncAll())
		u.expect(0, p, data)
		for _, b := range got[1:] {
			same(t, b, data)
		}
	}
}

func TestSilentClientIsDroppedBehindAKernelWithoutEnd(t *testing.T) {
	t.Parallel()
	s := serve(t)
	config, cut := cable(t, s.Config)
	u, peer := dial(t, config, "job"), dial(t, s.Config, "job")
	spare := u.alloc(8)
	peer.launch(0, peer.kernel("await"), peer.alloc(8))
	s.Await(t, "the launch", func(s server.Status) bool { return s.Jobs[0].Kernels == 1 })
	u.must(u.Free(spare)) // the driver waits for that kernel
	time.Sleep(config.Timeout + time.Second/2)
	u.must(u.Err())
	cut.toServer.Store(true)
	refused(t, second(u.Alloc(1)), protocol.Unavailable, "has dropped this process: it gave no sign of life for 3s")
	s.Await(t, "its end", func(s server.Status) bool { return s.Jobs[0].Clients == 1 })
}

func TestFrozenClientIsDroppedWithItsCallsUnread(t *testing.T) {
	t.Parallel()
	s := serve(t)
	config, cut := cable(t, s.Config)
	u, peer := dial(t, config, "job"), dial(t, s.Config, "job")
	spare, p := u.alloc(8), u.alloc(32*mib)
	peer.launch(0, peer.kernel("await"), peer.alloc(8))
	s.Await(t, "the launch", func(s server.Status) bool { return s.Jobs[0].Kernels == 1 })
	u.must(u.Free(spare)) // the driver waits for that kernel
	go u.UploadAsync(0, p, make([]byte, 32*mib))
	time.Sleep(config.Timeout * 3 / 2) // a live client takes the filler
	u.must(u.Err())
	cut.frozen.Store(true)
	s.Await(t, "its end", func(s server.Status) bool { return s.Jobs[0].Clients == 1 })
}

func TestFaultEndsTheWaitForItsRank(t *testing.T) {
	s := serve(t)
	faulty, peer := dial(t, s.Config, "job"), dial(t, s.Config, "job")
	group, err := peer.Join([16]byte{}, func(*driver.Cancellation) {})
	peer.must(err, peer.Meet(0, []protocol.Part{{Group: group.ID(), Members: 2}}))
	waited := make(chan error)
	go func() { waited <- peer.Sync(0) }()
	for group.Late() == 0 {
		time.Sleep(10 * time.Millisecond)
	}
	faulty.launch(0, faulty.kernel("advance"), 0x1000, 1)
	refused(t, faulty.Sync(0), illegalAddress, "illegal memory access")
	refused(t, <-waited, illegalAddress, "illegal memory access")
}

func TestStreamIsHeldUntilItsOwnClientCancels(t *testing.T) {
	s := serve(t)
	u, peer, told := dial(t, s.Config, "job"), dial(t, s.Config, "job"), make(chan struct{})
	own, err := u.Join([16]byte{}, func(*driver.Cancellation) { close(told) })
	theirs, errPeer := peer.Join([16]byte{}, func(*driver.Cancellation) {})
	p, later, free := u.alloc(8), u.stream(), u.stream()
	u.must(err, errPeer, u.Meet(0, []protocol.Part{{Group: own.ID(), Members: 2}}), u.Fill(0, p, 1, 4))
	u.expect(free, p, word(0))
	theirs.Cancel()
	<-told
	u.must(u.Meet(later, []protocol.Part{{Group: own.ID(), Number: 1, Members: 2}}), u.Fill(later, p+4, 1, 4))
	time.Sleep(50 * time.Millisecond)
	u.expect(free, p, word(0))
	own.Cancel()
	u.must(u.SyncAll())
	u.expect(free, p, word(0x0101010101010101))
}
