package driver

// A Context is a Runtime whose GPU other libraries of the process can use.
type Context interface {
	// Enter runs fn on a thread whose current context is the GPU's.
	Enter(fn func()) error
}

// A ClusterLauncher is a Runtime that can launch a kernel's blocks in clusters of some shape.
type ClusterLauncher interface {
	LaunchClusters(s Stream, f Function, grid Grid, cluster [3]int, params []byte) error
}
