package verify

import (
	"errors"
	"fmt"
	"slices"

	"github.com/tutti/tutti/internal/plan"
)

// A footprint is the memory that a step touches.
type footprint struct {
	reads []extent
	write extent
}

func (f *footprint) conflicts(o *footprint) bool {
	return f.write.overlaps(o.write) || f.readsFrom(o.write) || o.readsFrom(f.write)
}

func (f *footprint) readsFrom(e extent) bool {
	for _, read := range f.reads {
		if read.overlaps(e) {
			return true
		}
	}
	return false
}

// checkList checks what can be seen in one rank's plan alone.
func (r *rank) checkList() error {
	prints := make([]footprint, len(r.Steps))
	complete := 0
	for i, step := range r.Steps {
		if step.After > i {
			return r.faultf(i, "deadlock: it waits for itself")
		}
		if err := r.checkPeers(step); err != nil {
			return r.faultf(i, "%w", err)
		}
		var err error
		if prints[i], err = r.footprint(step); err != nil {
			return r.faultf(i, "%w", err)
		}
		complete = max(complete, step.After)
		r.states[i].after = complete
		for earlier := complete; earlier < i; earlier++ {
			if prints[i].conflicts(&prints[earlier]) {
				return r.faultf(i, "races with step %d", earlier)
			}
		}
	}
	return nil
}

// senders returns the peers from which a step receives, as operands.
func senders(step plan.Step) []plan.Operand {
	if step.Kind == plan.Recv {
		return []plan.Operand{{Peer: step.Peer, Place: step.Dst}}
	}
	var remote []plan.Operand
	for _, operand := range step.Operands {
		if operand.Peer != plan.Local {
			remote = append(remote, operand)
		}
	}
	return remote
}

func (r *rank) checkPeers(step plan.Step) error {
	var peers []int
	if step.Kind == plan.Send {
		peers = append(peers, step.Peer)
	}
	for _, operand := range senders(step) {
		if bytes := step.Count * r.width(operand.Wide); step.Kind == plan.Fold && bytes > plan.MaxFold {
			return fmt.Errorf("folds a message of %d bytes, and the limit is %d", bytes, plan.MaxFold)
		}
		peers = append(peers, operand.Peer)
	}
	for i, peer := range peers {
		if peer < 0 || peer >= r.n || peer == r.id || slices.Contains(peers[:i], peer) {
			return fmt.Errorf("rank %d cannot be its peer, or is so twice", peer)
		}
	}
	return nil
}

// sources returns the places that a step reads.
func sources(step plan.Step) []plan.Place {
	if step.Kind == plan.Send || step.Kind == plan.Copy {
		return []plan.Place{step.Src}
	}
	var places []plan.Place
	for _, operand := range step.Operands {
		if operand.Peer == plan.Local {
			places = append(places, operand.Place)
		}
	}
	return places
}

func (r *rank) footprint(step plan.Step) (f footprint, err error) {
	if step.Kind == plan.Fold && len(step.Operands) == 0 {
		return f, errors.New("folds nothing")
	}
	if step.Kind != plan.Send {
		mayWrite := step.Dst.Space != plan.Src && (r.Operation != plan.Broadcast || r.id != r.Root)
		if step.Count > 0 && !mayWrite {
			return f, errors.New("writes to the caller's input")
		}
		if f.write, err = r.checkedExtent(step.Dst, step.Count); err != nil {
			return f, err
		}
	}
	for _, place := range sources(step) {
		read, err := r.checkedExtent(place, step.Count)
		if err != nil {
			return f, err
		}
		if read.overlaps(f.write) && (read != f.write || step.Kind == plan.Copy) {
			return f, errors.New("its input overlaps its output")
		}
		f.reads = append(f.reads, read)
	}
	return f, nil
}

func (r *rank) checkedExtent(p plan.Place, count int) (extent, error) {
	e, buffer := r.extent(p, count), r.buffers[p.Space]
	switch {
	case count < 0 || e.from < buffer.from || e.to > buffer.to:
		return e, fmt.Errorf("%d elements at byte %d lie outside a buffer of %d bytes", count, p.Offset, buffer.to-buffer.from)
	case p.Wide && (p.Space != plan.Scratch || r.width(true) == r.width(false)):
		return e, errors.New("has wide elements where there are none")
	}
	return e, nil
}
