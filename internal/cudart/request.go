//go:build linux

package cudart

import (
	"os"
	"runtime/debug"
	"slices"

	"github.com/tutti/tutti/internal/remotegpu/library"
)

// A request is a program's call of a library, and what reading its arguments has found.
type request struct {
	thread *Thread
	words  []uintptr
	noted  bool // it comes from a journal

	on     *device
	stream uintptr
	kept   []*descriptor
}

// device returns the GPU of the call's handle or descriptors, or else the thread's.
func (r *request) device() (_ *device, err error) {
	if r.on == nil {
		r.on, err = r.thread.device()
		return r.on, err
	}
	return r.on, r.on.gpu.Err()
}

const noSubject = -1

// read copies the arguments out of the program's memory, but for the subject.
func (r *request) read(f *library.Function, subject int) (library.Call, error) {
	c := library.Call{Function: f, Args: make([]library.Arg, len(f.Params))}
	for i := range f.Params {
		if p := &f.Params[i]; p.IsNumber() {
			if c.Args[i].Word = uint64(r.words[i]); p.Kind == library.Int || p.Kind == library.Float {
				c.Args[i].Word = uint64(uint32(r.words[i]))
			}
		}
	}
	for i, word := range r.words {
		if i == subject || f.Params[i].IsNumber() {
			continue
		}
		p, count, err := c.Param(i)
		if err != nil {
			return c, notSupported.errorf("%w", err)
		} else if c.Args[i], err = r.readArg(f, p, count, word); err != nil {
			return c, code(Code(err)).errorf("argument %d: %w", i+1, err)
		}
	}
	return c, nil
}

func (r *request) readArg(f *library.Function, p library.Param, count int, word uintptr) (a library.Arg, err error) {
	switch {
	case p.Kind == library.Stream:
		r.stream = word
	case word == 0 && (p.Kind != library.Handle || p.List):
	case p.List:
		a.Word, a.Items, p.List = 1, make([]library.Arg, count), false
		for i, item := range list[uintptr](word, count) {
			if a.Items[i], err = r.readArg(f, p, 1, item); err != nil {
				return a, err
			} else if len(a.Items[i].Calls) > 0 {
				return a, notSupported.errorf("on a remote GPU, this descriptor cannot be part of another")
			}
		}
	case p.Kind == library.In:
		a.Word, a.Data = 1, slices.Clone(list[byte](word, count*p.Size))
	case p.Kind == library.Out, p.Kind == library.Tensor:
		a.Word = 1
	case p.Kind == library.Pointer && r.noted: // it may have been freed since; the server checks it when it is used
		a.Word = uint64(word)
	case p.Kind == library.Pointer, p.Kind == library.Scalar:
		return readPointer(word, p.Kind == library.Scalar)
	default:
		return r.readDescriptor(f, p, word)
	}
	return a, nil
}

func (r *request) readDescriptor(f *library.Function, p library.Param, handle uintptr) (a library.Arg, err error) {
	o, err := findDescriptor(handle, p.Type)
	switch {
	case err != nil:
		return a, err
	case o.failure != nil:
		return a, o.failure
	case o.kept:
		a.Word, r.kept = uint64(o.id), append(r.kept, o)
	case !o.kind.IsHandle():
		a.Calls = o.calls
	default:
		r.on, r.stream = o.device, o.stream
		if library.Find(o.kind.Create).Library == f.Library { // cuBLASLt has no use for the settings of cuBLAS
			a.Calls = o.calls
		}
	}
	return a, nil
}

// readPointer goes by where an address lies, which in a correct program agrees with the library's pointer mode.
func readPointer(addr uintptr, mayBeOnHost bool) (a library.Arg, err error) {
	d, _ := owner(addr)
	if d == nil {
		d, _ = owner(addr - 1) // an empty operand may lie at the end
	}
	switch {
	case d != nil:
		a.Word = uint64(addr)
	case findPinned(addr) != nil:
		err = notSupported.errorf("a remote GPU's libraries cannot use pinned host memory, as at %#x", addr)
	case !mayBeOnHost:
		err = notSupported.errorf("%#x is not GPU memory, which it must be on a remote GPU", addr)
	default:
		a.Data, err = readScalar(addr)
	}
	return a, err
}

// readScalar copies enough for a number of any type. The number lies within one page, or is complex and has a part in the next.
func readScalar(addr uintptr) (data []byte, err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if recover() != nil && data == nil {
			err = invalidValue.errorf("%#x is neither GPU memory nor the host's", addr)
		}
	}()
	page := uintptr(os.Getpagesize())
	data = slices.Clone(list[byte](addr, int(min(library.ScalarBytes, page-addr%page))))
	return slices.Clone(list[byte](addr, library.ScalarBytes)), nil
}
