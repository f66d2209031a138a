// Package machine reports what this process has to run on: cores, their quota, and caches; and what is
// left of them for one rank, given those of the other ranks.
package machine

import (
	"runtime"
	"sync"
)

// Info describes the machine as this process sees it.
type Info struct {
	Boot      string  // the same for all processes under one kernel; empty if unknown
	CPUs      []int   // the processors that this process may run on
	Quota     float64 // the cores' worth of time that its cgroup allows; 0 if unlimited
	Cache     int     // bytes of the last-level cache that most of CPUs use
	CoreCache int     // bytes of a core's second-level cache; 0 if unknown
	Memory    int     // bytes of memory; 0 if unknown

	quotas    []quota // the tightest first
	cacheCPUs cpuSet  // the processors that share Cache
}

// defaultCache stands in where the system does not tell.
const defaultCache = 32 << 20

// Describe returns the machine's description, which it reads once.
var Describe = sync.OnceValue(describe)

// Cores returns how many cores' worth of time this process can use.
func (i Info) Cores() float64 {
	if n := float64(len(i.CPUs)); i.Quota == 0 || n < i.Quota {
		return n
	}
	return i.Quota
}

func allCPUs() []int {
	cpus := make([]int, runtime.NumCPU())
	for i := range cpus {
		cpus[i] = i
	}
	return cpus
}
