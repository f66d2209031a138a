package channels

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tutti/tutti/internal/gpu"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/mem"
	"github.com/tutti/tutti/internal/gpu/stream"
	"github.com/tutti/tutti/internal/progress"
)

// A Proxy is a trigger queue for kernels, and the goroutine that consumes it.
//
// Invariants:
//   - A kernel cannot wake a thread, so each launch that may push takes one of the shifts. The goroutine polls while
//     a shift is open, and sleeps otherwise.
//   - After the kernel of a shift's round r, its stream writes 2r-1 to stage, waits for served to be r, and writes
//     2r. The goroutine serves a shift once it has handled, and settled, all that the kernel pushed.
//   - After a failure nothing is handled, and every flag that the GPU waits for is released.
type Proxy struct {
	device  *stream.Device
	handler handler
	pages   *mem.Pages
	shifts  *[shifts]shift
	queue   stream.Queue
	local   mem.Region // the producers' counters

	mu     sync.Mutex // held by a launch, and by stop
	closed bool
	freed  atomic.Bool
	rounds [shifts]atomic.Uint64
	open   atomic.Uint64 // a bit for each shift
	wake   chan struct{}

	once    sync.Once
	err     error // set before stopped is closed; nil after a clean Close
	stopped chan struct{}
	running sync.WaitGroup
}

const shifts = 64

type shift struct{ stage, served mem.Cell }

type proxyPage struct {
	done   mem.Cell
	shifts [shifts]shift
}

var errNotServed = errors.New("a kernel on a GPU server cannot reach this host's memory, which queues and channels need; " +
	"run the program on the host of its GPU")

// Launch queues a kernel. The proxies that it pushes triggers to are awake while it runs, and the stream goes on
// only once they have handled those.
func Launch(s *gpu.Stream, f driver.Function, grid driver.Grid, params []byte, proxies ...*Proxy) error {
	slices.SortFunc(proxies, func(a, b *Proxy) int { return cmp.Compare(a.queue.Addr, b.queue.Addr) }) // the order of their locks
	switch {
	case s.Closed():
		return stream.ErrClosed
	case len(proxies) == 0:
		return s.Device().Driver.Launch(s.Handle, f, grid, params)
	case proxies[0].device != s.Stream.Device:
		return fmt.Errorf("the queue is on %v, but the stream is on %v", proxies[0].device, s.Device())
	}
	if err := s.Usable(); err != nil {
		return err
	}
	s.Note(proxies[0])
	return proxies[0].serve(s.Handle, func() error { return Launch(s, f, grid, params, proxies[1:]...) })
}

// A handler carries triggers out.
type handler interface {
	handle(stream.Trigger) error
	settle() error       // completes what handle has started
	release(cause error) // ends the waits of kernels; may be called again, and beside the others
}

type handlerFunc func(a, b uint64) error

func (f handlerFunc) handle(t stream.Trigger) error { return f(t.A, t.B) }
func (handlerFunc) settle() error                   { return nil }
func (handlerFunc) release(error)                   {}

const (
	maxSlots = 1 << 16

	// burst is how many triggers may be handled before producers are told. Each telling takes the cache line from
	// the GPU's readers.
	burst = 64
)

// NewProxy starts a proxy that gives each trigger to handle, in order. An error from handle fails the proxy.
func NewProxy(d *gpu.Device, slots int, handle func(a, b uint64) error) (*Proxy, error) {
	if d.Server != nil {
		return nil, errNotServed
	}
	return newProxy(d.Device, slots, handlerFunc(handle))
}

func newProxy(d *stream.Device, slots int, h handler) (p *Proxy, err error) {
	if slots < 1 || slots > maxSlots || slots&(slots-1) != 0 {
		return nil, fmt.Errorf("a queue cannot have %d slots; choose a power of two up to %d", slots, maxSlots)
	}
	p = &Proxy{device: d, handler: h, wake: make(chan struct{}, 1), stopped: make(chan struct{})}
	if p.pages, err = mem.PinnedPages(d.Driver, mem.SizeOf[proxyPage]()+slots*stream.SlotBytes); err != nil {
		return nil, err
	}
	if p.local, err = d.AllocFrom(make([]byte, 256)); err != nil {
		return nil, errors.Join(err, p.pages.Close())
	}
	page := mem.Overlay[proxyPage](p.pages)
	p.shifts, p.queue = &page.shifts, stream.NewQueue(p.pages, &page.done, mem.SizeOf[proxyPage](), slots)
	p.running.Go(p.consume)
	p.running.Go(p.watch)
	return p, nil
}

// AppendParam appends the tutti::Queue that a kernel takes.
func (p *Proxy) AppendParam(b []byte) []byte {
	return appendWords(b, p.queue.Addr, p.queue.Done.Addr, p.local.Addr, uintptr(len(p.queue.Ring)))
}

func appendWords(b []byte, words ...uintptr) []byte {
	for _, w := range words {
		b = binary.LittleEndian.AppendUint64(b, uint64(w))
	}
	return b
}

// serve keeps the proxy awake for the work that launch queues on s.
func (p *Proxy) serve(s driver.Stream, launch func() error) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	i := 0
	for wait := (mem.Poller{}); ; i = (i + 1) % shifts {
		if p.closed || stream.IsClosed(p.stopped) {
			return cmp.Or(p.Failure(), errors.New("the queue is closed"))
		}
		if p.idle(i) {
			break
		} else if i == shifts-1 {
			wait.Pause()
		}
	}
	round := p.rounds[i].Add(1)
	mem.NoteWait(&p.shifts[i].stage, 2*round) // the kernel, too, may wait for the host
	p.open.Or(1 << i)
	select {
	case p.wake <- struct{}{}:
	default:
	}
	launchErr := launch()
	stage, served := mem.AddressIn(p.pages, &p.shifts[i].stage), mem.AddressIn(p.pages, &p.shifts[i].served)
	err := p.device.Driver.Flags(s, []driver.FlagOp{
		{Flag: stage, Value: 2*round - 1}, {Flag: served, Value: round, Wait: true}, {Flag: stage, Value: 2 * round},
	})
	if err != nil {
		p.Fail(err)
		p.shifts[i].stage.Store(2 * round)
	}
	return cmp.Or(launchErr, err)
}

func (p *Proxy) idle(i int) bool { return p.shifts[i].stage.Load() == 2*p.rounds[i].Load() }

func (p *Proxy) consume() {
	var wait mem.Poller
	for !stream.IsClosed(p.stopped) {
		if p.open.Load() == 0 {
			select {
			case <-p.wake:
			case <-p.stopped:
			}
			wait = mem.Poller{}
			continue
		}
		ended, before := p.ended(), p.queue.Taken
		var err error
		if ended == 0 {
			err = p.drain()
		} else {
			err = p.endShifts(ended)
		}
		if err != nil {
			p.Fail(err)
		} else if p.queue.Taken != before {
			wait = mem.Poller{}
		} else {
			wait.Pause()
		}
	}
	if p.err != nil {
		p.release() // again, in case drain wrote over it
	}
}

// ended returns the open shifts whose kernels have ended.
func (p *Proxy) ended() (set uint64) {
	for open := p.open.Load(); open != 0; open &= open - 1 {
		if i := bits.TrailingZeros64(open); p.shifts[i].stage.Load()&1 != 0 {
			set |= 1 << i
		}
	}
	return set
}

// drain handles the triggers that have come, but at most a ring's worth.
func (p *Proxy) drain() error {
	n := 0
	for n < len(p.queue.Ring) {
		t, ok := p.queue.Take()
		if !ok {
			break
		}
		if err := p.handler.handle(t); err != nil {
			return err
		}
		if n++; n%burst == 0 {
			p.queue.Finish()
		}
	}
	if n%burst != 0 {
		p.queue.Finish()
	}
	return nil
}

// endShifts lets the streams of ended kernels go on. Their last triggers may lie behind one that another kernel has
// yet to write.
func (p *Proxy) endShifts(set uint64) error {
	for end := p.queue.End(); p.queue.Taken < end; {
		if err := cmp.Or(p.drain(), p.Failure()); err != nil {
			return err
		}
	}
	if err := p.handler.settle(); err != nil {
		return err
	}
	p.open.And(^set)
	for ; set != 0; set &= set - 1 {
		i := bits.TrailingZeros64(set)
		p.shifts[i].served.Store(p.rounds[i].Load())
	}
	return nil
}

// watch fails the proxy with the GPU.
func (p *Proxy) watch() {
	tick := time.NewTicker(progress.Tick)
	defer tick.Stop()
	for {
		select {
		case <-p.stopped:
			return
		case <-tick.C:
			if p.open.Load() == 0 {
				continue
			}
			if err := p.device.Driver.Err(); err != nil {
				p.Fail(err)
			}
		}
	}
}

// Fail stops the proxy, and ends the waits of its kernels.
func (p *Proxy) Fail(cause error) {
	p.once.Do(func() {
		p.err = cause
		close(p.stopped)
		if cause != nil {
			p.release()
		}
	})
}

func (p *Proxy) release() {
	p.handler.release(p.err)
	p.queue.Done.Store(mem.Released)
	for i := range p.shifts {
		p.shifts[i].served.Store(mem.Released)
	}
}

// Listen is part of releaser. A kernel learns of a failure from its own waits, so nothing is held back.
func (p *Proxy) Listen(int) error { return nil }

// Failure returns why the proxy has stopped.
func (p *Proxy) Failure() error {
	if stream.IsClosed(p.stopped) {
		return p.err
	}
	return nil
}

// stop refuses further launches, waits for the kernels that use the proxy, and returns its failure.
func (p *Proxy) stop() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return p.err
	}
	p.closed = true
	for i := range shifts {
		for wait := (mem.Poller{}); !p.idle(i) && p.device.Driver.Err() == nil; {
			wait.Pause()
		}
	}
	p.Fail(nil)
	p.running.Wait()
	return p.err
}

// Close waits for the kernels that use the proxy, frees it, and returns its failure.
func (p *Proxy) Close() error {
	if p.freed.Swap(true) {
		return nil
	}
	return cmp.Or(p.stop(), errors.Join(p.pages.Close(), p.device.Driver.Free(p.local.Addr)))
}
