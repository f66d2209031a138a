package comm

import (
	"fmt"
	"math/bits"
	"strings"

	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/p2p"
	"github.com/tutti/tutti/internal/plan"
)

// callKind is a plan.Operation, or one of the calls below.
type callKind uint8

const (
	callMessage callKind = iota + 32
	callMany
	callBytes
	callSplit
	callGrow
)

var callNames = map[callKind]string{callMessage: "a message", callMany: "AllReduceMany", callBytes: "BroadcastBytes", callSplit: "Split", callGrow: "Grow"}

// A signature is the arguments on which all ranks must agree. Each header carries it whole, so the rank that finds a
// difference can say what both sides called. It is two words, which stay in registers.
type signature struct {
	count uint64
	form  uint64 // from the bottom: 32 bits of the root or of a digest of counts, then the kind, type, reduction and flags
}

const (
	kindShift = 32
	typeShift = 40
	opShift   = 48
)

type flag uint64

const (
	flagListed   flag = 1 << (56 + iota) // all ranks give one list of counts, whose total is count
	flagPairwise                         // only the two ends of a message know its count
	flagDevice
)

func named(kind callKind) signature { return signature{form: uint64(kind) << kindShift} }

func (s signature) with(f flag) signature         { return signature{s.count, s.form | uint64(f)} }
func (s signature) reducing(op elem.Op) signature { return s.with(flag(op) << opShift) }
func (s signature) rooted(root int) signature     { return s.with(flag(uint32(root))) }

// sized adds the elements. An empty buffer need not have a type.
func (s signature) sized(count int, t elem.Type) signature {
	if count == 0 {
		return s
	}
	return signature{uint64(count), s.form | uint64(t)<<typeShift}
}

// listing adds the elements of a list of lengths.
func (s signature) listing(counts []int, t elem.Type) signature {
	total, digest := 0, uint64(len(counts))
	for _, n := range counts {
		total, digest = total+n, mix(digest, uint64(n))
	}
	return s.with(flagListed).rooted(int(digest)).sized(total, t)
}

func (s signature) has(f flag) bool { return s.form&uint64(f) != 0 }
func (s signature) root() uint32    { return uint32(s.form) }
func (s signature) kind() callKind  { return callKind(s.form >> kindShift) }
func (s signature) typ() elem.Type  { return elem.Type(s.form >> typeShift) }
func (s signature) op() elem.Op     { return elem.Op(s.form >> opShift) }

// common returns the part of a message's signature that all ranks share.
func (s signature) common() signature {
	if s.has(flagPairwise) {
		return signature{0, s.form &^ (0xff << typeShift)}
	}
	return s
}

func (s signature) wire() p2p.Signature       { return p2p.Signature{Count: s.count, Form: s.form} }
func signatureFrom(w p2p.Signature) signature { return signature{w.Count, w.Form} }

// mix hashes two words into one.
func mix(a, b uint64) uint64 {
	hi, lo := bits.Mul64(a^0x9e3779b97f4a7c15, 0xbf58476d1ce4e5b9)
	hi, lo = bits.Mul64(hi^lo^b, 0x94d049bb133111eb)
	return hi ^ lo
}

// name returns the name of the method that was called.
func (s signature) name() string {
	if name, ok := callNames[s.kind()]; ok {
		return name
	}
	return operationName(plan.Operation(s.kind()), s.has(flagListed|flagPairwise))
}

func operationName(o plan.Operation, uneven bool) string {
	if uneven {
		return o.String() + "V"
	}
	return o.String()
}

func (s signature) elements() string {
	if s.count == 0 {
		return "no elements"
	}
	return fmt.Sprintf("%v x %d", s.typ(), s.count)
}

// String reads like AllReduce(float32 x 1024, Sum).
func (s signature) String() string {
	var args []string
	kind := s.kind()
	switch {
	case kind == callMessage && s.has(flagDevice):
		return s.elements() + " on a GPU"
	case kind == callMessage:
		return s.elements()
	case kind == callKind(plan.Barrier) || kind > callMany:
	case s.has(flagListed):
		args = append(args, fmt.Sprintf("%s in parts whose lengths hash to %08x", s.elements(), s.root()))
	case !s.has(flagPairwise):
		args = append(args, s.elements())
	case s.count > 0:
		args = append(args, s.elements()+" between these two")
	}
	if s.op() != 0 {
		args = append(args, s.op().String())
	}
	if plan.Operation(kind).Rooted() || kind == callBytes {
		args = append(args, fmt.Sprintf("root %d", s.root()))
	}
	if s.has(flagDevice) {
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

func (h *history) add(s signature) (digest uint32) {
	digest = uint32((uint64(h.latest().digest) ^ mix(s.count, s.form)) * 0x9e3779b97f4a7c15 >> 32)
	h.calls++
	r := h.latest()
	r.sig, r.digest = s, digest
	return digest
}

// at returns the call with a number, or nil if it has not begun or is forgotten.
func (h *history) at(number uint64) *record {
	if number == 0 || number > h.calls || h.calls-number >= uint64(len(h.records))-1 {
		return nil
	}
	return &h.records[number%uint64(len(h.records))]
}
