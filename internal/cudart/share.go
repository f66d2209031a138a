//go:build linux

package cudart

import "slices"

// A Shared is a stream of the program, while one of tutti's own calls queues work on it. Its methods take nil for a
// stream that this runtime has not made.
type Shared stream

// Share begins such a call. It returns the handle that the stream's driver has for it.
func Share(ordinal int, handle uintptr) (uintptr, *Shared, error) {
	state.Lock()
	defer state.Unlock()
	if state.devices[ordinal] == nil {
		return handle, nil, nil
	}
	s, err := findStream(ordinal, handle)
	if err != nil {
		return 0, nil, err
	} else if s.device.ordinal != ordinal {
		return 0, nil, invalidHandle.errorf("the stream is on GPU %d, but the memory on GPU %d", s.device.ordinal, ordinal)
	} else if s.capture != nil {
		return 0, nil, s.capture.spoil(captureUnsupported.errorf("a remote GPU's graphs hold only the calls of libnccl; use tutti run --nccl"))
	}
	return uintptr(s.handle), (*Shared)(s), s.begin()
}

// Address returns what the stream's GPU calls an address of the program.
func (shared *Shared) Address(addr uintptr) (uintptr, error) {
	if shared == nil {
		return addr, nil
	}
	state.Lock()
	defer state.Unlock()
	if p := findPinned(addr); p != nil {
		return p.onGPU(addr)
	}
	return addr, nil
}

// Queue precedes the work that the call puts on its streams, and done must follow that.
func Queue(streams ...*Shared) (done func(), err error) {
	if !slices.ContainsFunc(streams, func(s *Shared) bool { return s != nil }) {
		return func() {}, nil
	}
	own := slices.DeleteFunc(slices.Clone(streams), func(s *Shared) bool { return s == nil })
	state.Lock()
	defer state.Unlock()
	for _, s := range own { // a mirror may have been started since Share
		if err := (*stream)(s).begin(); err != nil {
			return nil, err
		}
	}
	return func() {
		state.Lock()
		defer state.Unlock()
		for _, s := range own {
			(*stream)(s).count()
		}
	}, nil
}

// A place is a tutti_place.
type place struct {
	onGPU, device int32
	stream        uintptr
}

// place says where memory is, with a handle that means the same stream to all threads.
func (t *Thread) place(addr uintptr, ordinal int, handle uintptr) (place, error) {
	if _, err := usableDevice(ordinal); err != nil {
		return place{}, err
	}
	if findPinned(addr) == nil {
		d, _ := owner(addr)
		if d == nil {
			return place{}, nil
		}
		ordinal = d.ordinal
	}
	s, err := t.streamOn(ordinal, handle)
	if err != nil {
		return place{}, err
	}
	return place{1, int32(ordinal), s.id}, nil
}

// follow makes one stream wait for the work that another has now, in a capture too.
func follow(ordinal int, later, earlier uintptr) error {
	s, err := findStream(ordinal, later)
	if err != nil {
		return err
	}
	other, err := findStream(ordinal, earlier)
	if err != nil {
		return err
	}
	if c := other.capture; c != nil {
		return c.join(s, c.clocks[other])
	} else if s.capture != nil {
		return s.capture.spoil(captureIsolation.errorf("only some of a group's streams are being captured"))
	} else if err := other.order(); err != nil {
		return err
	} else if err := s.begin(); err != nil {
		return err
	}
	return s.follow(other)
}
