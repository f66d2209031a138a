//go:build linux && !tutti_static

package cuda_test

import (
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/cuda"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/gputest"
)

// All ranks queue one random series of collectives, exchanges and replays. Each picks its own streams, kinds of memory and
// delays. TEST_SEED gives another series.
func TestRandomMix(t *testing.T) {
	seed, _ := strconv.ParseUint(os.Getenv("TEST_SEED"), 10, 64)
	runKernels(t, withPieces(32<<10, append(slices.Clone(layouts[1:]), served)...), func(r *rank) {
		all, own := rand.New(rand.NewPCG(seed, 99)), rand.New(rand.NewPCG(seed, uint64(r.Rank())))
		const room = 16 << 20
		streams, bases, used := []*cuda.Stream{r.stream, r.newStream()}, []uintptr{cuda.Addr(r.space(room))}, 0
		if r.servers == nil {
			bases = append(bases, gputest.Unexportable(r, r.driver, r.handle(), room))
		}
		r.must(r.stream.Sync(r.ctx))
		defer func() { r.must(streams[1].Close()) }() // after its graphs
		var queue, checks []func()
		for i := range 40 {
			r := new(*r)
			r.stream = pick(own, streams...)
			place := func(what any, image, want []byte) tutti.Buffer {
				b, err := r.stream.Wrap(pick(own, bases...)+uintptr(used), len(image), tutti.TypeOf[uint8]())
				r.must(err)
				r.must(cuda.Copy(r.ctx, b, tutti.Of(image)))
				used += (len(image) + 255) / 256 * 256
				checks = append(checks, func() { expect(r, fmt.Sprintf("call %d, %+v", i, what), b, want...) })
				return b
			}
			do := pick(all, randomCollective, randomCollective, randomCollective, randomExchange)(r, all, place)
			if all.IntN(4) == 0 && r.servers == nil && len(r.processes) == slices.Max(r.processes)+1 {
				graph := r.capture(do)
				defer graph.Destroy()
				do = func() { graph.Launch(r.handle()) }
			}
			queue = append(queue, do)
		}
		for _, do := range queue {
			time.Sleep(pick(own, 0, 0, 0, 4*time.Millisecond))
			do()
		}
		for _, check := range checks {
			check()
		}
	})
}

func pick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

// A placer returns GPU memory that holds image, and is checked in the end.
type placer func(what any, image, want []byte) tutti.Buffer

func randomCollective(r *rank, all *rand.Rand, place placer) func() {
	c := pick(all, calls(pick(all, elem.BFloat16, elem.Int32, elem.Float32), elem.Sum, pick(all, 0, 1, 300, 5003, 17_001), r.Size())...)
	image, want, do := c.plan(r)
	space := place(c, image, want)
	return func() { do(space) }
}

func randomExchange(r *rank, all *rand.Rand, place placer) func() {
	var recvs, sends []tutti.Message
	for range 1 + all.IntN(6) {
		from, to, tag := all.IntN(r.Size()), all.IntN(r.Size()), all.IntN(2)
		data := filled(pick(all, 1, 999, 40_001, 150_000), func(int) byte { return byte(all.Uint32()) })
		if from == r.Rank() {
			sends = append(sends, tutti.Message{Buf: place("sent", data, data), Peer: to, Tag: tag})
		}
		if to == r.Rank() {
			recvs = append(recvs, tutti.Message{Buf: place("received", make([]byte, len(data)), data), Peer: from, Tag: tag})
		}
	}
	return func() { r.must(r.Exchange(r.ctx, recvs, sends)) }
}
