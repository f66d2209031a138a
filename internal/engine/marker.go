package engine

import (
	"context"
	"slices"
)

// A device moves its messages by ways of its own. So that they keep their place among the host's, each end also sends
// or receives a marker: a message of no bytes with the same tag, whose signature says "on a GPU". One that meets a
// message of host memory is a mismatch, where the two ends would otherwise wait for each other for ever.
type markers struct {
	ins   []*inbound
	outs  []sentMarker
	limit int // how many there may be before the complete ones are dropped
}

type sentMarker struct {
	*outbound
	to int
}

// Mark is for a Device that has accepted an exchange. It waits for nobody.
func (c *Comm) Mark(recvs, sends []Message) {
	e, k := c.engine, &c.markers
	e.lock()
	defer e.unlock()
	if c.group.closing || c.group.err() != nil {
		return
	}
	head := func(m Message) header {
		sig := signature{kind: callMessage, flags: flagDevice}.sized(m.Buf.Len(), m.Buf.Type())
		return header{sig: sig, comm: c.id, key: uint64(m.Tag)}
	}
	for _, m := range recvs {
		h := head(m)
		k.ins = append(k.ins, c.receive(m.Peer, &h, nil, 0, usage{}))
		c.contact(m.Peer).peer.progress(false)
	}
	for _, m := range sends {
		h := head(m)
		k.outs = append(k.outs, sentMarker{c.send(m.Peer, &h, nil, usage{}), m.Peer})
		c.contact(m.Peer).peer.progress(false)
	}
	if len(k.ins)+len(k.outs) > k.limit {
		k.ins = slices.DeleteFunc(k.ins, func(in *inbound) bool { return in.parts == 0 })
		k.outs = slices.DeleteFunc(k.outs, func(out sentMarker) bool { return out.parts == 0 })
		k.limit = 2*(len(k.ins)+len(k.outs)) + 16
	}
}

// awaitMarkers completes the markers of messages that are over, which a peer's bye must not find under way.
func (c *Comm) awaitMarkers() {
	x := &exchange{ins: c.markers.ins, begun: true}
	for _, out := range c.markers.outs {
		x.outs, x.to = append(x.outs, out.outbound), append(x.to, out.to)
	}
	if c.markers = (markers{}); c.group.err() == nil {
		_ = c.engine.await(context.Background(), x.begin(c, x)) // an error is the group's
	}
}
