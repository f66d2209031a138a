package driver

// Handles of CUDA graphs.
type (
	Graph uintptr
	Node  uintptr
)

// A Capture is the recording of some streams' work into a graph.
type Capture struct {
	ID    uint64 // never used twice in a process; zero if there is no capture
	Graph Graph
	Last  []Node // what the stream's next work would follow
}

// Graphs is implemented by a Driver whose captures record Flags, Copy, Zero and Launch.
type Graphs interface {
	// Capture returns the capture that s is in.
	Capture(s Stream) (Capture, error)
	// Follow has the next work on s also follow some nodes of its capture.
	Follow(s Stream, nodes []Node) error
	// Watch returns a function that reports whether a graph is gone, with all its instances and their launches.
	Watch(g Graph) (gone func() bool, err error)
	// Mark adds a point to the capture that s is in.
	Mark(s Stream) (Mark, error)
}

// A Mark is a point of a graph, and the only thing that tells of a launch before the GPU runs it.
type Mark interface {
	// Pending reports whether a launch has yet to pass it.
	Pending() bool
	// Close must wait until the graph is gone.
	Close() error
}
