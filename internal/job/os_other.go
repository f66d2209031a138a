//go:build !linux

package job

import "time"

const abstractSockets = false

// retransmitting is known only on Linux. Elsewhere the kernel's own limit on retransmissions applies.
func retransmitting(int, time.Duration) bool { return false }
