//go:build race

package p2p

import "sync/atomic"

// The race detector sees neither mapped memory nor raw system calls. So that it knows that a message
// orders the ranks of one process, each one also passes through this variable.
var raceClock atomic.Uint64

func raceRelease() { raceClock.Add(1) }
func raceAcquire() { raceClock.Load() }
