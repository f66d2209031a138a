package gpu

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/gpu/coll"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/ipc"
	"github.com/tutti/tutti/internal/gpu/kernels"
	"github.com/tutti/tutti/internal/gpu/mem"
	"github.com/tutti/tutti/internal/gpu/net"
	"github.com/tutti/tutti/internal/gpu/stream"
)

// peerBuffers are the buffers of a team whose local ranks have a GPU each: one for each local rank, which all map once.
// A buffer has a [kernels.BarrierState], and two slots that the barriers use in turn.
//
// Invariants:
//   - A local rank fills its slot before it signals a barrier, and reads the others' after all have.
//   - A local rank signals a barrier only when its kernels of the one before have ended. So once barrier b is passed,
//     the slots of b-1 are free for b+1.
//   - A buffer lasts as long as any local rank has it: by its mapping, or within a process by the count of its users.
type peerBuffers struct {
	me        int
	bases     []driver.Ptr // of each local rank's, as this GPU sees it
	slotBytes int
	barriers  uint64
	releases  []func() error
}

const peerHeaderBytes = 4096

// next returns the next barrier, and the offset of its slot in each buffer.
func (b *peerBuffers) next(hold mem.Flag) (kernels.Barrier, driver.Ptr) {
	b.barriers++
	barrier := kernels.Barrier{State: b.bases[b.me], Number: b.barriers, Hold: hold.Addr, Me: uint16(b.me), Ranks: uint16(len(b.bases))}
	return barrier, driver.Ptr(peerHeaderBytes + int(b.barriers%2)*b.slotBytes)
}

func (b *peerBuffers) counter() driver.Ptr { return b.bases[b.me] + kernels.BarrierCounter }

func (b *peerBuffers) close() (err error) {
	for _, release := range b.releases {
		err = errors.Join(err, release())
	}
	return err
}

// ownsGPU reports whether this local rank's kernels may wait for their peers. They must not where that would keep
// another rank from its turn on the GPU, or from a hardware queue.
func (t *team) ownsGPU() bool {
	s := t.session
	return s.Device.Server == nil && len(t.LocalRanks) > 1 && t.FirstOnGPUs().Size() == len(t.LocalRanks) && s.Comm.SpansProcess() && s.Device.OwnsGPU()
}

// sharePeerBuffers gives the team peer buffers if all its local ranks own their GPUs. All ranks call it.
func (t *team) sharePeerBuffers(ctx context.Context) (err error) {
	s, d := t.session, t.session.Device
	b := &peerBuffers{me: t.Me, slotBytes: d.StagingBytes / 2}
	defer func() {
		if t.peers == nil {
			err = errors.Join(err, b.close())
		}
	}()
	var own ipc.Ref
	if t.ownsGPU() {
		if own, err = b.allocate(d); err != nil {
			return err
		}
	}
	all, err := net.AllGather(ctx, s.Control, own)
	if err != nil || slices.ContainsFunc(t.LocalRanks, func(m coll.LocalRank) bool { return all[m.Rank].Addr == 0 }) {
		return err
	}
	for i, m := range t.LocalRanks {
		if err := b.open(d, t.processes[i], &all[m.Rank]); err != nil {
			return fmt.Errorf("mapping the GPU memory of rank %d: %w", m.Rank, err)
		}
	}
	if err := d.Driver.Upload(d.Setup, own.Addr+kernels.BarrierPeers, buffer.Raw(b.bases)); err != nil {
		return err
	}
	t.peers = b
	return nil
}

func (b *peerBuffers) allocate(d *stream.Device) (own ipc.Ref, err error) {
	r, err := d.Alloc(stream.RoundUp(peerHeaderBytes+2*b.slotBytes, stream.AllocationGranule))
	if err != nil {
		return ipc.Ref{}, err
	}
	release, _ := ipc.UseLocal(r.In.ID, r.Addr, d.Driver)
	own, b.releases = ipc.Ref{Addr: r.Addr, In: r.In}, append(b.releases, release)
	if err = d.Driver.Upload(d.Setup, r.Addr, make([]byte, peerHeaderBytes)); err == nil && d.Identity.AbortFlags.In.ID != 0 {
		own.Handle, err = d.Driver.Export(r.Addr)
	}
	return own, err
}

// open adds the next local rank's buffer.
func (b *peerBuffers) open(d *stream.Device, owner ipc.Process, r *ipc.Ref) error {
	if owner == d.Identity.Process {
		release, ok := ipc.UseLocal(r.In.ID, r.Addr, nil)
		if !ok {
			return stream.ErrGivenUp
		}
		b.bases, b.releases = append(b.bases, r.Addr), append(b.releases, release)
		return nil
	}
	addr, err := d.Driver.Map(&r.Handle)
	if err == nil {
		b.bases, b.releases = append(b.bases, addr), append(b.releases, func() error { return d.Driver.Unmap(addr) })
	}
	return err
}
