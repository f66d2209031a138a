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
	calls  []library.Call // of a kept one, only the first
	device *device        // of a handle, or a kept descriptor
	stream uintptr        // of a handle

	kept     bool
	failure  error // of a call that was only noted
	captured bool  // a graph may hold it
	contents *sibling
	spares   []*descriptor // made for its contents' answers, and destroyed with it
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
	if r.noted {
		o.id, o.calls = r.words[subject], append(make([]library.Call, 0, 6), c)
		state.descriptors[o.id] = o
		return nil
	}
	o.id = state.descriptors.add(o)
	switch {
	case o.kind.Kept != nil && o.kind.Kept(c):
		err = r.keep(o, c)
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

// keep has the server make o.
func (r *request) keep(o *descriptor, create library.Call) error {
	err := r.tell(create.About(uint64(o.id), 0))
	o.kept, o.calls, o.device = true, []library.Call{create}, r.on
	return err
}

// apply makes a call that concerns o.
func (r *request) apply(f *library.Function, o *descriptor) (reply library.Reply, err error) {
	isOf := func(c library.Call) bool { return c.Function.Name == f.Of }
	switch f.Role {
	case library.Destroy:
		o.destroy()
		return reply, nil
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
	case f.Role == library.Inspect && o.kept:
		return r.inspect(o, c)
	}
	if o.contents = nil; f.Role == library.Finalize || f.Role == library.Inspect {
		return r.ask(c)
	}
	return reply, r.tell(c)
}

// set adds a call, in place of the one that it overrides.
func (o *descriptor) set(c library.Call) {
	for i := range c.Args { // another descriptor is taken as it is now
		if calls := c.Args[i].Calls; calls != nil {
			c.Args[i].Calls = slices.Clone(calls)
		}
	}
	o.calls = append(slices.DeleteFunc(o.calls, func(old library.Call) bool {
		return old.Function == c.Function && (c.Function.Role != library.SetAttribute || old.Args[1].Word == c.Args[1].Word)
	}), c)
}

// initialize makes a call that sets a descriptor, and does work only if it is given GPU memory.
func (r *request) initialize(c library.Call) error {
	o, err := findDescriptor(r.words[0], c.Function.Params[0].Type)
	if err != nil {
		return err
	}
	setting := c.About(0, 0)
	for i, p := range c.Function.Params {
		if p.Kind == library.Pointer && c.Args[i].Word != 0 {
			setting.Function = library.Find(c.Function.Of)
		}
	}
	if setting.Function != c.Function {
		err = r.queue(c)
	}
	if err == nil {
		o.set(setting)
	}
	return err
}

// describeTensor gives a descriptor, unless it is NULL, the setting that has come in a reply.
func describeTensor(handle uintptr, kind *library.Type, setting []byte) error {
	if handle == 0 {
		return nil
	}
	o, err := findDescriptor(handle, kind)
	if err != nil {
		return err
	} else if o.calls = o.calls[:1:1]; len(setting) == 0 {
		return nil
	}
	c, err := library.Decode(setting)
	if err == nil {
		o.set(c)
	}
	return err
}

func (o *descriptor) destroy() {
	if delete(state.descriptors, o.id); !o.kept {
		return
	}
	for _, spare := range o.spares {
		spare.destroy()
	}
	o.contents, o.spares = nil, nil
	gpu, request := o.device.gpu, library.Call{Function: library.Find(o.kind.Destroy), Args: []library.Arg{{Word: uint64(o.id)}}}.Encode()
	destroy := func(request []byte) { _ = gpu.TellLibrary(request) } // it fails only when the server has dropped all
	if o.captured {
		runtime.AddCleanup(o, destroy, request)
	} else {
		destroy(request)
	}
}
