package gpu

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"math/bits"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/mem"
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
	device  *Device
	handler handler
	pages   *mem.Pages
	shifts  *[shifts]shift
	queue   queue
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

// A handler carries triggers out.
type handler interface {
	handle(trigger) error
	settle() error       // completes what handle has started
	release(cause error) // ends the waits of kernels; may be called again, and beside the others
}

type handlerFunc func(a, b uint64) error

func (f handlerFunc) handle(t trigger) error { return f(t.a, t.b) }
func (handlerFunc) settle() error            { return nil }
func (handlerFunc) release(error)            {}

const (
	maxSlots = 1 << 16

	// burst is how many triggers may be handled before producers are told. Each telling takes the cache line from
	// the GPU's readers.
	burst = 64
)

// NewProxy starts a proxy that gives each trigger to handle, in order. An error from handle fails the proxy.
func (d *Device) NewProxy(slots int, handle func(a, b uint64) error) (*Proxy, error) {
	if d.server != nil {
		return nil, errNotServed
	}
	return d.newProxy(slots, handlerFunc(handle))
}

func (d *Device) newProxy(slots int, h handler) (p *Proxy, err error) {
	if slots < 1 || slots > maxSlots || slots&(slots-1) != 0 {
		return nil, fmt.Errorf("a queue cannot have %d slots; choose a power of two up to %d", slots, maxSlots)
	}
	p = &Proxy{device: d, handler: h, wake: make(chan struct{}, 1), stopped: make(chan struct{})}
	if p.pages, err = mem.PinnedPages(d.driver, mem.SizeOf[proxyPage]()+slots*slotBytes); err != nil {
		return nil, err
	}
	if p.local, err = d.allocFrom(make([]byte, 256)); err != nil {
		return nil, errors.Join(err, p.pages.Close())
	}
	page := mem.Overlay[proxyPage](p.pages)
	p.shifts, p.queue = &page.shifts, newQueue(p.pages, &page.done, mem.SizeOf[proxyPage](), slots)
	p.running.Go(p.consume)
	p.running.Go(p.watch)
	return p, nil
}

// AppendParam appends the tutti::Queue that a kernel takes.
func (p *Proxy) AppendParam(b []byte) []byte {
	return appendWords(b, p.queue.addr, p.queue.done.Addr, p.local.Addr, uintptr(len(p.queue.ring)))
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
		if p.closed || isClosed(p.stopped) {
			return cmp.Or(p.failure(), errors.New("the queue is closed"))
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
	err := p.device.driver.Flags(s, []driver.FlagOp{
		{Flag: stage, Value: 2*round - 1}, {Flag: served, Value: round, Wait: true}, {Flag: stage, Value: 2 * round},
	})
	if err != nil {
		p.fail(err)
		p.shifts[i].stage.Store(2 * round)
	}
	return cmp.Or(launchErr, err)
}

func (p *Proxy) idle(i int) bool { return p.shifts[i].stage.Load() == 2*p.rounds[i].Load() }

func (p *Proxy) consume() {
	var wait mem.Poller
	for !isClosed(p.stopped) {
		if p.open.Load() == 0 {
			select {
			case <-p.wake:
			case <-p.stopped:
			}
			wait = mem.Poller{}
			continue
		}
		ended, before := p.ended(), p.queue.taken
		var err error
		if ended == 0 {
			err = p.drain()
		} else {
			err = p.endShifts(ended)
		}
		if err != nil {
			p.fail(err)
		} else if p.queue.taken != before {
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
	for n < len(p.queue.ring) {
		t, ok := p.queue.take()
		if !ok {
			break
		}
		if err := p.handler.handle(t); err != nil {
			return err
		}
		if n++; n%burst == 0 {
			p.queue.finish()
		}
	}
	if n%burst != 0 {
		p.queue.finish()
	}
	return nil
}

// endShifts lets the streams of ended kernels go on. Their last triggers may lie behind one that another kernel has
// yet to write.
func (p *Proxy) endShifts(set uint64) error {
	for end := p.queue.end(); p.queue.taken < end; {
		if err := cmp.Or(p.drain(), p.failure()); err != nil {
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
	tick := time.NewTicker(watchPeriod)
	defer tick.Stop()
	for {
		select {
		case <-p.stopped:
			return
		case <-tick.C:
			if p.open.Load() == 0 {
				continue
			}
			if err := p.device.driver.Err(); err != nil {
				p.fail(err)
			}
		}
	}
}

func (p *Proxy) fail(cause error) {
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
	p.queue.done.Store(mem.Released)
	for i := range p.shifts {
		p.shifts[i].served.Store(mem.Released)
	}
}

// listen is part of releaser. A kernel learns of a failure from its own waits, so nothing is held back.
func (p *Proxy) listen(int) error { return nil }

func (p *Proxy) failure() error {
	if isClosed(p.stopped) {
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
		for wait := (mem.Poller{}); !p.idle(i) && p.device.driver.Err() == nil; {
			wait.Pause()
		}
	}
	p.fail(nil)
	p.running.Wait()
	return p.err
}

// Close waits for the kernels that use the proxy, frees it, and returns its failure.
func (p *Proxy) Close() error {
	if p.freed.Swap(true) {
		return nil
	}
	return cmp.Or(p.stop(), errors.Join(p.pages.Close(), p.device.driver.Free(p.local.Addr)))
}
