package gpu

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/kernels"
)

// A driver may grant peer access that moves nothing, as behind an IOMMU or a PCIe switch that redirects it. Flags
// travel through the host, so calls would seem to work. Two GPUs therefore prove it, in slots that follow their abort
// flags. A slot has its owner's pattern, the peer's as the peer wrote it, and the peer's as the owner read it.
const (
	probeSlots     = 1 << 10
	patternBytes   = 256
	probeSlotBytes = 3 * patternBytes
)

var errBrokenPeerAccess = errors.New("their GPUs claim peer access, but a test pattern did not arrive; see to the host's IOMMU and ACS settings")

func probeAt(abortFlags driver.Ptr, slot uint64) driver.Ptr {
	return abortFlags + driver.Ptr(abortFlagSlots*8+slot*probeSlotBytes)
}

// prove reports whether kernels read and write across two GPUs, in both directions. The peer does the same.
func (s *session) prove(ctx context.Context, peer int, c *identity) (bool, error) {
	type probe struct {
		slot    uint64
		pattern [patternBytes]byte
	}
	d := s.device
	mine, content := probe{slot: d.probes.Add(1) % probeSlots}, make([]byte, probeSlotBytes)
	rand.Read(mine.pattern[:])
	copy(content, mine.pattern[:])
	here := probeAt(d.identity.abortFlags.Addr, mine.slot)
	abortFlags, err := d.imports.Resolve(c.process, &c.abortFlags)
	if err = errors.Join(err, d.driver.Upload(d.setup, here, content)); err != nil {
		return false, err
	}
	theirs, err := swap(ctx, s.control, peer, mine)
	if err != nil {
		return false, err
	}
	var batch kernels.Batch
	there := probeAt(abortFlags, theirs.slot)
	batch.Begin(d.kernels, d.setup, kernels.Bytes, s.abortFlag)
	batch.Add([]driver.Ptr{there + patternBytes}, []driver.Ptr{here}, patternBytes)
	batch.Add([]driver.Ptr{here + 2*patternBytes}, []driver.Ptr{there}, patternBytes)
	if err := errors.Join(batch.End(), d.driver.Sync(d.setup)); err != nil {
		return false, err
	} else if _, err := swap(ctx, s.control, peer, true); err != nil {
		return false, err
	} else if err := d.driver.Download(d.setup, content, here); err != nil {
		return false, err
	}
	good := bytes.Equal(content[patternBytes:], bytes.Repeat(theirs.pattern[:], 2))
	peerGood, err := swap(ctx, s.control, peer, good)
	return good && peerGood, err
}
