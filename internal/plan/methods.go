package plan

// A method is an algorithm for one operation.
type method struct {
	name  Algorithm
	build func(*builder)
	load  func(shape) load
	teams grouping

	twoLevel grouping         // the teams of its two-level form, if it has one
	ordered  bool             // it reduces in rank order
	fits     func(shape) bool // nil if it takes any call
}

// methods lists the algorithms of each operation. Of two that cost the same, the first is chosen.
// Each operation has one that takes any call, and one such is ordered if it reduces.
var methods = withTwoLevelForms([Scatter + 1][]method{
	Barrier: {
		{name: OneShot, build: oneShotAllGather, load: oneShotAllGatherLoad, fits: handful},
		{name: Dissemination, build: disseminationBarrier, load: disseminationBarrierLoad, twoLevel: byHost},
	},
	Broadcast: {
		{name: OneShot, build: oneShotBroadcast, load: oneShotBroadcastLoad, fits: few},
		{name: TwoShot, build: twoShotBroadcast, load: twoShotBroadcastLoad, fits: few},
		{name: Ring, build: ringBroadcast, load: ringBroadcastLoad, teams: inHostOrder, twoLevel: byHost},
		{name: Tree, build: treeBroadcast, load: treeBroadcastLoad, teams: inHostOrder, twoLevel: byHost},
	},
	AllReduce: {
		{name: OneShot, build: oneShotAllReduce, load: oneShotAllReduceLoad, ordered: true, fits: few},
		{name: TwoShot, build: twoShotAllReduce, load: twoShotAllReduceLoad, ordered: true, fits: few},
		{name: Ring, build: ringAllReduce, load: ringAllReduceLoad, teams: inHostOrder, twoLevel: byHost},
		{name: Tree, build: treeAllReduce, load: treeAllReduceLoad, teams: inHostOrder, twoLevel: byHost},
		{name: RecursiveDoubling, build: doublingAllReduce, load: doublingAllReduceLoad, teams: inHostOrder, twoLevel: byHost},
		{name: HalvingDoubling, build: halvingAllReduce, load: halvingAllReduceLoad, teams: inHostOrder, twoLevel: byHost},
		{name: Bruck, build: bruckAllReduce, load: bruckAllReduceLoad, ordered: true, fits: transposable},
		{name: Chain, build: chainAllReduce, load: chainAllReduceLoad, ordered: true, twoLevel: byRun},
	},
	Reduce: {
		{name: OneShot, build: oneShotReduce, load: oneShotReduceLoad, ordered: true, fits: few},
		{name: TwoShot, build: twoShotReduce, load: twoShotReduceLoad, ordered: true, fits: few},
		{name: Ring, build: ringReduce, load: ringReduceLoad, teams: inHostOrder, twoLevel: byHost},
		{name: Tree, build: treeReduce, load: treeReduceLoad, teams: inHostOrder, twoLevel: byHost},
		{name: Bruck, build: bruckReduce, load: bruckReduceLoad, ordered: true, fits: transposable},
		{name: Chain, build: chainReduce, load: chainReduceLoad, ordered: true, twoLevel: byRun},
	},
	ReduceScatter: {
		{name: OneShot, build: oneShotReduceScatter, load: oneShotReduceScatterLoad, ordered: true, fits: few},
		{name: Ring, build: ringReduceScatter, load: ringBlocksLoad, teams: inHostOrder, twoLevel: byHost},
		{name: HalvingDoubling, build: halvingReduceScatter, load: halvingReduceScatterLoad, twoLevel: byRun, fits: foldable},
		{name: Bruck, build: bruckReduceScatter, load: transposeLoad, ordered: true, fits: transposable},
		{name: Chain, build: chainReduceScatter, load: chainReduceScatterLoad, ordered: true, twoLevel: byRun},
	},
	AllGather: {
		{name: OneShot, build: oneShotAllGather, load: oneShotAllGatherLoad, fits: few},
		{name: Ring, build: ringAllGather, load: ringBlocksLoad, teams: inHostOrder, twoLevel: byHost},
		{name: RecursiveDoubling, build: doublingAllGather, load: doublingAllGatherLoad, twoLevel: byRun},
		{name: Bruck, build: bruckAllGather, load: bruckAllGatherLoad, twoLevel: byRun},
	},
	AllToAll: {
		{name: OneShot, build: pairwiseAllToAll, load: pairwiseAllToAllLoad},
		{name: Bruck, build: bruckAllToAll, load: transposeLoad, fits: evenAndTransposable},
	},
	Gather: {
		{name: OneShot, build: oneShotGather, load: oneShotRootedLoad},
		{name: Tree, build: treeGather, load: binomialLoad, fits: evenAndShort},
	},
	Scatter: {
		{name: OneShot, build: oneShotScatter, load: oneShotRootedLoad},
		{name: Tree, build: treeScatter, load: binomialLoad, fits: evenAndShort},
	},
})

func withTwoLevelForms(all [Scatter + 1][]method) [Scatter + 1][]method {
	for operation, flat := range all {
		for _, m := range flat {
			if m.twoLevel.joinsRanks() {
				m.name, m.teams = m.name.TwoLevel(), m.twoLevel
				all[operation] = append(all[operation], m)
			}
		}
	}
	return all
}

// mostPeers is the most ranks that all talk to one another at the same time.
const mostPeers = 128

func few(s shape) bool          { return s.n <= mostPeers }
func foldable(s shape) bool     { return s.wideBytes() <= MaxFold }
func transposable(s shape) bool { return s.bruckScratch() <= scratchLimit }

// In an uneven Gather, Scatter or AllToAll no rank could forward blocks, for none knows all counts.
func evenAndShort(s shape) bool        { return !s.Uneven && s.bytes()/2 <= scratchLimit }
func evenAndTransposable(s shape) bool { return !s.Uneven && transposable(s) }
