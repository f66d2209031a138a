//go:build !linux

package agent

import "syscall"

// Other systems have no death signal, no subreaper and no affinity. Killing process groups is all that is done there.

const portsCanBeHeld = false

// DieWithParent returns plain attributes.
func DieWithParent() *syscall.SysProcAttr { return new(syscall.SysProcAttr) }

func adoptOrphans() error { return nil }

func killDescendants() {}

func shareCores(int) (bind func(rank int), restore func()) { return func(int) {}, func() {} }
