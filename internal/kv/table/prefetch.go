//go:build amd64 || arm64

package table

// prefetch has three lines brought to the cache, and does not wait for them. Go offers no way but assembly.
//
//go:noescape
func prefetch(a, b, c *uint32)
