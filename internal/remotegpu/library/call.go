package library

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/tutti/tutti/internal/job/wire"
)

// A Call is a function with its arguments.
type Call struct {
	Function *Function
	Args     []Arg
}

// An Arg is an argument. The zero Arg is NULL.
type Arg struct {
	// Word is a number, a GPU's address, or the number of a kept descriptor. For a List, an In, an Out or a Tensor it is 1.
	Word  uint64
	Data  []byte // of an In, or of a Scalar on the host
	Items []Arg  // of a List
	Calls []Call // that build a descriptor which is not kept, or set a handle up; their subjects are zero
}

// MaxRequest is the most bytes of an encoded Call.
const MaxRequest = 3 << 19

const (
	maxCalls = 256 // of one descriptor
	maxDepth = 2   // of descriptors within descriptors
	maxName  = 128
	maxText  = 4 << 10
)

// About returns c with another subject, and with item for each descriptor in its lists.
func (c Call) About(subject, item uint64) Call {
	c.Args = slices.Clone(c.Args)
	c.Args[c.Function.Subject()] = Arg{Word: subject}
	for i, a := range c.Args {
		if p, _, _ := c.Param(i); p.List && p.Kind == Object {
			c.Args[i].Items = slices.Repeat([]Arg{{Word: item}}, len(a.Items))
		}
	}
	return c
}

// Filled returns how many descriptors of its list c has filled, as far as its reply tells.
func (c Call) Filled(r Reply) int {
	for i := range r.Out {
		if p, _, _ := c.Param(i); p.List && p.Filled != 0 && len(r.Out[p.Filled]) == 8 {
			return max(int(binary.NativeEndian.Uint64(r.Out[p.Filled])), 0)
		}
	}
	return 0
}

// An encoder writes calls. For a key it leaves out what does not decide a call's outcome.
type encoder struct {
	out wire.Message
	key bool
}

// Encode returns the request for c.
func (c Call) Encode() []byte {
	e := encoder{out: make([]byte, 0, 512)}
	e.call(c, false)
	return e.out
}

// Key is the same for calls that differ only in their data: in their scalars, and in where equally aligned operands
// lie. The addresses that a question itself takes count in full.
func (c Call) Key() string {
	e := encoder{out: make([]byte, 0, 512), key: true}
	e.call(c, c.Function.Role == Work)
	return string(e.out)
}

// call writes the numbers first, since they say what the other arguments are.
func (e *encoder) call(c Call, vague bool) {
	e.out = e.out.Text(c.Function.Name, maxName)
	for i := range c.Args {
		if p := &c.Function.Params[i]; p.IsNumber() && !(e.key && vague && p.Kind == Double) {
			e.out = e.out.Uint64(c.Args[i].Word)
		}
	}
	for i := range c.Args {
		if !c.Function.Params[i].IsNumber() {
			p, _, _ := c.Param(i) // whoever made the call has checked it
			e.arg(p, &c.Args[i], vague)
		}
	}
}

func (e *encoder) arg(p Param, a *Arg, vague bool) {
	const alignment = 256 // the most that a library asks for
	word, data := a.Word, a.Data
	if e.key && vague && !p.List && (p.Kind == Pointer || p.Kind == Scalar) {
		if data = nil; word != 0 {
			word = (word | alignment) & -(word | alignment)
		}
	}
	switch e.out = e.out.Uint64(word); {
	case p.List:
		p.List = false
		for i := range a.Items {
			e.arg(p, &a.Items[i], vague)
		}
	case p.Kind == In, p.Kind == Scalar:
		e.out = e.out.Bytes(data)
	case p.Kind == Object, p.Kind == Handle:
		e.out = e.out.Int(len(a.Calls))
		for _, c := range a.Calls {
			e.call(c, true)
		}
	}
}

// Decode is the inverse of Encode. Each argument of the call that it returns has the size and the form that its
// function's description demands. They point into request.
func Decode(request []byte) (Call, error) {
	r := wire.NewReader(request)
	c, err := decodeCall(r, 0)
	if err != nil {
		return c, err
	}
	return c, r.End()
}

func decodeCall(r *wire.Reader, depth int) (c Call, err error) {
	name := r.Text(maxName)
	if c.Function = Find(name); c.Function == nil {
		return c, fmt.Errorf("the server does not know the function %q; give it the client's version of tutti", name)
	}
	c.Args = make([]Arg, len(c.Function.Params))
	for i, p := range c.Function.Params {
		if p.IsNumber() {
			if c.Args[i].Word = r.Uint64(); p.Kind == Int && c.Args[i].Word > math.MaxUint32 {
				r.Fail()
			}
		}
	}
	for i := range c.Args {
		if c.Function.Params[i].IsNumber() {
			continue
		}
		p, count, err := c.Param(i)
		if err == nil {
			c.Args[i], err = decodeArg(r, p, count, depth)
		}
		if err != nil {
			return c, err
		}
	}
	return c, r.Err()
}

func decodeArg(r *wire.Reader, p Param, count int, depth int) (a Arg, err error) {
	switch a.Word = r.Uint64(); {
	case p.List:
		p.List = false
		for i := 0; i < count && a.Word != 0 && err == nil; i++ {
			var item Arg
			item, err = decodeArg(r, p, 1, maxDepth)
			a.Items = append(a.Items, item)
		}
	case p.Kind == In:
		if a.Data = r.Bytes(maxData); a.Word != 0 && len(a.Data) != count*p.Size {
			return a, fmt.Errorf("an array of %d bytes is given %d", count*p.Size, len(a.Data))
		}
	case p.Kind == Scalar:
		a.Data = r.Bytes(ScalarBytes)
	case p.Kind == Object, p.Kind == Handle:
		n := r.Count(maxCalls)
		if n > 0 && (depth == maxDepth || a.Word != 0) {
			return a, errors.New("a descriptor that is not kept cannot be part of another")
		}
		for i := range n {
			c, err := decodeCall(r, depth+1)
			if err != nil {
				return a, err
			} else if !c.Function.builds(p.Type, i == 0 && p.Kind == Object) {
				return a, fmt.Errorf("%s does not build a %s", c.Function.Name, p.Type.Name)
			}
			a.Calls = append(a.Calls, c)
		}
	}
	if err != nil {
		return a, err
	}
	return a, r.Err()
}

// builds reports whether f can be the first, or a later, of the calls that build a t.
func (f *Function) builds(t *Type, first bool) bool {
	switch f.Role {
	case Work:
		return !first && f.Of != "" && f.Params[0].Type == t
	case Create, Set, SetAttribute, Finalize:
		return first == (f.Role == Create) && f.Params[f.Subject()].Type == t
	}
	return false
}

// A Reply is what a call has returned.
type Reply struct {
	Result  uint64   // a status, or the number of a Value
	Failure string   // describes a status other than success
	Out     [][]byte // what was written, for each argument
}

// Encode returns r as bytes.
func (r Reply) Encode() []byte {
	m := wire.Message(nil).Uint64(r.Result).Text(r.Failure, maxText).Int(len(r.Out))
	for _, data := range r.Out {
		m = m.Bytes(data)
	}
	return m
}

// DecodeReply is the inverse of Encode, for a reply to c. No argument is given more than it has room for.
func (c Call) DecodeReply(b []byte) (Reply, error) {
	r := wire.NewReader(b)
	reply := Reply{Result: r.Uint64(), Failure: r.Text(maxText)}
	for i := range r.Count(len(c.Args)) {
		room := 0
		if p, count, _ := c.Param(i); p.Kind == Out {
			room = count * p.Size
		} else if p.Kind == Tensor {
			room = maxText
		}
		reply.Out = append(reply.Out, r.Bytes(room))
	}
	return reply, r.End()
}
