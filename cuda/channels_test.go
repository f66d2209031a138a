//go:build linux && !tutti_static

package cuda_test

import (
	"testing"
	"time"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/cuda"
	"github.com/tutti/tutti/internal/bridge"
	"github.com/tutti/tutti/internal/gpu/gputest"
)

type step gputest.Step

// prepare returns a function that launches a kernel which follows the steps.
func (r *rank) prepare(steps ...step) func(*cuda.Channels) error {
	var words []uint64
	for _, s := range steps {
		words = append(words, s.Op, s.Peer, s.Dst, s.Src, s.Size)
	}
	list, kernel := upload(r, words...), r.kernel("script")
	return func(ch *cuda.Channels) error {
		return r.stream.Launch(kernel, cuda.Grid{Blocks: 1, Threads: 1}, ch, list, uint64(len(steps)))
	}
}

// script connects a window, and runs a kernel that follows the steps. It returns the kernel's outcome.
func (r *rank) script(window tutti.Buffer, steps []step, meanwhile func()) error {
	launch := r.prepare(steps...)
	ch, err := cuda.Connect(r.ctx, r.Comm, window)
	if err == nil {
		err = launch(ch)
		meanwhile()
		err = r.outcome(err)
		if closeErr := ch.Close(); err == nil {
			err = closeErr
		}
	}
	return err
}

// Each rank puts a long block to the next, and overwrites its source as soon as it may. It reads the end of the
// block that it receives as soon as it is signalled. Freeing memory meanwhile must not stop the proxy.
func TestPortChannels(t *testing.T) {
	runKernels(t, []layout{alone, goroutines, twoProcesses, localTeams, hosts, localHosts}, checkPortChannels)
}

func checkPortChannels(r *rank) {
	const n, rounds = 140001, 4 // words: a source, a destination, and then one for each round
	me, size := uint64(r.Rank()), uint64(r.Size())
	next, previous := (me+1)%size, (me+size-1)%size
	window := upload(r, filled(2*n+rounds, func(i int) uint64 { return me<<32 | uint64(i) })...)
	var steps []step
	for round := range uint64(rounds) {
		steps = append(steps, step{Op: gputest.Set, Dst: 8 * (n - 1), Size: 100*me + round})
		if round%2 == 0 {
			steps = append(steps, step{gputest.PutWithSignal, next, 8 * n, 0, 8 * n})
		} else {
			steps = append(steps, step{gputest.Put, next, 8 * n, 0, 8}, step{gputest.Put, next, 8*n + 8, 8, 8*n - 8}, step{Op: gputest.Signal, Peer: next})
		}
		steps = append(steps,
			step{Op: gputest.Flush, Peer: next}, step{Op: gputest.Set, Dst: 8 * (n - 1), Size: 999},
			step{Op: gputest.Wait, Peer: previous}, step{Op: gputest.Move, Dst: 8 * (2*n + round), Src: 8 * (2*n - 1)},
			step{Op: gputest.Signal, Peer: previous}, step{Op: gputest.Wait, Peer: next})
	}
	spare, err := cuda.Alloc[uint8](r.newStream(), 4<<20)
	r.must(err)
	r.must(r.script(window, steps, func() { r.must(cuda.Free(spare)) }))
	expect(r, "the block", window.Slice(n, 2*n), filled(n-1, func(i int) uint64 { return previous<<32 | uint64(i) })...)
	expect(r, "its ends", window.Slice(2*n, 2*n+rounds), filled(rounds, func(i int) uint64 { return 100*previous + uint64(i) })...)
}

func TestMemoryChannels(t *testing.T) {
	runKernels(t, []layout{goroutines, twoProcesses, localPeers}, func(r *rank) {
		me, size := uint64(r.Rank()), uint64(r.Size())
		next, previous := (me+1)%size, (me+size-1)%size
		window := upload[uint64](r, 0, 0, 0xFEDCBA9800000000|me, 0, 0, 0) // a packet, a source, a mailbox, two results
		r.must(r.script(window, []step{
			{gputest.Store, next, 24, 16, 0}, {Op: gputest.MemorySignal, Peer: next},
			{Op: gputest.MemoryWait, Peer: previous}, {Op: gputest.Move, Dst: 32, Src: 24},
			{gputest.PutPacket, next, 0, 16, 1}, {gputest.WaitPacket, previous, 40, 0, 1},
		}, func() {}))
		expect(r, "the results", window.Slice(4, 6), 0xFEDCBA9800000000|previous, 0xFEDCBA9800000000|previous)
	})
}

// Rank 1 has closed by the time rank 0 looks for its signals. Rank 0 then waits long for rank 2, which has not.
func TestSignalsOutliveTheirSender(t *testing.T) {
	runKernels(t, []layout{goroutines, localHosts}, func(r *rank) {
		window := upload(r, uint64(r.Rank()), 0)
		launch := r.prepare([][]step{
			{{Op: gputest.Wait, Peer: 2}, {Op: gputest.Wait, Peer: 1}, {Op: gputest.Wait, Peer: 1}, {Op: gputest.Move, Src: 8}},
			{{gputest.PutWithSignal, 0, 8, 0, 8}, {Op: gputest.Signal}},
			{{Op: gputest.Signal}},
		}[r.Rank()]...)
		ch, err := cuda.Connect(r.ctx, r.Comm, window)
		if r.must(err); r.Rank() == 2 {
			time.Sleep(400 * time.Millisecond)
		}
		r.must(launch(ch))
		if r.must(ch.Close()); r.Rank() == 0 {
			expect[uint64](r, "the window", window, 1, 1)
		}
	})
}

func TestUnusedPeersCostLittle(t *testing.T) {
	if gputest.Real() {
		t.Skip("only the fake counts its memory")
	}
	const ranks = 24
	run(t, []layout{{name: "many", processes: make([]int, ranks), transport: "tcp"}}, oneQueue(false), func(r *rank) {
		next, previous := uint64(r.Rank()+1)%ranks, uint64(r.Rank()+ranks-1)%ranks
		r.must(r.script(upload[uint64](r, 0), []step{{Op: gputest.Signal, Peer: next}, {Op: gputest.Wait, Peer: previous}}, func() {
			if bytes, streams := r.driver.(*gputest.Fake).Holdings(); bytes > ranks*7<<20 || streams > ranks*4 {
				r.Errorf("the ranks hold %d MiB and %d streams", bytes>>20, streams)
			}
		}))
		links := 0
		for peer := range ranks {
			if bridge.Engine(r.Comm).TransportTo(peer) == "tcp" {
				links++
			}
		}
		total := []int{links}
		if r.must(r.AllReduce(r.ctx, tutti.Of(total), tutti.Of(total), tutti.Sum)); total[0] > ranks*ranks*2/3 {
			r.Errorf("the ranks have %d links", total[0])
		}
	})
}
