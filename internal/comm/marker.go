package comm

import (
	"context"
	"slices"

	"github.com/tutti/tutti/internal/p2p"
)

// A device moves its messages by ways of its own. So that they keep their place among the host's, each end also sends
// or receives a marker: a message of no bytes with the same tag, whose signature says "on a GPU". One that meets a
// message of host memory is a mismatch, where the two ends would otherwise wait for each other for ever.
//
// The markers of a communicator are one exchange, which nobody drives before Close.
type markers struct {
	exchange
	limit int // how many there may be before the complete ones are dropped
}

// Mark is for a Device that has accepted an exchange. It waits for nobody.
func (c *Comm) Mark(recvs, sends []Message) {
	c.engine.Lock()
	defer c.engine.Unlock()
	if c.group.closing || c.group.err() != nil {
		return
	}
	x := &c.markers
	for i, m := range slices.Concat(recvs, sends) {
		k, env := c.peer(m.Peer), m.envelope(flagDevice)
		if i < len(recvs) {
			x.transfers = append(x.transfers, k.Recv(&env, nil, 0, 0, &x.request))
		} else if t := k.Send(&env, nil, 0, &x.request); t != nil {
			x.transfers = append(x.transfers, t)
		}
		k.Poll()
	}
	if len(x.transfers) > x.limit {
		x.transfers = slices.DeleteFunc(x.transfers, (*p2p.Transfer).Done)
		x.limit = 2*len(x.transfers) + 16
	}
}

// awaitMarkers completes the markers of messages that are over, which a peer's bye must not find under way.
func (c *Comm) awaitMarkers() {
	if x := &c.markers; len(x.transfers) > 0 && c.group.err() == nil {
		x.comm = c
		_ = c.group.scope.Do(context.Background(), &x.request, x) // an error is the group's
	}
}

// Finish leaves a failure for Close to report.
func (x *markers) Finish(cause error) error {
	x.transfers, x.finished = nil, 0
	return cause
}

func (x *markers) String() string { return "Close" }
