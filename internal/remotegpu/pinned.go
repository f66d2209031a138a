package remotegpu

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/remotegpu/protocol"
)

// Pinned memory stays in this process, which does for a stream what a GPU would: it reads and writes that memory when
// the stream has come so far. So Copy and Flags can use it, but kernels cannot.
type pinned struct {
	mem   []byte
	users sync.WaitGroup
}

// Pin returns b's own address.
func (d *Device) Pin(b []byte) (driver.Ptr, error) {
	d.c.mu.Lock()
	defer d.c.mu.Unlock()
	d.c.pinned = append(d.c.pinned, &pinned{mem: b})
	return buffer.Address(b), nil
}

// Unpin waits for the queued work that uses b.
func (d *Device) Unpin(b []byte) error {
	c := d.c
	c.mu.Lock()
	i := slices.IndexFunc(c.pinned, func(p *pinned) bool { return buffer.Address(p.mem) == buffer.Address(b) })
	if i < 0 {
		c.mu.Unlock()
		return protocol.Errorf(protocol.InvalidValue, "the memory is not pinned")
	}
	p := c.pinned[i]
	c.pinned = slices.Delete(c.pinned, i, i+1)
	c.mu.Unlock()
	p.users.Wait()
	return nil
}

// usePinned returns the pinned memory at an address, if there is any. It stays pinned until done is called.
func (c *Client) usePinned(addr driver.Ptr, bytes int) (mem []byte, done func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, p := range c.pinned {
		if offset := addr - buffer.Address(p.mem); bytes > 0 && offset < uintptr(len(p.mem)) && bytes <= len(p.mem)-int(offset) {
			p.users.Add(1)
			return p.mem[offset:][:bytes], p.users.Done
		}
	}
	return nil, nil
}

func (d *Device) downloadPinned(s driver.Stream, dst []byte, src driver.Ptr, done func()) error {
	defer d.c.conn.Pace()
	_, err := d.download(s, dst, len(dst), driver.Line(src, len(dst)), func(err error) { d.c.refuse(err); done() })
	if err != nil {
		done()
	}
	return err
}

func (d *Device) uploadPinned(on driver.Stream, dst driver.Ptr, src []byte, done func()) error {
	line := driver.Line(dst, len(src))
	err := d.queueOn(on, line, func(s *stream) error { s.uploadLater(line, src, len(src), done); return nil })
	if err != nil {
		done()
	}
	return err
}

// Flags takes words of pinned memory, or else only writes, to GPU memory. Each call of tutti ends with it, and is
// then often waited for.
func (d *Device) Flags(on driver.Stream, ops []driver.FlagOp) error {
	var words []*atomic.Uint64
	var uses []func()
	done := func() {
		for _, done := range uses {
			done()
		}
	}
	for _, op := range ops {
		if mem, done := d.c.usePinned(op.Flag, 8); mem != nil {
			words, uses = append(words, &buffer.As[atomic.Uint64](mem)[0]), append(uses, done)
		}
	}
	waits := slices.ContainsFunc(ops, func(op driver.FlagOp) bool { return op.Wait })
	if len(words) < len(ops) {
		if done(); waits || len(words) > 0 {
			return protocol.Errorf(protocol.NotSupported, "a stream of a remote GPU can wait only for words of pinned memory")
		}
		return d.writeWords(on, ops)
	}
	ops = slices.Clone(ops)
	run := func(err error) {
		defer done()
		for i := 0; i < len(ops) && err == nil; i++ {
			if ops[i].Wait {
				err = d.c.reach(words[i], ops[i].Value)
			} else {
				words[i].Store(ops[i].Value)
			}
		}
	}
	err := d.paced(on, func(s *stream) error {
		if waits {
			s.hold(run)
			s.stall = s.queued
		} else {
			s.notify(run)
		}
		return nil
	})
	if err != nil {
		done()
		return err
	}
	d.c.conn.Hurry(pollTime)
	return nil
}

func (d *Device) writeWords(on driver.Stream, ops []driver.FlagOp) (err error) {
	for i := 0; i < len(ops) && err == nil; i++ {
		err = d.UploadAsync(on, ops[i].Flag, buffer.Raw([]uint64{ops[i].Value}))
	}
	return err
}

// reach waits until a word is at least value, or the client has failed.
func (c *Client) reach(word *atomic.Uint64, value uint64) error {
	protocol.Poll(pollTime, func() bool { return word.Load() >= value })
	for ; word.Load() < value; time.Sleep(100 * time.Microsecond) {
		if err := c.Err(); err != nil {
			return err
		}
	}
	return nil
}
