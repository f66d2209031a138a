//go:build !linux

package agent

import "syscall"

// Other systems have no death signal, no subreaper and no affinity. Killing process groups is all that is done there.

const portsCanBeHeld = false

// DieWithParent returns plain attributes.
func DieWithParent() *syscall.SysProcAttr { return new(syscall.SysProcAttr) }

// Watchdog is the agent itself, since no watchdog could find what that leaves behind.
func Watchdog(...string) error { Serve(); return nil }

func processes() []process { return nil }

func describeProcess(string) process { return process{} }

func adoptOrphans(string) error { return nil }

func killDescendants() {}

func shareCores(int) (bind func(rank int), restore func()) { return func(int) {}, func() {} }
