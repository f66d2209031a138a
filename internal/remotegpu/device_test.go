//go:build linux && !tutti_static

package remotegpu_test

import (
	"bytes"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/remotegpu/protocol"
	"github.com/tutti/tutti/internal/remotegpu/remotetest"
	"github.com/tutti/tutti/internal/remotegpu/server"
)

func TestCopies(t *testing.T) {
	for _, tls := range []bool{false, true} {
		u := dial(t, remotetest.Serve(t, server.Config{TLS: tls}).Config, "job")
		for _, n := range []int{1, 4097, 16<<10 + 1, protocol.MaxPayload, 17*protocol.MaxPayload + 3} {
			a, b, data := u.alloc(n), u.alloc(n+1), noise(n)
			u.expect(0, a, make([]byte, n))
			u.must(u.UploadAsync(0, a, data), u.Fill(0, b, 9, n+1), u.Copy(0, b+1, a, n))
			u.expect(0, b, append([]byte{9}, data...))
			u.must(u.Free(a), u.Free(b))
		}
	}
}

func TestBlocks(t *testing.T) {
	u := dial(t, serve(t).Config, "job")
	for _, shape := range []driver.Block{{Width: 3, Rows: 5}, {Width: 1000, Rows: 1100}, {Width: protocol.MaxPayload + 5, Rows: 2}} {
		hostPitch, a, b := shape.Width+1, shape, shape
		a.Pitch, b.Pitch = shape.Width+13, shape.Width+64
		a.Addr, b.Addr = u.alloc(a.Pitch*a.Rows), u.alloc(b.Pitch*b.Rows)
		data := noise(hostPitch * shape.Rows)
		got, want, whole := make([]byte, len(data)), slices.Clone(data), make([]byte, b.Pitch*b.Rows)
		for row := range shape.Rows {
			want[row*hostPitch], want[row*hostPitch+shape.Width] = 5, 0
			copy(whole[row*b.Pitch:], want[row*hostPitch:][:shape.Width])
		}
		column := driver.Block{Addr: b.Addr, Width: 1, Rows: b.Rows, Pitch: b.Pitch}
		u.must(u.Upload2D(0, a, data, hostPitch), u.Copy2D(0, b, a.Addr, a.Pitch), u.Fill2D(0, column, 5), u.Download2D(0, got, hostPitch, b), u.Sync(0))
		same(t, got, want)
		u.expect(0, b.Addr, whole)
	}
}

func TestAddressesLieApartFromTheClients(t *testing.T) {
	if u := dial(t, serve(t).Config, "job"); u.alloc(1) >= 0x4000_0000_0000 {
		t.Errorf("GPU memory is at %#x, among the addresses that processes have for themselves", u.alloc(1))
	}
}

func TestKernelsAndVariables(t *testing.T) {
	u := dial(t, serve(t).Config, "job")
	advance, p := u.kernel("advance"), u.alloc(8)
	if params, err := u.Params(advance); err != nil || !slices.Equal(params, []driver.Param{{Size: 8}, {Offset: 8, Size: 4}}) {
		t.Errorf("the parameters are %v (%v)", params, err)
	}
	step, size, err := u.Global(u.module, "step")
	if u.must(err); size != 8 {
		t.Errorf("the variable has %d bytes", size)
	}
	params := buffer.Raw([]driver.Ptr{p, 3})[:12]
	u.must(u.Launch(0, advance, driver.Grid{}, params), u.UploadAsync(0, step, word(100)), u.LaunchCooperative(0, advance, driver.Grid{}, params))
	u.expect(0, p, word(321))

	const maxThreads, maxShared = 0, 8
	u.must(u.SetFuncAttribute(advance, maxShared, 1000))
	threads, err1 := u.FuncAttribute(advance, maxThreads)
	shared, err2 := u.FuncAttribute(advance, maxShared)
	blocks, err3 := u.Occupancy(advance, 1024, 0)
	if u.must(err1, err2, err3); threads != 1024 || shared != 1000 || blocks < 1 || blocks > 2 || u.Attributes()[10] != 32 {
		t.Errorf("got %d threads, %d shared bytes, %d blocks and warps of %d", threads, shared, blocks, u.Attributes()[10])
	}

	refused(t, second(u.Function(u.module, "absent")), 500, "not found")
	refused(t, u.Launch(0, advance, driver.Grid{}, params[:8]), protocol.InvalidValue, "takes 12 bytes")
	refused(t, u.Free(step), protocol.InvalidValue, "no allocation")
	u.must(u.Unload(u.module))
	refused(t, u.Launch(0, advance, driver.Grid{}, params), protocol.InvalidHandle, "no kernel")
	refused(t, u.Fill(0, step, 0, 8), protocol.InvalidValue, "not GPU memory")
}

func TestRefusalOfBatchedCallIsReportedOnce(t *testing.T) {
	u := dial(t, serve(t).Config, "job")
	p := u.alloc(8)
	u.must(u.Launch(0, u.kernel("advance"), driver.Grid{Threads: [3]int{2048}}, buffer.Raw([]driver.Ptr{p, 1})))
	refused(t, u.Sync(0), protocol.InvalidValue, "invalid argument")
	u.must(u.Sync(0), u.Err())
	u.expect(0, p, word(0))
}

func TestBadArgumentsAreRefusedAtOnce(t *testing.T) {
	u := dial(t, serve(t).Config, "job")
	p, s := u.alloc(100), u.stream()
	u.must(u.CloseStream(s))
	refused(t, u.Fill(0, p+1, 0, 100), protocol.InvalidValue, "past the end")
	refused(t, u.Fill(0, p, 0, -1), protocol.InvalidValue, "there cannot be")
	refused(t, u.Copy2D(0, driver.Block{Addr: p, Width: 10, Rows: 1 << 62, Pitch: 16}, p, 16), protocol.InvalidValue, "there cannot be")
	refused(t, u.Download2D(0, make([]byte, 19), 10, driver.Block{Addr: p, Width: 10, Rows: 2, Pitch: 10}), protocol.InvalidValue, "cannot hold")
	refused(t, u.Free(p+8), protocol.InvalidValue, "no allocation")
	refused(t, u.Sync(s), protocol.InvalidHandle, "no stream")
	refused(t, u.Record(driver.Event(s), 0), protocol.InvalidHandle, "no event")
	refused(t, second(u.Alloc(1<<50)), protocol.OutOfMemory, "out of memory")
	refused(t, second(u.Load([]byte("\x50\xed\x55\xba\x01\x00\x10\x00\xff\x00\x00\x00\x00\x00\x00\x00"))), protocol.InvalidImage, "cut short")
	refused(t, second(u.client.Device(64)), protocol.InvalidDevice, "no GPU 64")
	u.must(u.Sync(0))
}

// holdUp keeps a stream from going on until the function is called.
func (u *user) holdUp(s driver.Stream) (release func()) {
	released := make(chan struct{})
	u.must(u.Call(s, func(error) { <-released }))
	return func() { close(released) }
}

func TestEventsOrderStreams(t *testing.T) {
	u := dial(t, serve(t).Config, "job")
	const n = 3 << 20
	first, later, e, a, b := u.stream(), u.stream(), u.event(false), u.alloc(n), u.alloc(n)
	release := u.holdUp(first)
	data, early := noise(n), make([]byte, n)
	sent := slices.Clone(data)
	u.must(u.UploadAsync(first, a, sent), u.UploadAsync(first, a, []byte{1}), u.DownloadAsync(first, early, a))
	clear(sent)
	u.must(u.Record(e, first), u.WaitEvent(later, e), u.Copy(later, b, a, n))
	u.must(u.Record(e, 0), u.SyncEvent(e), u.CloseEvent(e), u.Free(a), u.CloseStream(first)) // none of these ends the wait
	u.expect(0, b, make([]byte, n))
	if done, err := u.Query(later); done || err != nil {
		t.Fatalf("a stream that waits is done: %v, %v", done, err)
	}
	release()
	data[0] = 1
	u.must(u.Sync(later))
	same(t, early, data)
	u.expect(0, b, data)
}

func TestElapsed(t *testing.T) {
	u := dial(t, serve(t).Config, "job")
	from, to, untimed := u.event(true), u.event(true), u.event(false)
	u.must(u.Record(from, 0), u.Record(untimed, 0), u.SyncEvent(untimed))
	release := u.holdUp(0)
	u.must(u.Record(to, 0))
	refused(t, second(u.Elapsed(from, to)), protocol.NotReady, "")
	refused(t, second(u.Elapsed(from, untimed)), protocol.InvalidHandle, "no timing")
	time.Sleep(20 * time.Millisecond)
	release()
	for done := false; !done; time.Sleep(time.Millisecond) {
		var err error
		done, err = u.QueryEvent(to)
		u.must(err)
	}
	if ms, err := u.Elapsed(from, to); err != nil || ms < 19 {
		t.Errorf("%v ms have elapsed (%v), want 20 or more", ms, err)
	}
}

func TestRanksWaitOnlyForTheirOwnWork(t *testing.T) {
	s := serve(t)
	slow, quick := dial(t, s.Config, "job"), dial(t, s.Config, "job")
	if slow.Worker() != quick.Worker() || slow.Worker() == dial(t, s.Config, "other").Worker() {
		t.Fatal("workers do not follow jobs")
	}
	flag, p, aside, await, advance := slow.alloc(8), quick.alloc(8), slow.stream(), slow.kernel("await"), quick.kernel("advance")
	slow.launch(0, await, flag)
	s.Await(t, "the launch", func(s server.Status) bool { return s.Jobs[0].Kernels == 1 })
	quick.launch(0, advance, p, 1)
	quick.must(quick.SyncAll())
	quick.expect(0, p, word(7))
	if done, err := slow.Query(0); done || err != nil {
		t.Fatalf("the other rank's kernel has ended: %v, %v", done, err)
	}
	slow.must(slow.Upload(aside, flag, word(1)), slow.SyncAll())
}

func TestPinnedMemoryFollowsTheStream(t *testing.T) {
	u := dial(t, serve(t).Config, "job")
	mem, p := buffer.Raw(make([]uint64, 4)), u.alloc(8)
	at, err := u.Pin(mem)
	u.must(err, u.Upload(0, p, word(5)))
	u.must(u.Copy(0, at+8, p, 8), u.Copy(0, p, at+16, 8), u.Flags(0, []driver.FlagOp{{Flag: at, Value: 3}, {Wait: true, Flag: at, Value: 2}}))
	u.must(u.Copy(0, at+16, p, 8), u.Copy(0, p, at+8, 8), u.Copy(0, at+24, p, 8), u.Unpin(mem))
	if want := buffer.Raw([]uint64{3, 5, 0, 5}); !bytes.Equal(mem, want) {
		t.Errorf("the memory is %v, want %v", mem, want)
	}
}

func TestRanksThatOutnumberTheGPUsHaveADeviceEach(t *testing.T) {
	config := serve(t).Config
	config.Devices = 33
	u := dial(t, config, "job")
	last, err := u.client.Device(32)
	u.must(err)
	refused(t, second(u.client.Device(33)), protocol.InvalidDevice, "no GPU 33")
	p, err := last.Alloc(8)
	got := make([]byte, 8)
	u.must(err, last.Reach(40), last.Upload(0, p, word(5)), last.Download(0, got, p))
	same(t, got, word(5))
	if e, _ := u.Entry(p); e.Device != 32 || last.Info().Ordinal != 32 {
		t.Errorf("device %d has memory on device %d", last.Info().Ordinal, e.Device)
	}
}

func TestKernelsPrintInTheClient(t *testing.T) {
	u := dial(t, serve(t).Config, "job")
	file, err := os.Create(t.TempDir() + "/out")
	u.must(err)
	defer file.Close()
	defer func(own *os.File) { os.Stdout = own }(os.Stdout)
	os.Stdout = file
	var want strings.Builder
	for _, n := range []int{1, 7, 3000} { // the last fills a pipe
		u.must(u.Launch(0, u.kernel("count"), driver.Grid{}, buffer.Raw([]int32{int32(n)})), u.Sync(0))
		for i := range n {
			fmt.Fprintf(&want, "%40d\n", i)
		}
		if got, err := os.ReadFile(file.Name()); err != nil || string(got) != want.String() {
			t.Fatalf("after a count to %d, the output has %d bytes, want %d (%v)", n, len(got), want.Len(), err)
		}
	}
}

func TestAModuleCrossesTheNetworkOnce(t *testing.T) {
	s := serve(t)
	padded := func(line string) []byte { return append(bytes.Repeat([]byte(line), mib/len(line)), ptx...) }
	for i, c := range []struct {
		image  []byte
		cached bool
	}{{padded("// one\n"), false}, {padded("// two\n"), false}, {padded("// one\n"), true}} {
		u := dial(t, s.Config, fmt.Sprint("job ", i))
		var err error
		u.module, err = u.Load(c.image)
		u.must(err)
		p := u.alloc(8)
		u.launch(0, u.kernel("advance"), p, 1)
		u.expect(0, p, word(7))
		status := s.Await(t, "the launch", func(s server.Status) bool { return s.Jobs[i].Kernels == 1 })
		if got := status.Jobs[i].Received; got < mib/2 != c.cached {
			t.Errorf("job %d has sent %d bytes", i, got)
		}
	}
}
