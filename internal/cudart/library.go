//go:build linux

package cudart

import (
	"cmp"
	"errors"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/remotegpu/library"
)

// An outcome is what a stand-in library gets back from a call.
type outcome struct {
	result uint64
	reason [1024]byte // of a status other than success
}

// A status is a library's own refusal of a call.
type status struct{ library.Reply }

func (s status) Error() string { return s.Failure }

// findLibraryFunction returns the function whose name lies at an address, where it stays, or nil.
func findLibraryFunction(name uintptr) *library.Function {
	f := state.libraryFunctions[name]
	if f == nil {
		f = library.Find(unix.BytePtrToString(at[byte](name)))
		state.libraryFunctions[name] = f
	}
	return f
}

// callLibrary makes a program's call of one of NVIDIA's libraries. Its error is a failure of tutti's.
func (t *Thread) callLibrary(out *outcome, f *library.Function, args uintptr) error {
	if f == nil {
		return notSupported.errorf("libtutti-core.so does not know the function; keep the libraries of one build together")
	}
	r := &request{thread: t, words: list[uintptr](args, len(f.Params))}
	reply, err := r.make(f)
	if s, ok := errors.AsType[status](err); ok {
		reply = s.Reply
		out.reason[copy(out.reason[:len(out.reason)-1], s.Failure)] = 0
	} else if err != nil {
		return err
	}
	out.result = reply.Result
	for i, data := range reply.Out {
		if f.Params[i].Kind == library.Tensor {
			if err := describeTensor(r.words[i], f.Params[i].Type, data); err != nil {
				return err
			}
		} else if len(data) > 0 && r.words[i] != 0 {
			copy(list[byte](r.words[i], len(data)), data)
		}
	}
	return nil
}

func (r *request) make(f *library.Function) (reply library.Reply, err error) {
	switch f.Role {
	case library.Create:
		return reply, r.create(f)
	case library.Work, library.Query, library.Value:
		c, err := r.read(f, noSubject)
		if err != nil {
			return reply, err
		} else if f.Role == library.Work && f.Of != "" {
			return reply, r.initialize(c)
		} else if f.Role == library.Work {
			return reply, r.queue(c)
		}
		return r.ask(c)
	}
	o, err := findDescriptor(r.words[0], f.Params[0].Type)
	if err != nil {
		if f.Role == library.Destroy && r.words[0] == 0 {
			err = nil
		}
		return reply, err
	}
	return r.apply(f, o)
}

// maxRemembered bounds a device's memory of answers, and of work that has succeeded.
const maxRemembered = 1 << 16

func remember[V any](m map[string]V, key string, v V) {
	if len(m) >= maxRemembered {
		clear(m)
	}
	m[key] = v
}

func encode(c library.Call) ([]byte, error) {
	b := c.Encode()
	if len(b) > library.MaxRequest {
		return nil, notSupported.errorf("the arguments take %d bytes; the limit is %d", len(b), library.MaxRequest)
	}
	return b, nil
}

// decode returns the reply to c that has come as b, unless that has failed.
func decode(c library.Call, b []byte, err error) (library.Reply, error) {
	if err != nil {
		return library.Reply{}, err
	}
	reply, err := c.DecodeReply(b)
	if err == nil && reply.Failure != "" {
		err = launchFailure.errorf("%w", status{reply})
	}
	return reply, err
}

// ask waits for a call's reply, unless it has had it before. A kept descriptor can change, and so can what is said of it.
func (r *request) ask(c library.Call) (library.Reply, error) {
	d, err := r.device()
	if err != nil {
		return library.Reply{}, err
	}
	key := c.Key()
	if reply, ok := d.answers[key]; ok {
		return reply, nil
	}
	replies, errs := r.askAll([]library.Call{c})
	if errs[0] == nil && len(r.kept) == 0 {
		remember(d.answers, key, replies[0])
	}
	return replies[0], errs[0]
}

// askAll makes some calls in one round trip.
func (r *request) askAll(calls []library.Call) (replies []library.Reply, errs []error) {
	replies, errs = make([]library.Reply, len(calls)), make([]error, len(calls))
	waits := make([]func() ([]byte, error), len(calls))
	d, failed := r.device()
	for i, c := range calls {
		b, err := encode(c)
		if errs[i] = cmp.Or(failed, err); errs[i] == nil {
			waits[i] = d.gpu.AskLibrary(b)
		}
	}
	state.Unlock()
	defer state.Lock()
	for i, wait := range waits {
		if wait != nil {
			b, err := wait()
			replies[i], errs[i] = decode(calls[i], b, err)
		}
	}
	return replies, errs
}

// tell makes a call on a kept descriptor. If it fails, so does the next that takes the descriptor and is waited for.
func (r *request) tell(c library.Call) error {
	d, err := r.device()
	if err != nil {
		return err
	}
	b, err := encode(c)
	if err != nil {
		return err
	}
	return d.gpu.TellLibrary(b)
}

// queue puts work on its stream. Programs try one algorithm after another until the library takes one, so the first
// call of each kind waits for its status. The others are taken to fare as it did.
func (r *request) queue(c library.Call) error {
	d, err := r.device()
	if err != nil {
		return err
	}
	s, err := r.thread.streamOn(d.ordinal, r.stream)
	if err != nil {
		return err
	}
	b, err := encode(c)
	if err != nil {
		return err
	}
	key, kept := c.Key(), r.kept
	for _, o := range kept {
		o.captured = o.captured || s.capture != nil
	}
	return s.submit(func(s *stream) error {
		defer runtime.KeepAlive(kept)
		if s.device != d {
			return invalidValue.errorf("the library's handle is of GPU %d, but the stream of GPU %d", d.ordinal, s.device.ordinal)
		} else if d.succeeded.has(key) {
			return s.queue(func() error { return d.gpu.QueueLibrary(s.handle, b) })
		}
		return s.queue(func() error {
			return d.gpu.TryLibrary(s.handle, b, func(reply []byte) error {
				_, err := decode(c, reply, nil)
				if err == nil {
					d.succeeded.add(key)
				}
				return err
			})
		})
	})
}

// successes holds the keys of work that a library has taken. It has its own lock, since the receiver adds to it.
type successes struct {
	mu   sync.Mutex
	keys map[string]bool
}

func (s *successes) has(key string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.keys[key]
}

func (s *successes) add(key string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.keys == nil {
		s.keys = map[string]bool{}
	}
	remember(s.keys, key, true)
}
