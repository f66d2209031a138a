// Package library describes the functions of NVIDIA's libraries that a GPU server calls for its clients.
//
// Each function is described once, in the table of its library. The client reads a program's arguments by that
// description, the server checks them and makes the call by it, and the C entry points are generated from it.
//
// Most descriptors live only in the client, as the list of calls that built them. A call that takes one carries that
// list, and the server builds the descriptor for the length of the call. So a request stands alone: it can wait in a
// stream or a graph while the program changes the descriptor, and equal questions have equal bytes. Only descriptors
// that are costly to build are kept on the server, under numbers that the client gives them.
package library

import "fmt"

// A Library is a shared library on the server.
type Library struct {
	Name, File string
	Package    string   // of PyPI, which has it
	Needs      *Library // is loaded before it
	LastError  string   // a function (char *, size_t) that explains the thread's latest failure
	Noted      bool     // see Function.Noted
	Functions  []*Function
}

// A Type is a kind of handle or descriptor.
type Type struct {
	Name string // in C
	// The functions with which the server manages one.
	Create, SetStream, Destroy string
	// Settings are the functions that take one number, which is zero in a new handle.
	Settings []string
	// Kept reports whether the descriptor that a call makes is kept on the server. If it is nil, none is.
	Kept func(create Call) bool
}

// IsHandle reports whether t is a library's handle, which has a stream.
func (t *Type) IsHandle() bool { return t.SetStream != "" }

// A Role says what a function does, and so where and when it runs.
type Role uint8

// The first parameter of all roles from Destroy to Inspect is the handle or descriptor that they concern.
const (
	Create       Role = iota
	Destroy           // ends a handle or a descriptor
	Set               // replaces what an earlier call of the function has set
	SetAttribute      // does so for the attribute in its second parameter
	Get               // returns the number that the function Of has set in a handle
	SetStream         // also undoes the function Of
	GetStream         // returns what SetStream has set
	Finalize          // ends the setting of attributes, and may fail
	Inspect           // reads a descriptor
	Query             // has an answer that depends only on its arguments
	Value             // is a Query that returns a number, and no status
	Work              // queues work on a stream; with Of, it also sets its first parameter as that function does
)

// A Function is an entry point of a library.
type Function struct {
	Name    string
	Role    Role
	Params  []Param
	Of      string
	Library *Library
}

// A Kind says how an argument travels.
type Kind uint8

const (
	Int     Kind = iota // of 32 bits
	Long                // of 64 bits
	Float               // as its bits
	Double              // likewise
	Handle              // stands for the server's own handle, with the client's settings
	Stream              // stands for the stream of the request
	Pointer             // to GPU memory
	Scalar              // points to GPU memory, or to a number on the host
	Object              // a descriptor
	Created             // points to the place for a new handle or descriptor
	In                  // points to host memory that the function reads
	Out                 // points to host memory that it writes
	Tensor              // a descriptor of cuDNN's that it writes; see DescribeTensor
)

// A Param describes a parameter. Count and Filled are indexes of other parameters, or zero.
type Param struct {
	Kind   Kind
	Type   *Type // of a Handle, an Object, a Created or a Tensor
	List   bool  // it points to a host array of its Kind
	Size   int   // bytes of an element of In or Out
	Count  int   // has the number of elements; if zero there is one
	Fewer  int   // is taken from that number
	Filled int   // is told how many elements were written

	// Vary returns the description of a parameter whose meaning depends on the call's numbers.
	Vary func(args []Arg) (Param, error)
}

// IsNumber reports whether the argument is passed as it is.
func (p *Param) IsNumber() bool { return p.Kind <= Double && p.Vary == nil }

// Limits on an argument.
const (
	ScalarBytes = 16 // the largest is a complex double
	maxData     = 1 << 20
	maxItems    = 1 << 14
)

// Param returns the description of argument i, and how many elements it has unless it is NULL. It looks only at the
// numbers among c's arguments.
func (c Call) Param(i int) (p Param, count int, err error) {
	if p = c.Function.Params[i]; p.Vary != nil {
		if p, err = p.Vary(c.Args); err != nil {
			return p, 0, fmt.Errorf("argument %d: %w", i+1, err)
		}
	}
	if p.Count == 0 {
		return p, 1, nil
	}
	n := int64(c.Args[p.Count].Word)
	if c.Function.Params[p.Count].Kind == Int {
		n = int64(int32(n))
	}
	limit := int64(maxItems)
	if !p.List {
		limit = maxData / int64(p.Size)
	}
	if n > limit {
		return p, 0, fmt.Errorf("argument %d has %d elements; the limit is %d", i+1, n, limit)
	}
	return p, int(max(n, int64(p.Fewer))) - p.Fewer, nil // the library judges a negative count
}

// Noted reports whether a stand-in only notes a call of f, which is then made before the library's next other call.
// That is for a library which keeps no descriptors on the server, and whose setters take no more than a few numbers.
func (f *Function) Noted() bool {
	switch f.Role {
	case Create, Destroy:
		return f.Library.Noted && !f.Params[f.Subject()].Type.IsHandle()
	case Set, SetAttribute, SetStream:
		return f.Library.Noted
	}
	return false
}

// Subject returns the index of the handle or descriptor that a function makes or concerns.
func (f *Function) Subject() int {
	for i, p := range f.Params {
		if p.Kind == Created {
			return i
		}
	}
	return 0
}

// Libraries lists all that are described.
var Libraries = []*Library{driver, blasLt, blas, dnn}

var byName = func() map[string]*Function {
	all := map[string]*Function{}
	for _, l := range Libraries {
		for _, f := range l.Functions {
			f.Library, all[f.Name] = l, f
		}
	}
	return all
}()

// Find returns the function of that name, or nil.
func Find(name string) *Function { return byName[name] }

// The words of the tables.
var (
	i32    = Param{Kind: Int}
	i64    = Param{Kind: Long}
	f32    = Param{Kind: Float}
	f64    = Param{Kind: Double}
	ptr    = Param{Kind: Pointer}
	scalar = Param{Kind: Scalar}
	stream = Param{Kind: Stream}
)

func fn(name string, role Role, params ...Param) *Function {
	return &Function{Name: name, Role: role, Params: params}
}

func (f *Function) of(name string) *Function {
	f.Of = name
	return f
}

func handle(t *Type) Param  { return Param{Kind: Handle, Type: t} }
func object(t *Type) Param  { return Param{Kind: Object, Type: t} }
func created(t *Type) Param { return Param{Kind: Created, Type: t} }
func in(size int) Param     { return Param{Kind: In, Size: size} }
func out(size int) Param    { return Param{Kind: Out, Size: size} }

func (p Param) times(count int) Param {
	p.Count = count
	return p
}

func (p Param) filled(by int) Param {
	p.Filled = by
	return p
}
