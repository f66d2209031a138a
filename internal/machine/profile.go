package machine

import (
	"encoding/binary"
	"hash/fnv"
	"iter"
	"math"
	"math/bits"
	"slices"
)

// A Profile is what a rank tells the others about its share of a machine.
type Profile struct {
	kernel uint64 // the same for ranks that compete for the same processors
	cpus   cpuSet // those that the rank may run on
	quotas []quota
	cache  cache
}

// A quota is the limit that one cgroup sets on the processor time of all the processes in and below it.
type quota struct {
	cgroup     uint64 // tells it from the kernel's other cgroups
	millicores uint64
}

// A cache is one last-level cache.
type cache struct {
	bytes int
	cpus  cpuSet // the processors that share it; empty if unknown
}

// maxQuotas keeps a profile short, however deep the tree of cgroups.
const maxQuotas = 8

// OwnProfile returns this process's profile.
func OwnProfile() Profile { return Describe().profile() }

func (i Info) profile() Profile {
	p := Profile{kernel: hash(i.Boot), quotas: i.quotas[:min(len(i.quotas), maxQuotas)], cache: cache{i.Cache, i.cacheCPUs}}
	for _, cpu := range i.CPUs {
		p.cpus.add(cpu)
	}
	return p
}

// SameKernel reports whether both ranks run under one kernel, be it in different containers.
func (p Profile) SameKernel(q Profile) bool { return p.kernel == q.kernel }

// CPUs returns the processors that the rank may run on.
func (p Profile) CPUs() []int { return slices.Collect(p.cpus.all()) }

// Encode returns p as a few dozen bytes, and as under 500 on the largest machines.
func (p Profile) Encode() []byte {
	b := binary.AppendUvarint(nil, p.kernel)
	b = binary.AppendUvarint(b, uint64(p.cache.bytes))
	for _, set := range []cpuSet{p.cpus, p.cache.cpus} {
		b = append(binary.AppendUvarint(b, uint64(len(set))), set...)
	}
	for _, q := range p.quotas {
		b = binary.AppendUvarint(binary.AppendUvarint(b, q.cgroup), q.millicores)
	}
	return b
}

// DecodeProfile undoes Encode, and keeps parts of b. Malformed bytes give the zero Profile.
func DecodeProfile(b []byte) Profile {
	malformed := false
	number := func() uint64 {
		n, length := binary.Uvarint(b)
		malformed, b = malformed || length <= 0, b[max(length, 0):]
		return n
	}
	set := func() (s cpuSet) {
		if n := number(); n > uint64(len(b)) {
			malformed = true
		} else if n > 0 {
			s, b = b[:n:n], b[n:]
		}
		return s
	}
	p := Profile{kernel: number()}
	p.cache.bytes = int(min(number(), math.MaxInt32))
	p.cpus = set()
	p.cache.cpus = set()
	for len(b) > 0 && !malformed {
		p.quotas = append(p.quotas, quota{number(), number()})
	}
	if malformed {
		return Profile{}
	}
	return p
}

func hash(text string) uint64 {
	h := fnv.New64a()
	h.Write([]byte(text))
	return h.Sum64()
}

// A cpuSet has one bit for each processor.
type cpuSet []byte

func (s *cpuSet) add(cpu int) {
	for len(*s) <= cpu/8 {
		*s = append(*s, 0)
	}
	(*s)[cpu/8] |= 1 << (cpu % 8)
}

func (s cpuSet) count() int { return s.common(s) }

// common returns how many processors are in both sets.
func (s cpuSet) common(t cpuSet) (n int) {
	for i := range min(len(s), len(t)) {
		n += bits.OnesCount8(s[i] & t[i])
	}
	return n
}

func (s cpuSet) all() iter.Seq[int] {
	return func(yield func(int) bool) {
		for i, b := range s {
			for ; b != 0; b &= b - 1 {
				if !yield(8*i + bits.TrailingZeros8(b)) {
					return
				}
			}
		}
	}
}
