package libhost

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"runtime"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/remotegpu/library"
)

// A run is a job while it is carried out, with the memory and the descriptors that it has made.
type run struct {
	*Job
	handles *Handles
	blocks  [][]byte
	free    []byte // of the last block
	scalars bool   // some lie in the blocks
	built   []descriptor
}

// A failure is a status other than success.
type failure struct {
	status uint64
	text   string
}

func (f failure) Error() string { return f.text }

// Run makes the job's call. What the library refuses is in the reply; an error is the server's own.
func (j *Job) Run(h *Handles) (reply library.Reply, err error) {
	r := &run{Job: j, handles: h}
	if failed := h.Device.Enter(func() {
		reply, err = r.carryOut()
		for i := len(r.built) - 1; i >= 0; i-- {
			h.Device.destroy(r.built[i].kind, r.built[i].addr)
		}
	}); failed != nil {
		err = failed
	}
	runtime.KeepAlive(r)
	for _, d := range j.held {
		j.session.release(d)
	}
	if f, ok := errors.AsType[failure](err); ok {
		return library.Reply{Result: f.status, Failure: f.text}, nil
	}
	return reply, err
}

func (r *run) carryOut() (reply library.Reply, err error) {
	c, s := r.Job.call, r.session
	f := c.Function
	switch f.Role {
	case library.Work, library.Query, library.Value:
		return r.call(c, 0)
	}
	t, id := f.Params[f.Subject()].Type, c.Args[f.Subject()].Word
	d := r.held[id]
	switch {
	case f.Role == library.Create && t.IsHandle():
		_, err = r.handle(t, nil)
	case f.Role == library.Create:
		d = &descriptor{kind: t, device: r.handles.Device}
		d.addr, d.failure = r.create(c)
		s.add(id, d)
	case f.Role == library.Destroy:
		delete(s.named, id)
		s.release(d)
	case f.Role == library.Inspect:
		reply, err = r.call(c, 0)
		for _, filled := range r.held {
			if d != nil {
				s.link(filled, d)
			}
		}
	default:
		reply, err = r.call(c, 0)
		for _, source := range r.held {
			s.link(d, source)
		}
		if r.scalars {
			d.scalars = append(d.scalars, r.blocks...)
		}
		if f.Role != library.Finalize { // nobody waits
			d.failure, err = cmp.Or(d.failure, err), nil
		}
	}
	return reply, err
}

func address(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }
func word(b []byte) uintptr    { return uintptr(binary.NativeEndian.Uint64(b)) }

// memory returns n zero bytes that stay in place during the run. They are aligned for any type, and followed by room
// for the largest scalar.
func (r *run) memory(n int) []byte {
	const alignment = 128
	size := (n + library.ScalarBytes + alignment - 1) &^ (alignment - 1)
	if len(r.free) < size {
		block := make([]byte, max(size, 15*alignment)+alignment)
		r.blocks, r.free = append(r.blocks, block), block[-address(block)%alignment:]
	}
	b := r.free[:n]
	r.free = r.free[size:]
	return b
}

// status calls a function that returns a status.
func (r *run) status(f *library.Function, words []uintptr, doubles []float64) error {
	loader := r.handles.Device.Loader
	function, err := loader.symbol(f.Library, f.Name)
	if err != nil {
		return err
	}
	status := uint32(callC(function, words, doubles))
	if status == 0 {
		return nil
	}
	text := fmt.Sprintf("%s has returned status %d", f.Name, status)
	if f.Library.LastError != "" {
		if explain, err := loader.symbol(f.Library, f.Library.LastError); err == nil {
			reason := r.memory(1024)
			callC(explain, []uintptr{address(reason), uintptr(len(reason))}, nil)
			if reason[0] != 0 {
				text += ": " + unix.ByteSliceToString(reason)
			}
		}
	}
	return failure{uint64(status), text}
}

// create makes a call that makes a descriptor.
func (r *run) create(c library.Call) (uintptr, error) {
	place := r.memory(8)
	if _, err := r.call(c, address(place)); err != nil {
		return 0, err
	}
	return word(place), nil
}

// build makes a descriptor for the length of the run.
func (r *run) build(t *library.Type, calls []library.Call) (uintptr, error) {
	addr, err := r.create(calls[0])
	if err == nil {
		r.built = append(r.built, descriptor{kind: t, addr: addr})
	}
	for i := 1; i < len(calls) && err == nil; i++ {
		_, err = r.call(calls[i], addr)
	}
	return addr, err
}

// call makes a call. A subject other than zero takes the place of its own.
func (r *run) call(c library.Call, subject uintptr) (reply library.Reply, err error) {
	f := c.Function
	if f.Role == library.Value {
		function, err := r.handles.Device.Loader.symbol(f.Library, f.Name)
		if err == nil {
			reply.Result = uint64(callC(function, nil, nil))
		}
		return reply, err
	}
	words, doubles := make([]uintptr, 0, len(c.Args)), []float64(nil)
	var lists [][2][]byte // each, and a copy
	tensors := map[int]uintptr{}
	for i, a := range c.Args {
		var w uintptr
		switch p, count, _ := c.Param(i); {
		case subject != 0 && i == f.Subject():
			w = subject
		case p.Kind == library.Double, p.Kind == library.Float: // a float lies in the low half of its register
			doubles = append(doubles, math.Float64frombits(a.Word))
			continue
		case p.Kind == library.Out && (a.Word != 0 || isCount(c, i)): // which is needed even if the program wants none
			if reply.Out == nil {
				reply.Out = make([][]byte, len(c.Args))
			}
			reply.Out[i] = r.memory(count * p.Size)
			w = address(reply.Out[i][:1])
		case p.Kind == library.Tensor && a.Word != 0:
			if w, err = r.build(p.Type, []library.Call{{Function: library.Find(p.Type.Create), Args: make([]library.Arg, 1)}}); err != nil {
				return reply, err
			}
			tensors[i] = w
		case p.List && a.Word != 0:
			list := r.memory(8 * count)
			for k, item := range a.Items {
				if w, err = r.value(p, item); err != nil {
					return reply, err
				}
				binary.NativeEndian.PutUint64(list[8*k:], uint64(w))
			}
			w, lists = address(list[:1]), append(lists, [2][]byte{list, slices.Clone(list)})
		case !p.List:
			if w, err = r.value(p, a); err != nil {
				return reply, err
			}
		}
		words = append(words, w)
	}
	eachFilled(c, reply.Out, func(_, by int, _ int) { copy(reply.Out[by], bytes.Repeat([]byte{0xff}, 8)) })
	if err := r.status(f, words, doubles); err != nil {
		return reply, err
	}
	for _, list := range lists {
		if !bytes.Equal(list[0], list[1]) {
			return reply, fmt.Errorf("%s has returned descriptors of its own, which a remote GPU does not support", f.Name)
		}
	}
	trim(c, reply.Out)
	for i, tensor := range tensors {
		reply.Out[i] = library.DescribeTensor(func(c library.Call) (library.Reply, error) { return r.call(c, tensor) })
	}
	return reply, nil
}

// value returns what the library is given for an argument, or for an item of a list.
func (r *run) value(p library.Param, a library.Arg) (uintptr, error) {
	switch {
	case p.Kind == library.Int:
		return uintptr(int32(a.Word)), nil
	case p.Kind == library.Stream:
		return r.handles.Stream, nil
	case p.Kind == library.Handle:
		return r.handle(p.Type, a.Calls)
	case p.Kind == library.Object && len(a.Calls) > 0:
		return r.build(p.Type, a.Calls)
	case p.Kind == library.Object && a.Word != 0:
		return r.held[a.Word].addr, r.held[a.Word].failure
	case p.Kind == library.In && a.Word != 0, p.Kind == library.Scalar && len(a.Data) > 0:
		data := r.memory(len(a.Data))
		copy(data, a.Data)
		r.scalars = r.scalars || p.Kind == library.Scalar
		return address(data[:1]), nil
	}
	return uintptr(a.Word), nil
}

// isCount reports whether an argument is told how much of another was written.
func isCount(c library.Call, arg int) bool {
	for i := range c.Args {
		if p, _, _ := c.Param(i); p.Filled == arg && arg != 0 {
			return true
		}
	}
	return false
}

// eachFilled calls fn for each array that comes with a count of what was written.
func eachFilled(c library.Call, out [][]byte, fn func(array, by, size int)) {
	for i := range out {
		if p, _, _ := c.Param(i); p.Filled != 0 && out[i] != nil {
			fn(i, p.Filled, p.Size)
		}
	}
}

// trim cuts arrays to what was written, since programs ask for more than they have room for. A count that is still
// negative was not written, and then all of its array was.
func trim(c library.Call, out [][]byte) {
	eachFilled(c, out, func(array, by, size int) {
		n := int64(-1)
		switch len(out[by]) {
		case 4:
			n = int64(int32(binary.NativeEndian.Uint32(out[by])))
		case 8:
			n = int64(word(out[by]))
		}
		if n < 0 {
			out[by] = nil
		} else if n < int64(len(out[array])/size) {
			out[array] = out[array][:int(n)*size]
		}
	})
}
