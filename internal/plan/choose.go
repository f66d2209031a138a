package plan

import "fmt"

// A Policy is what steers the choice besides the call and the layout. All ranks have the same.
type Policy struct {
	Reproducible bool      // reduce in rank order
	Force        Algorithm // use this one wherever it applies
	Crowded      bool      // ranks outnumber cores
}

// ParseAlgorithm returns the algorithm of that name. The empty name forces none.
func ParseAlgorithm(s string) (Algorithm, error) {
	if a := Algorithm(s); a == "" || a == OneShot || a == TwoShot {
		return a, nil
	}
	return "", fmt.Errorf("unknown algorithm %q; use one of %s, %s", s, OneShot, TwoShot)
}

var oneShot = map[Operation]func(*builder){
	Barrier: oneShotAllGather, Broadcast: oneShotBroadcast, AllReduce: oneShotAllReduce,
	Reduce: oneShotReduce, ReduceScatter: oneShotReduceScatter, AllGather: oneShotAllGather,
	AllToAll: pairwiseAllToAll, Gather: oneShotGather, Scatter: oneShotScatter,
}

var twoShot = map[Operation]func(*builder){
	Broadcast: twoShotBroadcast, AllReduce: twoShotAllReduce, Reduce: twoShotReduce,
}

// Build returns rank's part of r.
func Build(r Request, l *Layout, rank int, p Policy) *Plan {
	b := &builder{call: newCall(r, l), rank: rank}
	algorithm, build := OneShot, oneShot[r.Operation]
	long := r.Operation == AllReduce && r.Count*b.size > 16<<10
	switch {
	case b.n == 1:
		build = alone
	case twoShot[r.Operation] != nil && (p.Force == TwoShot || p.Force == "" && long):
		algorithm, build = TwoShot, twoShot[r.Operation]
	}
	build(b)
	return b.finish(algorithm)
}
