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
	cores      int // at most; 0 gives each rank its own where there are enough
	operations []string
	sizes      []bench.Size
	tables     []table
}

// A table sets one of tutti's peers against the best of its rivals.
type table struct {
	title   string
	subject column
	rivals  []column
	bare    []*peer    // loops that show what the machine allows
	targets [3]float64 // the least ratios for small, middle and large messages
}

// A column shows the fastest of some peers.
type column struct {
	name  string
	peers []*peer
}

func (t table) target(size bench.Size) float64 {
	switch {
	case size < 64*bench.KiB:
		return t.targets[0]
	case size < 16*bench.MiB:
		return t.targets[1]
	default:
		return t.targets[2]
	}
}

func suites() []suite {
	var (
		sixSizes   = []bench.Size{8, bench.KiB, 64 * bench.KiB, bench.MiB, 16 * bench.MiB, 64 * bench.MiB}
		threeSizes = []bench.Size{bench.KiB, bench.MiB, 16 * bench.MiB}

		allReduce   = []string{"all_reduce"}
		collectives = []string{"all_reduce", "all_gather", "reduce_scatter", "alltoall", "broadcast", "reduce", "gather", "scatter"}

		goSlices = column{"tutti", []*peer{tuttiGo}}
		alloc    = column{"tutti", []*peer{tuttiAlloc}}
		openMPI  = []column{{"Open MPI", openMPIShared}, {"with UCX", openMPIUCX}}
		everyMPI = append(slices.Clip(openMPI), column{"MPICH", mpich})
	)
	all := []suite{
		{"allreduce", 2, 0, allReduce, sixSizes, []table{
			{"All-reduce, Go slices", goSlices, everyMPI, barePrivate, [3]float64{1.2, 2, 1.2}},
			{"All-reduce, `Alloc`", alloc, everyMPI, bareMapped, [3]float64{1.2, 4, 1.7}},
		}},
		{"roundtrip", 2, 0, []string{"pingpong"}, sixSizes, []table{
			{"Round trip, Go slices", goSlices, everyMPI, barePrivate, [3]float64{1.1, 1.3, 1.1}},
			{"Round trip, `Alloc`", alloc, everyMPI, bareMapped, [3]float64{1.1, 3, 2}},
		}},
		{"tcp", 2, 0, allReduce, sixSizes, []table{
			{"All-reduce over TCP", column{"tutti", []*peer{tuttiTCP}}, []column{{"Open MPI", openMPITCP}}, bareTCP, [3]float64{1, 1.1, 1.2}},
		}},
		{"crowded", 8, 2, allReduce, sixSizes, []table{
			{"All-reduce with more ranks than cores", goSlices, openMPI, nil, [3]float64{1, 1.5, 1.5}},
		}},
	}
	for _, ranks := range []int{2, 4} {
		all = append(all, suite{"collectives", ranks, 0, append(slices.Clip(collectives), "sendrecv", "barrier"), threeSizes, []table{
			{"Each collective", goSlices, openMPI, nil, [3]float64{1, 1, 1}},
		}})
	}
	all = append(all, suite{"half", 2, 0, allReduce, []bench.Size{16 * bench.MiB}, halfTables()})
	for _, ranks := range []int{2, 4} {
		const least = 1 / 1.15
		all = append(all, suite{"algorithms", ranks, 0, collectives, threeSizes, []table{
			{"The chosen algorithm", column{"chosen", goSlices.peers}, []column{{"best forced", forcedPeers(ranks)}}, nil, [3]float64{least, least, least}},
		}})
	}
	return append(all, torchSuites()...)
}

// halfTables sets sums of 16-bit floats against float32 sums of as many bytes.
func halfTables() (tables []table) {
	for _, typ := range []string{"bfloat16", "float16"} {
		add := func(title, memory string, wide *peer) {
			narrow := column{typ, []*peer{tuttiPeer(wide.name+"-"+typ, memory, typ)}}
			tables = append(tables, table{
				fmt.Sprintf("All-reduce of %s, %s", typ, title), narrow, []column{{"float32", []*peer{wide}}}, nil, [3]float64{0.7, 0.7, 0.7},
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
		p := tuttiPeer("forced-"+string(a), "go", "float32", "TUTTI_ALGORITHM="+string(a))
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
func (s suite) peers() (peers []*peer) {
	for _, t := range s.tables {
		for _, c := range t.columns() {
			for _, p := range c.peers {
				if !slices.Contains(peers, p) {
					peers = append(peers, p)
				}
			}
		}
	}
	return peers
}

func (t table) columns() []column {
	return append(slices.Clip(t.rivals), column{"bare C", t.bare}, t.subject)
}
