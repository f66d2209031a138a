package coll

import (
	"fmt"

	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/mem"
	"github.com/tutti/tutti/internal/plan"
)

// A Transfer is this rank's end of one message.
type Transfer struct {
	mem.Region
	Route
	Payload
}

// A Route is a sequence of messages that are matched in order.
type Route struct {
	Peer, Tag int
	Send      bool
}

// blockTag marks the messages of a pairwise collective, so that they match no other's. The program's tags are not negative.
func blockTag(r *plan.Request) int { return ^(r.Root<<8 | int(r.Operation)) }

// A Payload is what both ends of a message must agree on.
type Payload struct {
	Count   int
	Type    elem.Type
	Capture uint64 // which of its route's captured messages it is, from 1; otherwise zero
}

// An End describes one end of a message, for errors.
type End struct {
	Payload
	Tag  int
	Send bool
}

func (e End) String() string {
	verb := map[bool]string{false: "Recv", true: "Send"}[e.Send]
	if e.Tag < 0 {
		return fmt.Sprintf("a block to %s of %v x %d on a GPU%s", verb, e.Type, e.Count, captured(e.Capture))
	}
	return fmt.Sprintf("%s(%v x %d, tag %d) on a GPU%s", verb, e.Type, e.Count, e.Tag, captured(e.Capture))
}

// Differs returns both ends of t if the peer's has another payload.
func (t *Transfer) Differs(theirs Payload) (mine, peers End, differs bool) {
	same := theirs == t.Payload || theirs.Count == 0 && t.Count == 0 && theirs.Capture == t.Capture
	return End{t.Payload, t.Tag, t.Send}, End{theirs, t.Tag, !t.Send}, !same
}
