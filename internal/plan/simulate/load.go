package simulate

import "github.com/tutti/tutti/internal/plan"

// An op is a step, cut down to what takes time. A Fold becomes an op for each message that it
// receives, and one for its local operands. There are tens of millions, hence the narrow fields.
type op struct {
	bytes   int64 // shifted left by kindBits, with the plan.Kind below
	after   int32 // ops that must be complete
	channel int32 // or local
}

const (
	kindBits = 2
	local    = -1
)

func (o op) kind() plan.Kind { return plan.Kind(o.bytes & (1<<kindBits - 1)) }
func (o op) size() int       { return int(o.bytes >> kindBits) }

// load adds a rank's plan to the world.
func (w *world) load(rank int, p *plan.Plan) {
	ops := w.spare[:0]
	firstOp := make([]int32, len(p.Steps)+1)
	peers := map[int]bool{}
	sent := 0
	for i, step := range p.Steps {
		add := func(channel int32, bytes int) {
			ops = append(ops, op{int64(bytes)<<kindBits | int64(step.Kind), firstOp[step.After], channel})
		}
		receive := func(peer int, place plan.Place) {
			peers[peer] = true
			add(w.inbound(peer, rank), w.bytes(step.Count, place))
		}
		switch step.Kind {
		case plan.Send:
			peers[step.Peer] = true
			sent += w.bytes(step.Count, step.Src)
			add(w.channel(rank, step.Peer), w.bytes(step.Count, step.Src))
		case plan.Recv:
			receive(step.Peer, step.Dst)
		case plan.Copy:
			add(local, w.bytes(step.Count, step.Dst))
		case plan.Fold:
			own := 0
			for _, operand := range step.Operands {
				if operand.Peer == plan.Local {
					own += w.bytes(step.Count, operand.Place)
				} else {
					receive(operand.Peer, operand.Place)
				}
			}
			add(local, own)
		}
		firstOp[i+1] = int32(len(ops))
	}
	w.cores[rank].ops, w.spare = append([]op(nil), ops...), ops

	r := &w.result
	r.Algorithm, r.Scratch = p.Algorithm, max(r.Scratch, p.Scratch)
	r.Steps, r.Peers, r.Sent = max(r.Steps, len(p.Steps)), max(r.Peers, len(peers)), max(r.Sent, sent)
}

func (w *world) bytes(count int, p plan.Place) int {
	if p.Wide {
		return count * w.Request.Type.Partial(w.Request.Op).Size()
	}
	return count * w.Request.Type.Size()
}

// channel returns the number of the channel on which from sends to to.
func (w *world) channel(from, to int) int32 {
	pair := [2]int32{int32(from), int32(to)}
	number, ok := w.numbers[pair]
	if !ok {
		number = int32(len(w.channels))
		w.numbers[pair] = number
		w.channels = append(w.channels, channel{from: pair[0], to: pair[1], reader: -1})
	}
	return number
}

// inbound returns the channel on which rank hears from peer. A peer that is not simulated is played
// by the rank at its place on the first host.
func (w *world) inbound(peer, rank int) int32 {
	from, to := peer, rank
	if simulated := len(w.cores); peer >= simulated {
		from, to = peer%simulated, w.image(peer/simulated)*simulated+rank
	}
	number := w.channel(from, to)
	w.channels[number].reader = int32(rank)
	return number
}
