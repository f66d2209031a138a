package remotegpu

import (
	"cmp"
	"errors"
	"iter"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/remotegpu/protocol"
)

// Zero is Fill with zero.
func (d *Device) Zero(s driver.Stream, p driver.Ptr, bytes int) error { return d.Fill(s, p, 0, bytes) }

// Fill queues the setting of bytes to a value.
func (d *Device) Fill(s driver.Stream, p driver.Ptr, value byte, bytes int) error {
	return d.Fill2D(s, driver.Line(p, bytes), value)
}

// Fill2D is Fill for a block.
func (d *Device) Fill2D(on driver.Stream, dst driver.Block, value byte) error {
	return d.queueOn(on, dst, func(s *stream) error {
		s.add(&protocol.Fill{Stream: s.id, Dst: dst, Value: value})
		return nil
	})
}

// queueOn is queue for a call on a block. For an empty one there is nothing to do.
func (d *Device) queueOn(on driver.Stream, b driver.Block, fn func(*stream) error) error {
	defer d.c.conn.Pace()
	return d.withBlock(on, b, fn)
}

func (d *Device) withBlock(on driver.Stream, b driver.Block, fn func(*stream) error) error {
	return d.paced(on, func(s *stream) error {
		if b.Width == 0 || b.Rows == 0 {
			return nil
		} else if err := d.c.memory.Check(b); err != nil {
			return err
		}
		return fn(s)
	})
}

// Copy queues a copy within the server, or to or from pinned memory.
func (d *Device) Copy(s driver.Stream, dst, src driver.Ptr, bytes int) error {
	if host, done := d.c.usePinned(dst, bytes); host != nil {
		return d.downloadPinned(s, host, src, done)
	} else if host, done := d.c.usePinned(src, bytes); host != nil {
		return d.uploadPinned(s, dst, host, done)
	}
	return d.Copy2D(s, driver.Line(dst, bytes), src, bytes)
}

// Copy2D queues a copy from a block of the same shape.
func (d *Device) Copy2D(on driver.Stream, dst driver.Block, src driver.Ptr, srcPitch int) error {
	return d.queueOn(on, dst, func(s *stream) error {
		err := d.c.memory.Check(driver.Block{Addr: src, Width: dst.Width, Rows: dst.Rows, Pitch: srcPitch})
		if err == nil {
			s.add(&protocol.Copy{Stream: s.id, Dst: dst, Src: src, SrcPitch: srcPitch})
		}
		return err
	})
}

// Upload copies src to the GPU, and waits for the stream.
func (d *Device) Upload(s driver.Stream, dst driver.Ptr, src []byte) error {
	if err := d.UploadAsync(s, dst, src); err != nil {
		return err
	}
	return d.Sync(s)
}

// UploadAsync queues a copy of what src holds now. It may wait for the network and, if the server keeps too much for
// streams that are busy, for the stream.
func (d *Device) UploadAsync(s driver.Stream, dst driver.Ptr, src []byte) error {
	return d.Upload2D(s, driver.Line(dst, len(src)), src, len(src))
}

// Upload2D is UploadAsync for rows that lie srcPitch bytes apart in src.
func (d *Device) Upload2D(on driver.Stream, dst driver.Block, src []byte, srcPitch int) error {
	for {
		if sent, err := d.TryUpload(on, dst, src, srcPitch); sent || err != nil {
			return err
		}
		if k, _ := d.endOf(on); k != nil {
			_ = d.c.wait(k) // the next try reports it
		}
	}
}

const (
	smallUpload = 16 << 10 // the most that joins a batch
	// maxUnconfirmed is how many bytes of larger ones the server is asked to keep for streams that are busy.
	maxUnconfirmed = 64 << 20
)

// TryUpload is Upload2D, but does nothing where that would wait for the stream.
func (d *Device) TryUpload(on driver.Stream, dst driver.Block, src []byte, srcPitch int) (sent bool, err error) {
	c, bytes, sent := d.c, dst.Width*dst.Rows, true
	var large *stream
	var kept int
	err = d.queueOn(on, dst, func(s *stream) error {
		switch err := checkHost(dst, src, srcPitch); {
		case err != nil:
			return err
		case bytes <= smallUpload:
			m := &protocol.Upload{Stream: s.id, Dst: dst}
			s.count(m)
			c.conn.Add(0, m, pack(nil, dst, src, srcPitch))
		case s.passed == s.queued:
			large = s
		case c.unconfirmed+bytes <= maxUnconfirmed:
			large, kept = s, bytes
			c.unconfirmed += kept
		default:
			sent = false
		}
		return nil
	})
	if large == nil {
		return sent, err
	} else if err := large.upload(dst, src, srcPitch); err != nil || kept == 0 {
		return true, err
	}
	return true, c.batched(func() error {
		large.notify(func(error) { c.mu.Lock(); defer c.mu.Unlock(); c.unconfirmed -= kept })
		return nil
	})
}

// UploadLater is Upload2D, but reads src only when the stream has come so far. That holds the stream for a round trip.
func (d *Device) UploadLater(on driver.Stream, dst driver.Block, src []byte, srcPitch int) error {
	return d.queueOn(on, dst, func(s *stream) error {
		err := checkHost(dst, src, srcPitch)
		if err == nil {
			s.uploadLater(dst, src, srcPitch, func() {})
		}
		return err
	})
}

// upload sends a block in pieces. It must not have the lock.
func (s *stream) upload(dst driver.Block, src []byte, srcPitch int) error {
	c := s.device.c
	var room []byte
	for piece, at := range protocol.Pieces(dst) {
		if err := c.Err(); err != nil {
			return err
		}
		if piece.Rows > 1 && srcPitch != piece.Width && room == nil {
			room = make([]byte, 0, piece.Width*piece.Rows)
		}
		c.conn.Send(0, &protocol.Upload{Stream: s.id, Dst: piece}, pack(room, piece, src[at[0]*srcPitch+at[1]:], srcPitch))
	}
	return c.locked(func() error { s.queued++; return nil })
}

// uploadLater reads src only when the stream has come so far, and then calls done.
func (s *stream) uploadLater(dst driver.Block, src []byte, srcPitch int, done func()) {
	c := s.device.c
	if s.aside == nil {
		s.aside = s.device.newStream(false)
	}
	s.hold(func(err error) {
		if err == nil {
			err = s.aside.upload(dst, src, srcPitch)
		}
		var end *call
		if done(); err == nil && c.locked(func() error { end = s.aside.end(); return nil }) == nil {
			_ = c.wait(end) // a fence fails only when all later calls do
		}
	})
}

// Download copies to dst after the stream's work, and waits for that.
func (d *Device) Download(s driver.Stream, dst []byte, src driver.Ptr) error {
	k, err := d.download(s, dst, len(dst), driver.Line(src, len(dst)), nil)
	if k == nil {
		return cmp.Or(err, d.Sync(s))
	}
	return d.c.await(k)
}

// DownloadAsync queues a copy. dst is filled before a wait for any later point of the stream ends.
func (d *Device) DownloadAsync(s driver.Stream, dst []byte, src driver.Ptr) error {
	return d.Download2D(s, dst, len(dst), driver.Line(src, len(dst)))
}

// Download2D is DownloadAsync for rows that lie dstPitch bytes apart in dst.
func (d *Device) Download2D(s driver.Stream, dst []byte, dstPitch int, src driver.Block) error {
	defer d.c.conn.Pace()
	_, err := d.download(s, dst, dstPitch, src, d.c.refuse)
	return err
}

func (d *Device) download(on driver.Stream, dst []byte, dstPitch int, src driver.Block, then func(error)) (k *call, err error) {
	err = d.withBlock(on, src, func(s *stream) error {
		if err := checkHost(src, dst, dstPitch); err != nil {
			return err
		}
		k = s.post(&protocol.Download{Stream: s.id, Src: src}, then)
		s.fenced, s.fence = s.queued, k
		var at [2]int
		k.receive = func(payload int) error {
			piece, start := protocol.Piece(src, &at)
			if payload == 0 || payload != piece.Width*piece.Rows {
				return errors.New("it sent data of the wrong length")
			}
			for row := range runs(piece, dst[start[0]*dstPitch+start[1]:], dstPitch) {
				if err := d.c.conn.ReadPayload(row); err != nil {
					return err
				}
			}
			return nil
		}
		return nil
	})
	return k, err
}

// checkHost refuses host memory that cannot hold the rows of b.
func checkHost(b driver.Block, host []byte, pitch int) error {
	if extent, ok := (driver.Block{Width: b.Width, Rows: b.Rows, Pitch: pitch}).Extent(); !ok || extent > len(host) {
		return protocol.Errorf(protocol.InvalidValue, "%d bytes of host memory cannot hold %d rows of %d at a pitch of %d", len(host), b.Rows, b.Width, pitch)
	}
	return nil
}

// runs yields the host's rows of b, as one if there are no gaps between them.
func runs(b driver.Block, host []byte, pitch int) iter.Seq[[]byte] {
	if b.Rows == 1 || pitch == b.Width {
		b.Width, b.Rows = b.Width*b.Rows, 1
	}
	return func(yield func([]byte) bool) {
		for row := 0; row < b.Rows && yield(host[row*pitch:][:b.Width]); row++ {
		}
	}
}

// pack returns the host's rows of b without gaps. It appends them to room if it has to move them.
func pack(room []byte, b driver.Block, host []byte, pitch int) []byte {
	for run := range runs(b, host, pitch) {
		if len(run) == b.Width*b.Rows {
			return run
		}
		room = append(room, run...)
	}
	return room
}
