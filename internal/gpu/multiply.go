package gpu

import (
	"bytes"
	"encoding/binary"
	"errors"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/kernels"
)

// MultiplyRoom is how many bytes of work space [Stream.Multiply] needs.
const MultiplyRoom = 256 << 10

// Multiply queues dst = src times the one element of factor, which is on the host or the GPU. It lays a run of
// factors out in room, and folds each piece of src with that, so it needs no kernel of its own.
func (s *Stream) Multiply(dst, src, factor, room buffer.View) error {
	var err error
	for _, v := range []buffer.View{dst, src, factor, room} {
		if v.Device() != nil {
			_, bad := s.region("a buffer", v)
			err = errors.Join(err, bad)
		}
	}
	if err != nil {
		return err
	}
	// The first word of room is the kernels' abort flag, which stays open. The run is the second half.
	drv, size := s.device.driver, src.Type().Size()
	run, piece := room.Addr()+MultiplyRoom/2, min(MultiplyRoom/2, src.Size())
	writes, filled := []driver.FlagOp{{Flag: room.Addr()}}, size
	if factor.Device() == nil {
		word := binary.NativeEndian.Uint64(bytes.Repeat(factor.Bytes(), 8))
		writes, filled = append(writes, driver.FlagOp{Flag: run, Value: word}), 8
	} else {
		err = drv.Copy(s.handle, run, factor.Addr(), size)
	}
	for err = errors.Join(err, drv.Flags(s.handle, writes)); filled < piece && err == nil; filled *= 2 {
		err = drv.Copy(s.handle, run+driver.Ptr(filled), run, filled)
	}
	if err != nil {
		return err
	}
	var batch kernels.Batch
	product := kernels.Spec{In: src.Type(), Out: src.Type(), Op: elem.Prod}
	batch.Begin(s.device.kernels, s.handle, product, kernels.AbortFlag{Addr: room.Addr(), Key: 1})
	for done := 0; done < src.Size(); done += piece {
		at := driver.Ptr(done)
		batch.Add([]driver.Ptr{dst.Addr() + at}, []driver.Ptr{src.Addr() + at, run}, min(piece, src.Size()-done)/size)
	}
	return batch.End()
}
