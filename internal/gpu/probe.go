package gpu

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/kernels"
	"github.com/tutti/tutti/internal/gpu/net"
	"github.com/tutti/tutti/internal/gpu/stream"
)

// A driver may grant peer access that moves nothing, as behind an IOMMU or a PCIe switch that redirects it. Flags
// travel through the host, so calls would seem to work. Two GPUs therefore prove it, in slots that follow their abort
// flags. A slot has its owner's pattern, the peer's as the peer wrote it, and the peer's as the owner read it.
const patternBytes = stream.ProbeSlotBytes / 3

var errBrokenPeerAccess = errors.New("their GPUs claim peer access, but a test pattern did not arrive; see to the host's IOMMU and ACS settings")

// prove reports whether kernels read and write across two GPUs, in both directions. The peer does the same.
func (s *Session) prove(ctx context.Context, peer int, c *stream.Identity) (bool, error) {
	type probe struct {
		slot    driver.Ptr
		pattern [patternBytes]byte
	}
	d := s.Device
	mine, content := probe{slot: d.NextProbe()}, make([]byte, stream.ProbeSlotBytes)
	rand.Read(mine.pattern[:])
	copy(content, mine.pattern[:])
	here := d.Identity.AbortFlags.Addr + mine.slot
	abortFlags, err := d.Imports.Resolve(c.Process, &c.AbortFlags)
	if err = errors.Join(err, d.Driver.Upload(d.Setup, here, content)); err != nil {
		return false, err
	}
	theirs, err := net.Swap(ctx, s.Control, peer, mine)
	if err != nil {
		return false, err
	}
	var batch kernels.Batch
	there := abortFlags + theirs.slot
	batch.Begin(d.Kernels, d.Setup, kernels.Bytes, s.AbortFlag)
	batch.Add([]driver.Ptr{there + patternBytes}, []driver.Ptr{here}, patternBytes)
	batch.Add([]driver.Ptr{here + 2*patternBytes}, []driver.Ptr{there}, patternBytes)
	if err := errors.Join(batch.End(), d.Driver.Sync(d.Setup)); err != nil {
		return false, err
	} else if _, err := net.Swap(ctx, s.Control, peer, true); err != nil {
		return false, err
	} else if err := d.Driver.Download(d.Setup, content, here); err != nil {
		return false, err
	}
	good := bytes.Equal(content[patternBytes:], bytes.Repeat(theirs.pattern[:], 2))
	peerGood, err := net.Swap(ctx, s.Control, peer, good)
	return good && peerGood, err
}
