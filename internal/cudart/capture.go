//go:build linux

package cudart

import "maps"

// The values of cudaStreamCaptureMode, which say whose captures forbid a thread the calls that may wait for all streams.
const (
	captureGlobal = iota
	captureThreadLocal
	captureRelaxed
)

// A capture collects the work of a stream, and of those that have waited for its events, into a graph.
type capture struct {
	id      uint64
	origin  *stream
	thread  uintptr
	mode    int
	nodes   []node
	clocks  map[*stream]clock
	spoiled error
}

// A clock says, for each stream of a capture, how many of its nodes come before some point.
type clock map[*stream]int

var errImplicit = captureImplicit.errorf("the default stream would wait for a stream that is being captured; make that one with cudaStreamNonBlocking")

// spoil returns err, after which c yields no graph.
func (c *capture) spoil(err error) error {
	if c.spoiled == nil {
		c.spoiled = captureInvalidated.errorf("an earlier call has spoiled the capture: %v", err)
	}
	return err
}

// implicitCapture returns the capture that s would wait for by being the legacy default stream, if there is one.
func (s *stream) implicitCapture() *capture {
	if s == s.device.legacy {
		for c := range state.captures {
			for member := range c.clocks {
				if member.device == s.device && member.blocks() {
					return c
				}
			}
		}
	}
	return nil
}

// checkCaptures refuses a call that may wait for all streams, if a capture forbids it.
func (t *Thread) checkCaptures() error {
	for c := range state.captures {
		own := c.thread == t.ID && c.mode != captureRelaxed && *t.CaptureMode != captureRelaxed
		if own || c.mode == captureGlobal && *t.CaptureMode == captureGlobal {
			return c.spoil(captureUnsupported.errorf("the call is not possible while a stream is being captured"))
		}
	}
	return nil
}

func checkCaptureMode(mode int) error {
	if mode < captureGlobal || mode > captureRelaxed {
		return invalidValue.errorf("there is no capture mode %d", mode)
	}
	return nil
}

func (t *Thread) exchangeCaptureMode(mode *int32) error {
	if mode == nil {
		return errNoPlace
	} else if err := checkCaptureMode(int(*mode)); err != nil {
		return err
	}
	*mode, *t.CaptureMode = *t.CaptureMode, *mode
	return nil
}

func (t *Thread) beginCapture(s *stream, mode int) error {
	switch err := checkCaptureMode(mode); {
	case err != nil:
		return err
	case s == s.device.legacy:
		return captureUnsupported.errorf("the legacy default stream cannot be captured")
	case s.capture != nil:
		return illegalState.errorf("the stream is being captured already")
	}
	state.lastHandle++
	s.capture = &capture{id: uint64(state.lastHandle), origin: s, thread: t.ID, mode: mode, clocks: map[*stream]clock{s: {}}}
	state.captures[s.capture] = true
	return nil
}

func (c *capture) add(s *stream, n node) error {
	if c.spoiled == nil {
		c.nodes = append(c.nodes, n)
		c.clocks[s][s]++
	}
	return c.spoiled
}

func (c *capture) clockOf(s *stream) (clock, error) { return maps.Clone(c.clocks[s]), c.spoiled }

// join makes s wait for a point of c, and so take part in it.
func (c *capture) join(s *stream, point clock) error {
	switch {
	case !state.captures[c]:
		return invalidValue.errorf("the event was last recorded in a capture, which has ended")
	case c.spoiled != nil:
		return c.spoiled
	case s == s.device.legacy:
		return c.spoil(captureImplicit.errorf("the legacy default stream cannot take part in a capture"))
	case s.device != c.origin.device:
		return c.spoil(notSupported.errorf("a capture cannot span several remote GPUs"))
	case s.capture == nil:
		s.capture, c.clocks[s] = c, clock{}
	case s.capture != c:
		return c.spoil(s.capture.spoil(captureMerge.errorf("two captures cannot wait for each other")))
	}
	for member, count := range point {
		c.clocks[s][member] = max(c.clocks[s][member], count)
	}
	return nil
}

func (c *capture) end() {
	delete(state.captures, c)
	for member := range c.clocks {
		member.capture = nil
	}
}

func (t *Thread) endCapture(s *stream, out *uintptr) error {
	c := s.capture
	if out != nil {
		*out = 0
	}
	switch {
	case c == nil:
		return illegalState.errorf("the stream is not being captured")
	case c.origin != s:
		return c.spoil(captureUnmatched.errorf("a capture ends on the stream on which it began"))
	}
	c.end()
	if c.thread != t.ID && c.mode != captureRelaxed {
		return captureWrongThread.errorf("a capture ends on the thread on which it began, unless it is relaxed")
	} else if c.spoiled != nil {
		return c.spoiled
	}
	for member, own := range c.clocks {
		if c.clocks[s][member] < own[member] {
			return captureUnjoined.errorf("the stream has not waited for all work of the others in its capture")
		}
	}
	if out != nil {
		*out = state.graphs.add(c.nodes)
	}
	return nil
}

func (s *stream) captureStatus(status *int32, id *uint64) error {
	const none, active, invalidated = 0, 1, 2
	switch {
	case status == nil:
		return errNoPlace
	case s.implicitCapture() != nil:
		return errImplicit
	case s.capture == nil:
		*status = none
		return nil
	case s.capture.spoiled != nil:
		*status = invalidated
	default:
		*status = active
	}
	if id != nil {
		*id = s.capture.id
	}
	return nil
}
