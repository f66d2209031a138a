//go:build linux

package main

import (
	"fmt"
	"slices"

	"github.com/tutti/tutti/internal/bench"
	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/plan/explain"
)

// A suite is a set of calls that the same peers take turns at.
type suite struct {
	name       string
	ranks      int
	cores      int  // at most; 0 gives each rank its own where there are enough
	training   bool // the loop is shaped like training, and not on one buffer
	operations []string
	sizes      []bench.Size
	tables     []table
}

// A table sets one of tutti's peers against the best of its rivals.
type table struct {
	title           string
	subject, rivals column
	aims            aims
}

// A column shows the fastest of some peers.
type column struct {
	name  string
	peers []*peer
}

// aims are the least ratios for small, middle and large messages.
type aims [3]float64

func (a aims) at(size bench.Size) float64 {
	switch {
	case size < 64*bench.KiB:
		return a[0]
	case size < 16*bench.MiB:
		return a[1]
	default:
		return a[2]
	}
}

func suites() []suite {
	var (
		sixSizes   = []bench.Size{8, bench.KiB, 64 * bench.KiB, bench.MiB, 16 * bench.MiB, 64 * bench.MiB}
		fiveSizes  = sixSizes[:5]
		threeSizes = []bench.Size{bench.KiB, bench.MiB, 16 * bench.MiB}

		allReduce   = []string{"all_reduce"}
		others      = []string{"all_gather", "reduce_scatter", "alltoall", "broadcast", "reduce", "gather", "scatter"}
		collectives = slices.Concat(allReduce, others)

		goSlices = column{"tutti", []*peer{tuttiGo}}
		alloc    = column{"tutti", []*peer{tuttiAlloc}}
		openMPI  = column{"Open MPI", slices.Concat(openMPIShared, openMPIUCX)}
		everyMPI = column{"best MPI", slices.Concat(openMPI.peers, mpich)}

		even = aims{1, 1, 1}
	)
	bothMemories := func(title string, onGoSlices, onAlloc aims) []table {
		return []table{{title + ", Go slices", goSlices, everyMPI, onGoSlices}, {title + ", `Alloc`", alloc, everyMPI, onAlloc}}
	}
	all := []suite{{
		name: "training", ranks: 2, training: true, operations: allReduce, sizes: fiveSizes,
		tables: bothMemories("All-reduce in training", aims{1.1, 2, 2}, aims{1, 3, 3}),
	}, {
		name: "training", ranks: 2, training: true, operations: slices.Concat(others, []string{"barrier", "sendrecv", "pingpong"}), sizes: fiveSizes,
		tables: bothMemories("Other calls in training", even, even),
	}, {
		name: "allreduce", ranks: 2, operations: allReduce, sizes: sixSizes,
		tables: bothMemories("All-reduce on one buffer", aims{1, 2, 1}, aims{1, 2, 1}),
	}, {
		name: "roundtrip", ranks: 2, operations: []string{"pingpong"}, sizes: sixSizes,
		tables: bothMemories("Round trip on one buffer", even, even),
	}, {
		name: "tcp", ranks: 2, operations: allReduce, sizes: sixSizes,
		tables: []table{{"All-reduce over TCP", column{"tutti", []*peer{tuttiTCP}}, column{"Open MPI", openMPITCP}, even}},
	}, {
		name: "oversubscribed", ranks: 8, cores: 2, operations: allReduce, sizes: sixSizes,
		tables: []table{{"All-reduce with more ranks than cores", goSlices, openMPI, aims{1, 1.5, 1.5}}},
	}}
	for _, ranks := range []int{2, 4} {
		all = append(all, suite{
			name: "collectives", ranks: ranks, operations: slices.Concat(collectives, []string{"sendrecv", "barrier"}), sizes: threeSizes,
			tables: []table{{"Each collective", goSlices, openMPI, even}},
		})
	}
	all = append(all, suite{name: "half", ranks: 2, operations: allReduce, sizes: []bench.Size{16 * bench.MiB}, tables: halfTables()})
	for _, ranks := range []int{2, 4} {
		const least = 1 / 1.15
		all = append(all, suite{
			name: "algorithms", ranks: ranks, operations: collectives, sizes: threeSizes,
			tables: []table{{"The chosen algorithm", column{"chosen", goSlices.peers}, column{"best forced", forcedPeers(ranks)}, aims{least, least, least}}},
		})
	}
	return all
}

// halfTables sets sums of 16-bit floats against float32 sums of as many bytes.
func halfTables() (tables []table) {
	for _, typ := range []string{"bfloat16", "float16"} {
		add := func(title, memory string, wide *peer) {
			narrow := column{typ, []*peer{tuttiPeer(wide.name+"-"+typ, []string{"--memory", memory, "--type", typ})}}
			tables = append(tables, table{
				fmt.Sprintf("All-reduce of %s, %s", typ, title), narrow, column{"float32", []*peer{wide}}, aims{0.7, 0.7, 0.7},
			})
		}
		add("Go slices", "go", tuttiGo)
		add("`Alloc`", "alloc", tuttiAlloc)
	}
	return tables
}

// forcedPeers returns tutti with each algorithm forced, for the calls that it applies to. For the others
// it would run the chosen one again, and the best of many such runs beats the chosen one by luck alone.
func forcedPeers(ranks int) (peers []*peer) {
	for _, a := range plan.Algorithms() {
		p := tuttiPeer("forced-"+string(a), nil, "TUTTI_ALGORITHM="+string(a))
		p.only = func(o order) bool {
			_, err := explain.Question{
				Operation: o.operation, Ranks: ranks, Hosts: 1, Bytes: int(o.size),
				Type: "float32", Op: "sum", Network: "tcp", Algorithm: string(a),
			}.Call()
			return err == nil
		}
		peers = append(peers, p)
	}
	return peers
}

func suiteNames() (names []string) {
	for _, s := range suites() {
		names = append(names, s.name)
	}
	for _, c := range costs {
		names = append(names, c.name)
	}
	return slices.Compact(names)
}

// peers returns everybody in the suite's tables, once.
func (r *run) peers(s suite) (peers []*peer) {
	for _, t := range s.tables {
		for _, c := range r.columns(t) {
			for _, p := range c.peers {
				if !slices.Contains(peers, p) {
					peers = append(peers, p)
				}
			}
		}
	}
	return peers
}

// columns lists the times that a table shows.
func (r *run) columns(t table) []column { return []column{t.rivals, r.baseline(t.subject), t.subject} }

// baseline returns c's peers in the build that --baseline names. Without that flag it has none.
func (r *run) baseline(c column) column {
	baseline := column{name: "baseline"}
	for _, p := range c.peers {
		if r.Baseline != "" && p.baseline != nil {
			baseline.peers = append(baseline.peers, p.baseline)
		}
	}
	return baseline
}
