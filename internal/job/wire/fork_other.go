//go:build !linux

package wire

// CloseOnFork does nothing, since only libtutti shares a process with code that forks, and it needs Linux.
func CloseOnFork(any) {}
