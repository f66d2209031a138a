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
	// NewMark returns one that no graph has yet.
	NewMark() (Mark, error)
}

// A Mark is a point of some graphs, and the only thing that tells of a launch before the GPU runs it.
type Mark interface {
	// Record adds the point to the capture that s is in.
	Record(s Stream) error
	// Await has each launch of the capture that s is in wait until the launch before it has passed the point.
	Await(s Stream) error
	// Pending reports whether the latest launch has yet to pass it.
	Pending() bool
	// Close must wait until the graphs are gone.
	Close() error
}
