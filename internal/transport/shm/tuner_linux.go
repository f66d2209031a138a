package shm

import (
	"time"

	"github.com/tutti/tutti/internal/reduce"
)

// A storeTuner chooses the stores that fill a ring, by timing them. Cached ones are up to twice as fast where the two
// cores share a cache, and non-temporal ones three times where they do not. A virtual machine hides which it is, and
// that changes as processes move. Between two chiplets of an EPYC, it halves a broadcast of 64 KiB in the training loop.
type storeTuner struct {
	tuner
	untimed int // bytes until the next round
}

const (
	minTuned     = 8 << 10
	roundBytes   = 128 << 10
	maxPatience  = 128
	streamedWay  = 1
	streamWeight = 1.5 // for the reader's way to memory
)

func (t *storeTuner) copy(to, body []byte) {
	if len(body) < minTuned {
		reduce.Copy(to, body, false)
		return
	}
	if t.untimed -= len(body); t.untimed > 0 {
		reduce.Copy(to, body, t.leader() == streamedWay)
		return
	}
	way, began := t.next(maxPatience), time.Now()
	reduce.Copy(to, body, way == streamedWay)
	took := time.Since(began)
	if way == streamedWay {
		took = time.Duration(streamWeight * float64(took))
	}
	t.record(way, took, len(body))
	t.untimed = roundBytes
}

// A tuner is the record of ways 0 and 1.
type tuner struct {
	cost, latest [2]float32 // 0 until recorded

	opening  int // rounds so far, until each way has had a trial
	champion int // the leader before the last round
	streak   int // rounds that it has had since the last trial
	patience int // and how many it gets
	trying   int // rounds that the other way still gets
}

// The loser is tried for several rounds, since the first ones pay for cold caches. That happens soon after
// the lead has changed, and then half as often each time.
const (
	trial       = 4
	minPatience = 16
)

// leader returns the way that has been cheaper.
func (t *tuner) leader() int {
	if t.cost[1] < t.cost[0] {
		return 1
	}
	return 0
}

// next returns the way to take for a round that is going to be timed. The loser waits no more than
// maxPatience rounds for a trial.
func (t *tuner) next(maxPatience int) int {
	if t.opening < 2*trial {
		t.opening++
		return (t.opening - 1) / trial
	}
	leader := t.leader()
	if leader != t.champion || t.patience == 0 {
		t.champion, t.streak, t.patience, t.trying = leader, 0, minPatience, 0
	}
	if t.streak >= min(t.patience, t.affordable()) {
		t.streak, t.patience, t.trying = 0, min(2*t.patience, maxPatience), trial
	}
	if t.trying > 0 {
		t.trying--
		return 1 - leader
	}
	t.streak++
	return leader
}

// affordable returns after how many rounds a trial wastes a hundredth of the time. A close loser is thus tried often,
// and soon found out when the cores have moved.
func (t *tuner) affordable() int {
	low, high := min(t.cost[0], t.cost[1]), max(t.cost[0], t.cost[1])
	if low == 0 {
		return t.patience
	}
	return max(int(100*trial*(high-low)/low), minPatience)
}

// record notes how long a way took for some bytes. It believes good news the second time, since any round
// can be lucky, and bad news slowly, since interrupts come in bursts.
func (t *tuner) record(way int, took time.Duration, bytes int) {
	latest := float32(took) / float32(bytes)
	cost := max(latest, t.latest[way])
	if old := t.cost[way]; old > 0 {
		cost = min(cost, old*1.0625)
	}
	t.cost[way], t.latest[way] = cost, latest
}
