//go:build !linux

package machine

import "math"

// FreeMemory knows of no limit on this system.
func FreeMemory() int { return math.MaxInt }
