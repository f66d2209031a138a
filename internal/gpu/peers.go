package gpu

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/kernels"
)

// peerBuffers are the buffers of a team whose mates have a GPU each: one for each mate, which all map once. A buffer
// has a [kernels.BarrierState], and two slots that the barriers use in turn.
//
// Invariants:
//   - A mate fills its slot before it signals a barrier, and reads the others' after all have.
//   - A mate signals a barrier only when its kernels of the one before have ended. So once barrier b is passed, the
//     slots of b-1 are free for b+1.
//   - A buffer lasts as long as any mate has it: by its mapping, or within a process by the count of its users.
type peerBuffers struct {
	me        int
	bases     []driver.Ptr // of each mate's, as this GPU sees it
	slotBytes int
	barriers  uint64
	releases  []func() error
}

const peerHeaderBytes = 4096

// next returns the next barrier, and the offset of its slot in each buffer.
func (b *peerBuffers) next(hold flag) (kernels.Barrier, driver.Ptr) {
	b.barriers++
	barrier := kernels.Barrier{State: b.bases[b.me], Number: b.barriers, Hold: hold.addr, Me: uint16(b.me), Ranks: uint16(len(b.bases))}
	return barrier, driver.Ptr(peerHeaderBytes + int(b.barriers%2)*b.slotBytes)
}

func (b *peerBuffers) counter() driver.Ptr { return b.bases[b.me] + kernels.BarrierCounter }

func (b *peerBuffers) close() (err error) {
	for _, release := range b.releases {
		err = errors.Join(err, release())
	}
	return err
}

// ownsGPU reports whether this mate's kernels may wait for their peers. They must not where that would keep another
// rank from its turn on the GPU, or from a hardware queue.
func (t *team) ownsGPU() bool {
	s := t.session
	return s.device.server == nil && len(t.mates) > 1 && t.firstOnGPUs().size() == len(t.mates) && s.comm.SpansProcess() &&
		!slices.ContainsFunc(s.device.openSessions(), func(s *session) bool { return s.sharesGPU.Load() })
}

// sharePeerBuffers gives the team peer buffers if all its mates own their GPUs. All ranks call it.
func (t *team) sharePeerBuffers(ctx context.Context) (err error) {
	s, d := t.session, t.session.device
	b := &peerBuffers{me: t.me, slotBytes: d.StagingBytes / 2}
	defer func() {
		if t.peers == nil {
			err = errors.Join(err, b.close())
		}
	}()
	var own ref
	if t.ownsGPU() {
		if own, err = b.allocate(d); err != nil {
			return err
		}
	}
	all, err := allGather(ctx, s.control, own)
	if err != nil || slices.ContainsFunc(t.mates, func(m mate) bool { return all[m.rank].addr == 0 }) {
		return err
	}
	for i, m := range t.mates {
		if err := b.open(d, t.processes[i], &all[m.rank]); err != nil {
			return fmt.Errorf("mapping the GPU memory of rank %d: %w", m.rank, err)
		}
	}
	if err := d.driver.Upload(d.setup, own.addr+kernels.BarrierPeers, buffer.Raw(b.bases)); err != nil {
		return err
	}
	t.peers = b
	return nil
}

func (b *peerBuffers) allocate(d *Device) (own ref, err error) {
	r, err := d.alloc(roundUp(peerHeaderBytes+2*b.slotBytes, allocationGranule))
	if err != nil {
		return ref{}, err
	}
	release, _ := useLocal(r.in.ID, r.addr, d.driver)
	own, b.releases = ref{addr: r.addr, in: r.in}, append(b.releases, release)
	if err = d.driver.Upload(d.setup, r.addr, make([]byte, peerHeaderBytes)); err == nil && d.card.gates.in.ID != 0 {
		own.handle, err = d.driver.Export(r.addr)
	}
	return own, err
}

// open adds the next mate's buffer.
func (b *peerBuffers) open(d *Device, owner process, r *ref) (err error) {
	addr, release, ok := r.addr, func() error { return nil }, true
	if owner == d.card.process {
		if release, ok = useLocal(r.in.ID, r.addr, nil); !ok {
			return errGivenUp
		}
	} else if addr, err = d.driver.Map(&r.handle); err != nil {
		return err
	} else {
		release = func() error { return d.driver.Unmap(addr) }
	}
	b.bases, b.releases = append(b.bases, addr), append(b.releases, release)
	return nil
}
