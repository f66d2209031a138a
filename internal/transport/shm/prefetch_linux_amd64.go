package shm

// claim starts to fetch n bytes for writing, and does not wait for them.
//
//go:noescape
func claim(p *byte, n int)

// fetch starts to fetch a line for reading.
//
//go:noescape
func fetch(p *byte)
