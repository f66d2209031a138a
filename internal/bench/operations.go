package bench

import "context"

// An operation is one kind of call: the shape of its buffers, and where its results come from.
// Buffers are made of equal blocks, either one or one for each rank.
type operation struct {
	name             string
	dstWide, srcWide bool // the buffer has a block for each rank
	reduces, rooted  bool
	onlyRoot         bool // no other rank gets a result
	inPlace          bool // it also has a form in which one buffer holds the other
	empty            bool // it moves no data

	call func(ctx context.Context, w *Workload) error

	// origin returns the rank, and the block of that rank's source, that a block of w's result holds.
	origin func(w *Workload, block int) (rank, srcBlock int)
}

// Ranks that origin may return besides real ones.
const (
	allRanks = -1 // the block is a reduction
	noRank   = -2 // the block is not a result
)

var operations = []*operation{
	{
		name: "all_reduce", reduces: true, inPlace: true,
		call:   func(ctx context.Context, w *Workload) error { return w.comm.AllReduce(ctx, w.dst, w.src, w.op) },
		origin: func(*Workload, int) (int, int) { return allRanks, 0 },
	},
	{
		name: "all_gather", dstWide: true, inPlace: true,
		call:   func(ctx context.Context, w *Workload) error { return w.comm.AllGather(ctx, w.dst, w.src) },
		origin: func(_ *Workload, block int) (int, int) { return block, 0 },
	},
	{
		name: "reduce_scatter", srcWide: true, reduces: true, inPlace: true,
		call:   func(ctx context.Context, w *Workload) error { return w.comm.ReduceScatter(ctx, w.dst, w.src, w.op) },
		origin: func(w *Workload, _ int) (int, int) { return allRanks, w.rank },
	},
	{
		name: "alltoall", dstWide: true, srcWide: true, inPlace: true,
		call:   func(ctx context.Context, w *Workload) error { return w.comm.AllToAll(ctx, w.dst, w.src) },
		origin: func(w *Workload, block int) (int, int) { return block, w.rank },
	},
	{
		name: "broadcast", rooted: true, inPlace: true,
		call: broadcast,
		origin: func(w *Workload, _ int) (int, int) {
			if w.rank == w.root {
				return noRank, 0
			}
			return w.root, 0
		},
	},
	{
		name: "reduce", reduces: true, rooted: true, onlyRoot: true, inPlace: true,
		call:   func(ctx context.Context, w *Workload) error { return w.comm.Reduce(ctx, w.dst, w.src, w.op, w.root) },
		origin: func(*Workload, int) (int, int) { return allRanks, 0 },
	},
	{
		name: "gather", dstWide: true, rooted: true, onlyRoot: true, inPlace: true,
		call:   func(ctx context.Context, w *Workload) error { return w.comm.Gather(ctx, w.dst, w.src, w.root) },
		origin: func(_ *Workload, block int) (int, int) { return block, 0 },
	},
	{
		name: "scatter", srcWide: true, rooted: true, inPlace: true,
		call:   func(ctx context.Context, w *Workload) error { return w.comm.Scatter(ctx, w.dst, w.src, w.root) },
		origin: func(w *Workload, _ int) (int, int) { return w.root, w.rank },
	},
	{
		name:   "sendrecv",
		call:   shift,
		origin: func(w *Workload, _ int) (int, int) { return (w.rank + w.ranks - 1) % w.ranks, 0 },
	},
	{
		name: "barrier", empty: true,
		call:   func(ctx context.Context, w *Workload) error { return w.comm.Barrier(ctx) },
		origin: func(*Workload, int) (int, int) { return noRank, 0 },
	},
	{
		name:   "pingpong",
		call:   pingpong,
		origin: func(w *Workload, _ int) (int, int) { return w.partner(), 0 },
	},
}

func findOperation(name string) (*operation, error) { return pick("operation", name, operations) }

func (op *operation) String() string { return op.name }

// busFactor turns bytes over time into the rate at which the busiest link must have carried them.
func (op *operation) busFactor(ranks int) float64 {
	share := float64(ranks-1) / float64(ranks)
	switch {
	case op.name == "all_reduce":
		return 2 * share
	case op.dstWide || op.srcWide:
		return share
	default:
		return 1
	}
}

func broadcast(ctx context.Context, w *Workload) error {
	if w.rank == w.root {
		return w.comm.Broadcast(ctx, w.src, w.root)
	}
	return w.comm.Broadcast(ctx, w.dst, w.root)
}

// shift sends to the next rank and receives from the one before.
func shift(ctx context.Context, w *Workload) error {
	recv, send := &w.messages[0], &w.messages[1]
	recv.Buf, recv.Peer = w.dst, (w.rank+w.ranks-1)%w.ranks
	send.Buf, send.Peer = w.src, (w.rank+1)%w.ranks
	return w.comm.Exchange(ctx, w.messages[:1], w.messages[1:])
}

// pingpong is a round trip between the first rank and the last.
func pingpong(ctx context.Context, w *Workload) error {
	peer := w.partner()
	if peer == noRank {
		return nil
	}
	if w.rank != 0 {
		if err := w.comm.Recv(ctx, w.dst, peer, 0); err != nil {
			return err
		}
		return w.comm.Send(ctx, w.src, peer, 0)
	}
	if err := w.comm.Send(ctx, w.src, peer, 0); err != nil {
		return err
	}
	return w.comm.Recv(ctx, w.dst, peer, 0)
}

func (w *Workload) partner() int {
	if last := w.ranks - 1; w.rank == 0 || w.rank == last {
		return last - w.rank
	}
	return noRank
}
