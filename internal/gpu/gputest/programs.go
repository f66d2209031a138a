//go:build linux && !tutti_static

package gputest

import (
	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/gpu/driver"
)

// programs are the fake's twins of the kernels of the examples and the benchmarks, so that the Go side of those runs
// without a GPU.
var programs = map[string]kernel{
	"scale": scale, "pass": pass, "echo": echo, "squares": squares, "ring": ring,
	"trips": trips, "nothing": func(*Fake, string, driver.Grid, []byte) {},
}

func scale(f *Fake, _ string, grid driver.Grid, params []byte) {
	values := buffer.As[float32](f.Bytes(buffer.As[uintptr](params)[0], 4*grid.Threads[0]))
	for i := range values {
		values[i] *= buffer.As[float32](params)[2]
	}
}

func pass(f *Fake, _ string, _ driver.Grid, params []byte) {
	ch := buffer.As[channels](params)[0]
	peer := channel{ch, f, uint64(1 - ch.rank)}
	peer.follow(Step{Op: PutWithSignal, Dst: 4, Size: 4})
	peer.follow(Step{Op: Wait})
}

func echo(f *Fake, _ string, _ driver.Grid, params []byte) {
	ch := buffer.As[channels](params)[0]
	for _, s := range []Step{
		{Op: Store, Dst: 8}, {Op: MemorySignal}, {Op: MemoryWait},
		{Op: PutPacket, Dst: 32, Src: 8, Size: 1}, {Op: WaitPacket, Dst: 16, Src: 32, Size: 1},
	} {
		channel{ch, f, uint64(1 - ch.rank)}.follow(s)
	}
}

func squares(f *Fake, _ string, _ driver.Grid, params []byte) {
	for i := uint64(1); i <= 3; i++ {
		buffer.As[producer](params)[0].push(f, i, i*i)
	}
}

func ring(f *Fake, _ string, _ driver.Grid, params []byte) {
	ch := buffer.As[channels](params)[0]
	rank, size, count := uint64(ch.rank), uint64(ch.size), uint64(buffer.As[int32](params[len(params)-4:])[0])
	window := buffer.As[int32](f.Bytes(ch.window, int(4*size*count)))
	for i := rank * count; i < (rank+1)*count; i++ {
		window[i] = int32(i)
	}
	next, previous := channel{ch, f, (rank + 1) % size}, channel{ch, f, (rank + size - 1) % size}
	for step := range size - 1 {
		offset := (rank + size - step) % size * 4 * count
		if next.follow(Step{Op: PutWithSignal, Dst: offset, Src: offset, Size: 4 * count}); !previous.follow(Step{Op: Wait}) {
			return
		}
	}
}

func trips(f *Fake, _ string, _ driver.Grid, params []byte) {
	p := buffer.As[struct {
		channels
		first, count, bytes uint64
	}](params)[0]
	port, src, dst := channel{p.channels, f, uint64(1 - p.rank)}, uint64(16), 16+p.bytes
	for turn := 2 * p.first; turn < 2*(p.first+p.count); turn++ {
		switch {
		case turn%2 == uint64(p.rank) && p.bytes == 0:
			port.follow(Step{Op: Signal})
		case turn%2 == uint64(p.rank):
			port.follow(Step{Op: Set, Dst: src + p.bytes - 8, Size: turn})
			port.follow(Step{Op: PutWithSignal, Dst: dst, Src: src, Size: p.bytes})
		case !port.follow(Step{Op: Wait}):
			return
		case p.bytes > 0 && port.load(p.window+uintptr(dst+p.bytes-8)) != turn:
			f.Word(p.window).Add(1)
		}
	}
}
