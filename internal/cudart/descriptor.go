//go:build linux

package cudart

import (
	"runtime"
	"slices"

	"github.com/tutti/tutti/internal/remotegpu/library"
)

// A descriptor is one of a library's, or its handle. Unless the server keeps it, it is no more than its calls.
type descriptor struct {
	kind   *library.Type
	id     uintptr
	calls  []library.Call
	device *device // of a handle, or a kept descriptor
	stream uintptr // of a handle

	kept     bool
	captured bool // a graph may hold it
}

func findDescriptor(handle uintptr, kind *library.Type) (*descriptor, error) {
	o := state.descriptors[handle]
	if o == nil || o.kind != kind {
		return nil, invalidHandle.errorf("%#x is no %s, or has been destroyed", handle, kind.Name)
	}
	return o, nil
}

func (r *request) create(f *library.Function) error {
	subject := f.Subject()
	if r.words[subject] == 0 {
		return errNoPlace
	}
	c, err := r.read(f, subject)
	if err != nil {
		return err
	}
	o := &descriptor{kind: f.Params[subject].Type}
	o.id = state.descriptors.add(o)
	switch o.kept = o.kind.Kept != nil && o.kind.Kept(c); {
	case o.kept:
		c.Args[subject].Word = uint64(o.id)
		err = r.tell(c)
	case o.kind.IsHandle():
		for _, name := range o.kind.Settings {
			o.calls = append(o.calls, library.Call{Function: library.Find(name), Args: make([]library.Arg, 2)})
		}
		_, err = r.ask(c) // which shows whether the server has the library
	default:
		o.calls = []library.Call{c}
	}
	if o.device = r.on; err != nil {
		delete(state.descriptors, o.id)
		return err
	}
	*at[uintptr](r.words[subject]) = o.id
	return nil
}

// apply makes a call that concerns o.
func (r *request) apply(f *library.Function, o *descriptor) (reply library.Reply, err error) {
	isOf := func(c library.Call) bool { return c.Function.Name == f.Of }
	switch f.Role {
	case library.Destroy:
		return reply, o.destroy(f)
	case library.SetStream:
		o.stream, o.calls = r.words[1], slices.DeleteFunc(o.calls, isOf)
		return reply, nil
	case library.Get, library.GetStream:
		if r.words[1] == 0 {
			return reply, errNoPlace
		} else if f.Role == library.GetStream {
			*at[uintptr](r.words[1]) = o.stream
		} else {
			*at[uint32](r.words[1]) = uint32(o.calls[slices.IndexFunc(o.calls, isOf)].Args[1].Word)
		}
		return reply, nil
	}
	local, subject := !o.kept && f.Role != library.Inspect, noSubject
	if local {
		subject = 0
	}
	c, err := r.read(f, subject)
	switch {
	case err != nil:
		return reply, err
	case local && len(r.kept) > 0:
		return reply, notSupported.errorf("on a remote GPU, this descriptor cannot hold others")
	case local:
		o.set(c)
		return reply, nil
	case f.Role == library.Finalize, f.Role == library.Inspect:
		return r.ask(c)
	}
	return reply, r.tell(c)
}

// set adds a call, in place of the one that it overrides.
func (o *descriptor) set(c library.Call) {
	o.calls = append(slices.DeleteFunc(o.calls, func(old library.Call) bool {
		return old.Function == c.Function && (c.Function.Role != library.SetAttribute || old.Args[1].Word == c.Args[1].Word)
	}), c)
}

func (o *descriptor) destroy(f *library.Function) error {
	delete(state.descriptors, o.id)
	if !o.kept {
		return nil
	}
	gpu, request := o.device.gpu, library.Call{Function: f, Args: []library.Arg{{Word: uint64(o.id)}}}.Encode()
	destroy := func(request []byte) { _ = gpu.TellLibrary(request) } // it fails only when the server has dropped all
	if o.captured {
		runtime.AddCleanup(o, destroy, request)
	} else {
		destroy(request)
	}
	return nil
}
