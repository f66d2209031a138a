package server

import (
	"cmp"
	"errors"
	"fmt"
	"net"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/job/wire"
	"github.com/tutti/tutti/internal/remotegpu/protocol"
)

// staging is the pinned memory through which a client's payloads pass. It goes to the job's next client, since
// unpinning would wait for all streams.
type staging struct{ small, large chan chunk }

type chunk struct {
	mem  []byte
	addr driver.Ptr
	home chan chunk
}

const (
	smallChunk, smallChunks = 4 << 10, 256
	largeChunks             = 32
	downloadChunks          = 4 // the most that one download takes
)

func (w *worker) takeStaging(d *device) (*staging, error) {
	w.mu.Lock()
	if n := len(w.staging); n > 0 {
		defer w.mu.Unlock()
		s := w.staging[n-1]
		w.staging = w.staging[:n-1]
		return s, nil
	}
	w.mu.Unlock()
	mem, err := unix.Mmap(-1, 0, smallChunk*smallChunks+protocol.MaxPayload*largeChunks, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		return nil, protocol.Errorf(protocol.OutOfMemory, "the GPU server has no host memory for copies: %v", err)
	}
	addr, err := d.Pin(mem)
	if err != nil {
		return nil, errors.Join(d.failed(err), unix.Munmap(mem))
	}
	cut := func(count, size int) chan chunk {
		home := make(chan chunk, count)
		for range count {
			home <- chunk{mem[:size], addr, home}
			mem, addr = mem[size:], addr+driver.Ptr(size)
		}
		return home
	}
	return &staging{cut(smallChunks, smallChunk), cut(largeChunks, protocol.MaxPayload)}, nil
}

func (w *worker) keepStaging(s *staging) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if s != nil {
		w.staging = append(w.staging, s)
	}
}

// pool returns the free chunks for so many bytes.
func (s *staging) pool(bytes int) chan chunk {
	if bytes <= smallChunk {
		return s.small
	}
	return s.large
}

// spareChunk returns a chunk for a copy that may have to wait behind a kernel, which may in turn wait for another
// stream's copy. So half of the chunks are kept for copies that can start at once.
func (s *staging) spareChunk(bytes int) (k chunk, ok bool) {
	if from := s.pool(bytes); len(from) > cap(from)/2 {
		select {
		case k, ok = <-from:
		default:
		}
	}
	return k, ok
}

// awaitChunk is for a call that holds s. It waits for no other stream's kernels.
func (s *stream) awaitChunk(bytes int) (chunk, error) {
	staging := s.client.staging
	if k, ok := staging.spareChunk(bytes); ok {
		return k, nil
	}
	drained := make(chan struct{})
	s.after(func(error) { close(drained) })
	<-drained
	select {
	case k := <-staging.pool(bytes):
		return k, nil
	case <-s.client.conn.Closed():
		return chunk{}, net.ErrClosed
	}
}

func (k chunk) giveBack() { k.home <- k }

// streamFor returns the stream of a call on blocks of the client's memory.
func (c *client) streamFor(id protocol.ID, blocks ...driver.Block) (*stream, error) {
	for _, b := range blocks {
		if err := c.memory.Check(b); err != nil {
			return nil, err
		}
	}
	return lookUp[*stream](c, id)
}

// stagedStreamFor is streamFor for a call that needs chunks.
func (c *client) stagedStreamFor(id protocol.ID, b driver.Block) (*stream, error) {
	s, err := c.streamFor(id, b)
	if err == nil && c.staging == nil {
		c.staging, err = c.worker.takeStaging(s.device)
	}
	return s, err
}

func (c *client) fill(m *protocol.Fill) error {
	s, err := c.streamFor(m.Stream, m.Dst)
	if err == nil {
		s.submitWork(0, func() error { return s.device.Fill2D(s.handle, m.Dst, m.Value) }, m.Dst.Addr)
	}
	return err
}

func (c *client) copy(m *protocol.Copy) error {
	s, err := c.streamFor(m.Stream, m.Dst, driver.Block{Addr: m.Src, Width: m.Dst.Width, Rows: m.Dst.Rows, Pitch: m.SrcPitch})
	if err == nil {
		s.submitWork(0, func() error { return s.device.Copy2D(s.handle, m.Dst, m.Src, m.SrcPitch) }, m.Dst.Addr, m.Src)
	}
	return err
}

func (c *client) upload(m *protocol.Upload) error {
	s, err := c.stagedStreamFor(m.Stream, m.Dst)
	if err != nil {
		return err
	} else if m.Dst.Width*m.Dst.Rows != c.unread {
		return fmt.Errorf("%w: %d bytes for %d rows of %d", wire.ErrMalformed, c.unread, m.Dst.Rows, m.Dst.Width)
	}
	bytes := c.unread
	copyFrom := func(k chunk) error {
		defer s.after(func(error) { k.giveBack() })
		return s.device.Copy2D(s.handle, m.Dst, k.addr, m.Dst.Width)
	}
	if s.idle() {
		if k, ok := c.staging.spareChunk(bytes); ok {
			if err := c.readPayload(k.mem[:bytes]); err != nil {
				k.giveBack()
				return err
			}
			s.submitWork(0, func() error { return copyFrom(k) })
			return nil
		}
	}
	payload := make([]byte, bytes) // the reader never waits for a chunk
	if err := c.readPayload(payload); err != nil {
		return err
	}
	s.submitWork(bytes, func() error {
		if k, ok := c.staging.spareChunk(bytes); ok {
			copy(k.mem, payload)
			return copyFrom(k)
		}
		s.hold()
		go func() {
			defer s.resume()
			if k, err := s.awaitChunk(bytes); err == nil {
				copy(k.mem, payload)
				s.catchUp()
				s.check(copyFrom(k))
			}
		}()
		return nil
	}, m.Dst.Addr)
	return nil
}

// download holds its stream until all data has been sent, so that no answer overtakes it, from any stream that follows.
func (c *client) download(m *protocol.Download, tag uint64) error {
	s, err := c.stagedStreamFor(m.Stream, m.Src)
	if err != nil {
		return err
	}
	s.submit(0, func() {
		s.hold()
		go func() {
			defer s.resume()
			queueErr := s.queueDownload(m.Src, tag)
			s.mu.Lock()
			s.using = nil // the answer lets the client free it
			s.mu.Unlock()
			sent := make(chan struct{})
			s.after(func(err error) {
				s.answer(tag, cmp.Or(s.device.failed(queueErr), err))
				close(sent)
			})
			<-sent
		}()
	}, m.Src.Addr)
	return errAnswersLater
}

func (s *stream) queueDownload(src driver.Block, tag uint64) error {
	taken := make(chan struct{}, downloadChunks)
	for piece := range protocol.Pieces(src) {
		taken <- struct{}{}
		k, err := s.awaitChunk(piece.Width * piece.Rows)
		if err != nil {
			return err
		}
		s.catchUp()
		queueErr := s.device.Copy2D(s.handle, driver.Block{Addr: k.addr, Width: piece.Width, Rows: piece.Rows, Pitch: piece.Width}, piece.Addr, piece.Pitch)
		s.after(func(err error) {
			if queueErr == nil && err == nil {
				s.client.conn.Send(tag, &protocol.Data{}, k.mem[:piece.Width*piece.Rows])
			}
			k.giveBack()
			<-taken
		})
		if queueErr != nil || s.client.gone.Load() {
			return queueErr
		}
	}
	return nil
}
