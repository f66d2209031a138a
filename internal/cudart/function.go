//go:build linux

package cudart

var errNoFunction = invalidValue.errorf("the function is NULL")

// hostFunction has the host run a function in the order of s, unless the GPU has failed by then.
func (t *Thread) hostFunction(s *stream, function, data uintptr) error {
	if function == 0 {
		return errNoFunction
	}
	run := t.Run
	return s.submit(func(s *stream) error {
		return s.call(func(err error) {
			if err == nil {
				run(function, [3]uintptr{data})
			}
		})
	})
}

// callback is the older form, which graphs cannot hold. It runs in any case, and is told how the stream has fared.
func (t *Thread) callback(s *stream, function, handle, data uintptr) error {
	if function == 0 {
		return errNoFunction
	} else if s.capture != nil {
		return s.capture.spoil(captureUnsupported.errorf("a callback cannot be captured; use cudaLaunchHostFunc"))
	}
	run := t.Run
	return s.call(func(err error) { run(function, [3]uintptr{handle, uintptr(Code(err)), data}) })
}

func (s *stream) call(fn func(error)) error {
	d := s.device
	if err := s.begin(); err != nil {
		return err
	}
	d.functions.add(s)
	return d.gpu.Call(s.handle, fn)
}
