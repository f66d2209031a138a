package libhost

import (
	"fmt"
	"slices"
	"sync"

	"github.com/tutti/tutti/internal/remotegpu/library"
)

// maxKept is the most descriptors that one client has on the server.
const maxKept = 1 << 20

// A Session holds the descriptors that the server keeps for one client.
//
// Invariants:
//   - One goroutine prepares all jobs, and runs those that are not work. Work may run on any.
//   - A descriptor lives while the client names it, a job holds it, or a living descriptor was made from it.
type Session struct {
	named map[uint64]*descriptor

	mu     sync.Mutex // guards the counts of references
	living map[*descriptor]bool
}

type descriptor struct {
	kind       *library.Type
	device     *Device
	addr       uintptr
	failure    error // of a call that nobody waited for
	references int
	sources    []*descriptor
	scalars    [][]byte // that it may point to
}

// A Job is a request that has been checked.
type Job struct {
	// Uses has the addresses of GPU memory among the arguments.
	Uses []uintptr

	session *Session
	call    library.Call
	held    map[uint64]*descriptor
}

// Prepare checks a request, which either is for a stream or is not. owns says whether an address is the client's GPU memory.
// The job must be run, unless the session is about to be closed.
func (s *Session) Prepare(request []byte, onStream bool, owns func(addr uintptr) bool) (*Job, error) {
	c, err := library.Decode(request)
	if err != nil {
		return nil, err
	}
	j := &Job{session: s, call: c}
	if err = j.checkRole(onStream); err == nil {
		err = j.check(c, owns)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", c.Function.Name, err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, d := range j.held {
		d.references++
	}
	return j, nil
}

func (j *Job) checkRole(onStream bool) error {
	f, s := j.call.Function, j.session
	if onStream != (f.Role == library.Work) {
		return fmt.Errorf("only work, and all work, goes to a stream")
	}
	switch f.Role {
	case library.Work, library.Query, library.Value, library.Inspect:
		return nil
	}
	t, id := f.Params[f.Subject()].Type, j.call.Args[f.Subject()].Word
	switch {
	case f.Role == library.Create && t.IsHandle():
	case t.Kept == nil || id == 0:
		return fmt.Errorf("the server keeps no such %s", t.Name)
	case f.Role != library.Create:
	case s.named[id] != nil:
		return fmt.Errorf("the handle %#x is taken", id)
	case len(s.named) >= maxKept:
		return fmt.Errorf("a process can have %d descriptors on a GPU server", maxKept)
	}
	return nil
}

func (j *Job) check(c library.Call, owns func(uintptr) bool) error {
	for i, a := range c.Args {
		p, _, _ := c.Param(i)
		items := []library.Arg{a}
		if p.List {
			items = a.Items
		}
		for _, item := range items {
			if err := j.checkArg(p, item, owns); err != nil {
				return err
			}
		}
	}
	return nil
}

func (j *Job) checkArg(p library.Param, a library.Arg, owns func(uintptr) bool) error {
	for _, c := range a.Calls {
		if err := j.check(c, owns); err != nil {
			return err
		}
	}
	switch addr := uintptr(a.Word); {
	case a.Word == 0:
	case p.Kind == library.Pointer, p.Kind == library.Scalar:
		if !owns(addr) && !owns(addr-1) { // an empty operand may lie at the end
			return fmt.Errorf("address %#x is not GPU memory, or has been freed", addr)
		}
		j.Uses = append(j.Uses, addr)
	case p.Kind == library.Object:
		d := j.session.named[a.Word]
		if d == nil || d.kind != p.Type {
			return fmt.Errorf("%#x is no %s, or has been destroyed", a.Word, p.Type.Name)
		} else if j.held == nil {
			j.held = map[uint64]*descriptor{}
		}
		j.held[a.Word] = d
	}
	return nil
}

func (s *Session) add(id uint64, d *descriptor) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.named == nil {
		s.named, s.living = map[uint64]*descriptor{}, map[*descriptor]bool{}
	}
	s.named[id], s.living[d], d.references = d, true, 1
}

// link notes that d was made from source.
func (s *Session) link(d, source *descriptor) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if d != source && !slices.Contains(d.sources, source) && !slices.Contains(source.sources, d) {
		d.sources = append(d.sources, source)
		source.references++
	}
}

// release drops a reference.
func (s *Session) release(d *descriptor) {
	s.mu.Lock()
	d.references--
	last := d.references == 0
	if last {
		delete(s.living, d)
	}
	s.mu.Unlock()
	if last {
		d.destroy()
		for _, source := range d.sources {
			s.release(source)
		}
	}
}

func (d *descriptor) destroy() {
	if d.addr != 0 {
		_ = d.device.Enter(func() { d.device.destroy(d.kind, d.addr) }) // it fails only after a fault
	}
}

func (d *Device) destroy(t *library.Type, addr uintptr) {
	f := library.Find(t.Destroy)
	if function, err := d.Loader.symbol(f.Library, f.Name); err == nil {
		callC(function, []uintptr{addr}, nil)
	}
}

// Close destroys all descriptors, each before those that it was made from. No job may be running.
func (s *Session) Close() {
	var order []*descriptor
	var visit func(*descriptor)
	visit = func(d *descriptor) {
		if s.living[d] {
			delete(s.living, d)
			for _, source := range d.sources {
				visit(source)
			}
			order = append(order, d)
		}
	}
	for d := range s.living {
		visit(d)
	}
	for _, d := range slices.Backward(order) {
		d.destroy()
	}
	clear(s.named)
}
