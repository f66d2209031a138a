//go:build !linux

package job

import "time"

const abstractSockets = false

// unacknowledged is known only on Linux. Elsewhere the kernel's own limit on retransmissions applies.
func unacknowledged(int) time.Duration { return 0 }
