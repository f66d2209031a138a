package engine

import (
	"fmt"
	"math/bits"
	"strings"

	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/plan"
)

// callKind is a plan.Operation, or one of the calls below.
type callKind uint8

const (
	callMessage callKind = iota + 32
	callMany
	callBytes
	callSplit
	callClose
)

var callNames = map[callKind]string{
	callMessage: "a message", callMany: "AllReduceMany", callBytes: "BroadcastBytes", callSplit: "Split", callClose: "Close",
}

// A signature is the arguments on which all ranks must agree. Each header carries it whole, so the
// rank that finds a difference can say what both sides called.
type signature struct {
	count int64
	root  int32 // or a digest of a list of counts
	kind  callKind
	typ   elem.Type // zero where count is: an empty buffer need not have a type
	op    elem.Op
	flags uint8
}

const (
	flagListed   = 1 << iota // all ranks give one list of counts, whose total is count
	flagPairwise             // only the two ends of a message know its count
	flagDevice
)

func signatureOf(r *plan.Request) signature {
	s := signature{kind: callKind(r.Operation), op: r.Op, root: int32(r.Root)}
	switch {
	case !r.Uneven:
		return s.sized(r.Count, r.Type)
	case r.Operation == plan.AllGather || r.Operation == plan.ReduceScatter:
		return s.listing(r.Counts, r.Type)
	}
	s.flags = flagPairwise
	return s
}

func (s signature) sized(count int, t elem.Type) signature {
	if count > 0 {
		s.count, s.typ = int64(count), t
	}
	return s
}

func (s signature) listing(counts []int, t elem.Type) signature {
	total, digest := 0, uint64(len(counts))
	for _, n := range counts {
		total, digest = total+n, mix(digest, uint64(n))
	}
	s.flags, s.root = flagListed, int32(digest)
	return s.sized(total, t)
}

// common returns the part of a message's signature that all ranks share.
func (s signature) common() signature {
	if s.flags&flagPairwise != 0 {
		s.count, s.typ = 0, 0
	}
	return s
}

// words packs s, for digests and for control messages.
func (s signature) words() [2]uint64 {
	rest := uint64(uint32(s.root)) | uint64(s.kind)<<32 | uint64(s.typ)<<40 | uint64(s.op)<<48 | uint64(s.flags)<<56
	return [2]uint64{uint64(s.count), rest}
}

func (s signature) hash() uint64 {
	w := s.words()
	return mix(w[0], w[1])
}

func signatureFrom(w [2]uint64) signature {
	return signature{int64(w[0]), int32(w[1]), callKind(w[1] >> 32), elem.Type(w[1] >> 40), elem.Op(w[1] >> 48), uint8(w[1] >> 56)}
}

// mix hashes two words into one.
func mix(a, b uint64) uint64 {
	hi, lo := bits.Mul64(a^0x9e3779b97f4a7c15, 0xbf58476d1ce4e5b9)
	hi, lo = bits.Mul64(hi^lo^b, 0x94d049bb133111eb)
	return hi ^ lo
}

// name returns the name of the method that was called.
func (s signature) name() string {
	if name, ok := callNames[s.kind]; ok {
		return name
	}
	if s.flags&(flagListed|flagPairwise) != 0 {
		return plan.Operation(s.kind).String() + "V"
	}
	return plan.Operation(s.kind).String()
}

func (s signature) elements() string {
	if s.count == 0 {
		return "no elements"
	}
	return fmt.Sprintf("%v x %d", s.typ, s.count)
}

// String reads like AllReduce(float32 x 1024, Sum).
func (s signature) String() string {
	var args []string
	switch {
	case s.kind == callMessage && s.flags&flagDevice != 0:
		return s.elements() + " on a GPU"
	case s.kind == callMessage:
		return s.elements()
	case s.kind == callKind(plan.Barrier) || s.kind > callMany:
	case s.flags&flagListed != 0:
		args = append(args, fmt.Sprintf("%s in parts whose lengths hash to %08x", s.elements(), uint32(s.root)))
	case s.flags&flagPairwise == 0:
		args = append(args, s.elements())
	case s.count > 0:
		args = append(args, s.elements()+" between these two")
	}
	if s.op != 0 {
		args = append(args, s.op.String())
	}
	switch s.kind {
	case callKind(plan.Broadcast), callKind(plan.Reduce), callKind(plan.Gather), callKind(plan.Scatter), callBytes:
		args = append(args, fmt.Sprintf("root %d", s.root))
	}
	if s.flags&flagDevice != 0 {
		args = append(args, "on a GPU")
	}
	return s.name() + "(" + strings.Join(args, ", ") + ")"
}

// history is the latest collective calls of a communicator.
type history struct {
	calls   uint64 // how many have begun; the first has number 1
	records [32]record
}

type record struct {
	sig    signature
	digest uint32 // of this call and all before it
}

func (h *history) latest() *record { return &h.records[h.calls%uint64(len(h.records))] }

// add appends a call, given its signature's hash.
func (h *history) add(s *signature, hash uint64) {
	digest := (uint64(h.latest().digest) ^ hash) * 0x9e3779b97f4a7c15 >> 32
	h.calls++
	r := h.latest()
	r.sig, r.digest = *s, uint32(digest)
}

// at returns the call with a number, or nil if it has not begun or is forgotten.
func (h *history) at(number uint64) *record {
	if number == 0 || number > h.calls || h.calls-number >= uint64(len(h.records))-1 {
		return nil
	}
	return &h.records[number%uint64(len(h.records))]
}
