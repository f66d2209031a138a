package net

import (
	"context"
	"sync"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/coll"
	"github.com/tutti/tutti/internal/gpu/mem"
	"github.com/tutti/tutti/internal/gpu/stream"
	"github.com/tutti/tutti/internal/plan"
)

// A Relay carries a session's calls through pinned memory to the host's own, on its streams' proxies.
type Relay struct {
	Data     *comm.Comm // pieces of collectives, and the messages that stand for uneven ones
	messages *comm.Comm // pieces of the program's messages, under its tags
	session  *stream.Session

	mu    sync.Mutex
	flows map[sequence]*flow // the latest of each, until it ends
}

// New returns one that uses the context data, and the next three.
func New(s *stream.Session, data *comm.Comm) *Relay {
	return &Relay{Data: data, messages: data.NextContext(), session: s, flows: map[sequence]*flow{}}
}

// replayed returns the context in which graphs do what ordinary calls do in net. The host cannot tell in which order
// the two kinds run.
func (n *Relay) replayed(net *comm.Comm) *comm.Comm {
	switch net {
	case n.Data:
		return n.messages.NextContext()
	case n.messages:
		return n.messages.NextContext().NextContext()
	}
	return net.NextContext()
}

// agree checks that all ranks of net have made the same call, which its pieces alone would not show.
func (n *Relay) agree(ctx context.Context, net *comm.Comm, sig coll.Signature) error {
	words := buffer.As[uint64](mem.Raw([]coll.Signature{sig}).Bytes())
	bounds := []uint64{words[0], words[1], words[2], ^words[0], ^words[1], ^words[2]} // their maxima give each word's highest and lowest
	view := buffer.Of(bounds, elem.Uint64)
	request := plan.Request{Operation: plan.AllReduce, Type: elem.Uint64, Op: elem.Max, Count: len(bounds), InPlace: true}
	if err := net.Collective(ctx, &comm.Call{Request: request, Dst: view, Src: view}); err != nil {
		return err
	}
	if bounds[0] == ^bounds[3] && bounds[1] == ^bounds[4] && bounds[2] == ^bounds[5] {
		return nil
	}
	type signed struct {
		signature coll.Signature
		rank      int
	}
	all, err := AllGather(ctx, net, signed{sig, n.session.Comm.Rank()})
	for _, other := range all {
		if err == nil && other.signature != all[0].signature {
			err = n.session.Mismatch(all[0].rank, all[0].signature, other.rank, other.signature)
		}
	}
	return err
}
