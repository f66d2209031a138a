package engine

import (
	"encoding/binary"
	"hash/fnv"
	"math/big"
	"math/bits"
	"sync/atomic"

	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/machine"
)

// A card is what each rank tells all others about its share of a machine.
type card struct {
	kernel uint64   // the same for ranks that compete for the same processors
	quota  uint32   // thousandths of a core, or 0
	rdma   bool     // it can use RDMA
	cpus   *big.Int // one bit for each processor that the rank may use
}

const cardFixed = 13 // the bytes before cpus

func ownCard() card {
	info := machine.Describe()
	boot := fnv.New64a()
	boot.Write([]byte(info.Boot))
	c := card{kernel: boot.Sum64(), quota: uint32(info.Quota * 1000), cpus: new(big.Int)}
	for _, cpu := range info.CPUs {
		c.cpus.SetBit(c.cpus, cpu, 1)
	}
	return c
}

func (c card) encode() []byte {
	b := binary.LittleEndian.AppendUint64(nil, c.kernel)
	if b = append(binary.LittleEndian.AppendUint32(b, c.quota), 0); c.rdma {
		b[cardFixed-1] = 1
	}
	return append(b, c.cpus.Bytes()...)
}

func decodeCard(b []byte) card {
	if len(b) < cardFixed {
		return card{cpus: new(big.Int)}
	}
	return card{binary.LittleEndian.Uint64(b), binary.LittleEndian.Uint32(b[8:]), b[cardFixed-1] != 0, new(big.Int).SetBytes(b[cardFixed:])}
}

// crowding says where ranks outnumber the cores that they can use.
type crowding struct {
	anywhere  bool // on some machine of the job; the same on all ranks
	here      bool // on this rank's machine
	throttled bool // here, and by a quota, which yielding spends as fast as working does
	kernel    uint64
	ranks     int // on this rank's machine
	cpus      int // that those may use
}

// enginesInProcess counts the ranks that compete for this process's threads.
var enginesInProcess atomic.Int32

func measureCrowding(j *job.Job) crowding {
	cards := make([]card, j.Size())
	for rank := range cards {
		cards[rank] = decodeCard(j.Member(rank).Card)
	}
	return crowdingOf(cards, j.Rank())
}

// crowdingOf takes ranks under one kernel to share their quota, as they do in one container.
func crowdingOf(cards []card, me int) crowding {
	type load struct {
		ranks int
		quota uint32
		cpus  big.Int
	}
	loads := map[uint64]*load{}
	for _, c := range cards {
		l := loads[c.kernel]
		if l == nil {
			l = new(load)
			loads[c.kernel] = l
		}
		l.ranks++
		l.quota = max(l.quota, c.quota)
		l.cpus.Or(&l.cpus, c.cpus)
	}
	result := crowding{kernel: cards[me].kernel}
	for kernel, l := range loads {
		cpus := 0
		for _, word := range l.cpus.Bits() {
			cpus += bits.OnesCount(uint(word))
		}
		throttled := l.quota > 0 && l.ranks*1000 > int(l.quota)
		crowded := throttled || l.ranks > cpus
		result.anywhere = result.anywhere || crowded
		if kernel == result.kernel {
			result.here, result.throttled, result.ranks, result.cpus = crowded, throttled, l.ranks, cpus
		}
	}
	return result
}
