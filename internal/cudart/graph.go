//go:build linux

package cudart

import (
	"slices"

	"github.com/tutti/tutti/internal/buffer"
)

// A graph is work in the order of its capture. Queuing that on one stream meets all of its dependencies.
type graph []node

// A node is work, or a call that libnccl makes again from its data.
type node struct {
	work   func(*stream) error
	replay uintptr
	data   []byte
}

// An instance is a graph that can be launched.
type instance struct {
	graph
	latest *stream // of its last launch
}

func findGraph[G any](in table[G], handle uintptr) (G, error) {
	g, ok := in[handle]
	if !ok {
		return g, invalidValue.errorf("%#x is no such graph, or has been destroyed", handle)
	}
	return g, nil
}

func closeGraph[G any](in table[G], handle uintptr) error {
	_, err := findGraph(in, handle)
	delete(in, handle)
	return err
}

func instantiate(handle, flags uintptr) (uintptr, error) {
	const autoFree, nodePriorities = 1, 8 // there are no memory nodes, and priorities are hints
	g, err := findGraph(state.graphs, handle)
	if err != nil {
		return 0, err
	} else if flags&^(autoFree|nodePriorities) != 0 {
		return 0, notSupported.errorf("a remote GPU's graphs cannot have the flags %#x", flags)
	}
	return state.instances.add(&instance{graph: g}), nil
}

// A cursor is how far a launch has come. If it stands after a call of libnccl, libcudart is to make that and go on.
type cursor struct {
	next         int
	replay, data uintptr // the instance keeps the data alive
	bytes        int
}

func (s *stream) launchGraph(handle uintptr, at *cursor) error {
	g, err := findGraph(state.instances, handle)
	if err != nil {
		return err
	} else if at.next == 0 && s.capture == nil {
		if err := g.moveTo(s); err != nil {
			return err
		}
	}
	for i, n := range g.graph[at.next:] {
		switch {
		case s.capture != nil:
			err = s.capture.add(s, n)
		case n.work != nil:
			err = n.work(s)
		default:
			*at = cursor{at.next + i + 1, n.replay, buffer.Address(n.data), len(n.data)}
			return nil
		}
		if err != nil {
			return err
		}
	}
	*at = cursor{}
	return nil
}

// moveTo puts a launch on s behind the earlier launches.
func (g *instance) moveTo(s *stream) error {
	earlier := g.latest
	if g.latest = s; earlier == nil || earlier == s || earlier.now().passed() {
		return nil
	} else if earlier.heir.stream != nil || earlier.device != s.device { // s cannot follow it
		return earlier.device.sync()
	} else if err := s.begin(); err != nil {
		return err
	}
	return s.follow(earlier)
}

func (s *stream) captureCall(replay uintptr, data []byte) error {
	if s.capture == nil {
		return illegalState.errorf("the stream is no longer being captured")
	}
	return s.capture.add(s, node{replay: replay, data: slices.Clone(data)})
}
