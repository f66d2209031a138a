//go:build !linux

package machine

import "runtime"

func describe() Info { return Info{CPUs: allCPUs(), Cache: defaultCache} }

// Yield offers this thread to another goroutine that is waiting for it.
func Yield() { runtime.Gosched() }
