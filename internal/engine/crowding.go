package engine

import (
	"sync/atomic"

	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/machine"
)

// A card is what each rank tells all others.
type card struct {
	rdma bool // it can use RDMA
	machine.Profile
}

func ownCard() card { return card{Profile: machine.OwnProfile()} }

func (c card) encode() []byte {
	b := []byte{0}
	if c.rdma {
		b[0] = 1
	}
	return append(b, c.Encode()...)
}

func decodeCard(b []byte) card {
	if len(b) == 0 {
		return card{}
	}
	return card{b[0] != 0, machine.DecodeProfile(b[1:])}
}

// crowding says where ranks outnumber the cores that they can use.
type crowding struct {
	anywhere   bool // on some machine of the job; the same on all ranks
	here       bool // on this rank's cores
	throttled  bool // here, and by a quota, which yielding spends as fast as working does
	ranks      int  // on this rank's machine
	cacheShare int
}

// enginesInProcess counts the ranks that compete for this process's threads.
var enginesInProcess atomic.Int32

func measureCrowding(j *job.Job) crowding {
	profiles := make([]machine.Profile, j.Size())
	for rank := range profiles {
		profiles[rank] = decodeCard(j.Member(rank).Metadata).Profile
	}
	l := machine.LoadOf(profiles, j.Rank())
	return crowding{l.AnyOversubscribed, l.Oversubscribed, l.Throttled, l.Ranks, l.CacheShare}
}
