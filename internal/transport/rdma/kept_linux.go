package rdma

import (
	"errors"

	"github.com/tutti/tutti/internal/shared"
	"github.com/tutti/tutti/internal/transport/rdma/verbs"
)

// maxKept bounds the idle regions of a segment. Training sends the same pieces in each step: this is 2 GiB of them.
const maxKept = 4096

// keptRegions are a segment's readable regions that no transfer is using, on a card without windows. A region serves one
// transfer at a time, so that closing it revokes no other's key.
type keptRegions struct {
	segment *shared.Segment
	idle    map[span]*verbs.Region
}

// A span names bytes of a segment's file.
type span struct {
	id             uint64
	offset, length int
}

func (k *keptRegions) clear() (err error) {
	for _, r := range k.idle {
		err = errors.Join(err, r.Close())
	}
	clear(k.idle)
	return err
}

// takeKept returns the span of p, which is zero for ordinary memory, and its region if one was kept.
func (c *card) takeKept(p []byte) (span, *verbs.Region) {
	s := shared.Find(p)
	if s == nil {
		return span{}, nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	at := span{s.ID(), s.Offset(p), len(p)}
	if c.kept[at.id] == nil {
		c.kept[at.id] = &keptRegions{s, map[span]*verbs.Region{}}
		s.Watch(c)
	}
	r := c.kept[at.id].idle[at]
	delete(c.kept[at.id].idle, at)
	return at, r
}

// keep takes over the region of a span, unless its file has gone or it has one.
func (c *card) keep(at span, r *verbs.Region) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	kept := c.kept[at.id]
	if at == (span{}) || kept == nil || kept.idle[at] != nil {
		return false
	}
	if len(kept.idle) == maxKept {
		_ = kept.clear() // fails only while a window is bound to one
	}
	kept.idle[at] = r
	return true
}

// clearKept closes all idle regions, and reports whether there were any.
func (c *card) clearKept() (cleared bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, kept := range c.kept {
		cleared = cleared || len(kept.idle) > 0
		_ = kept.clear()
	}
	return cleared
}
