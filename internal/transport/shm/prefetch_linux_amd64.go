package shm

// claim starts to fetch a cell for writing, and does not wait for it.
//
//go:noescape
func claim(c *cell)
