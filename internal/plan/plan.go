// Package plan holds the collective algorithms as data. It does no I/O and reads no clock.
//
// An algorithm is a pure function from a [Request] and a rank to that rank's list of steps. The
// engine runs such a list by these rules, and the verifier assumes no more than them:
//
//   - Steps start in the order of the list. A step starts once the first After steps are complete.
//     Steps that have started proceed side by side.
//   - The messages from one rank to another are matched in the order of the two lists.
//   - A Send may stay incomplete until the step that receives it is complete, and a Fold may take
//     nothing from any peer until all of its peers are sending.
package plan

import (
	"fmt"

	"github.com/tutti/tutti/internal/elem"
)

// Operation is a kind of collective. Its value travels in message headers.
type Operation uint8

// The collectives.
const (
	Barrier Operation = iota + 1
	Broadcast
	AllReduce
	Reduce
	ReduceScatter
	AllGather
	AllToAll
	Gather
	Scatter
)

var operationNames = [...]string{
	Barrier: "Barrier", Broadcast: "Broadcast", AllReduce: "AllReduce", Reduce: "Reduce",
	ReduceScatter: "ReduceScatter", AllGather: "AllGather", AllToAll: "AllToAll",
	Gather: "Gather", Scatter: "Scatter",
}

func (o Operation) String() string {
	if o < Barrier || o > Scatter {
		return fmt.Sprintf("Operation(%d)", uint8(o))
	}
	return operationNames[o]
}

// Slice is the most bytes of one Broadcast, AllReduce or Reduce plan. The engine runs a longer
// call as a series of plans, which keeps each list short.
const Slice = 32 << 20

// A Request is one collective call, as one rank made it.
type Request struct {
	Operation Operation
	Type      elem.Type
	Op        elem.Op // zero unless the operation reduces
	Root      int

	// Count is the elements of the whole buffer for Broadcast, AllReduce and Reduce, and of one
	// rank's block for the others. Uneven calls leave it zero.
	Count int

	// Uneven calls give the elements of each rank's block in Counts, where blocks lie back to back.
	// For AllGather and ReduceScatter all ranks give the same list. For Gather and Scatter, a rank
	// other than the root gives no list, and its own elements in Count. For AllToAll, Counts are the
	// blocks of Src, and RecvCounts those of Dst.
	Uneven     bool
	Counts     []int
	RecvCounts []int

	// InPlace says that Dst is Src, or that the shorter is this rank's block of the longer. Ranks may
	// differ in this, so it changes neither the algorithm nor the messages.
	InPlace bool
}

// A Plan is one rank's part of a collective.
type Plan struct {
	Algorithm Algorithm
	Steps     []Step
	Scratch   int // bytes
}

// Algorithm names an algorithm, as TUTTI_ALGORITHM does.
type Algorithm string

// The direct algorithms. They reduce in rank order, and in their AllReduce each rank sends to every
// other before it needs to hear from any. The engine may replace them with one fused pass.
const (
	OneShot Algorithm = "one-shot"
	TwoShot Algorithm = "two-shot"
)

// The algorithms that scale. docs/internals/algorithms.md describes them all.
const (
	Ring              Algorithm = "ring"
	Tree              Algorithm = "tree"
	RecursiveDoubling Algorithm = "recursive-doubling"
	HalvingDoubling   Algorithm = "halving-doubling"
	Bruck             Algorithm = "bruck"
	Dissemination     Algorithm = "dissemination"
	Chain             Algorithm = "chain"
)

// TwoLevel returns the form of a in which one rank speaks for each host.
func (a Algorithm) TwoLevel() Algorithm { return "two-level-" + a }

// Kind is what a step does.
type Kind uint8

// The kinds of step.
const (
	Send Kind = iota // sends Src to Peer
	Recv             // receives Dst from Peer
	Copy             // copies Src to Dst, which do not overlap and are equally wide
	Fold             // reduces Operands, from left to right, into Dst
)

// A Step moves or reduces Count elements. Count may be zero.
type Step struct {
	Kind   Kind
	Final  bool // a Fold whose result has all contributions: Avg divides here
	Reread bool // a later step reads Dst, so it should stay in the cache
	Peer   int
	After  int
	Count  int
	Dst    Place
	Src    Place

	// Operands has one or more entries, at most one for each peer. A local operand is exactly Dst, or
	// does not overlap it.
	Operands []Operand
}

// Space is one of a rank's three buffers. Broadcast has only Dst.
type Space uint8

// The buffers.
const (
	Src Space = iota
	Dst
	Scratch
)

// A Place is where a run of elements starts.
type Place struct {
	Space  Space
	Wide   bool // the elements have the type Type.Partial(Op), which is wider than Type
	Offset int  // bytes
}

// An Operand is an input of a Fold: the next message from Peer, of which only Wide is given, or, if
// Peer is [Local], memory of this rank.
type Operand struct {
	Peer int
	Place
}

// Local is the Peer of an operand that is not received.
const Local = -1
