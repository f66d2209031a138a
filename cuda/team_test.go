//go:build linux && !tutti_static

package cuda_test

import (
	"log/slog"
	"strings"
	"sync"
	"testing"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/plan"
)

type lockedLog struct {
	sync.Mutex
	text strings.Builder
}

func (l *lockedLog) Write(b []byte) (int, error) {
	l.Lock()
	defer l.Unlock()
	return l.text.Write(b)
}

// logged returns l with a log, and a check that a rank's has some text.
func logged(l layout) (_ layout, says func(r *rank, text string)) {
	log := new(lockedLog)
	l.options = []tutti.Option{tutti.WithLogger(slog.New(slog.NewTextHandler(log, nil)))}
	return l, func(r *rank, text string) {
		log.Lock()
		defer log.Unlock()
		if !strings.Contains(log.text.String(), text) {
			r.Errorf("rank %d has not logged %q, but:\n%s", r.Rank(), text, log.text.String())
		}
	}
}

func TestPeerAccessThatMovesNothing(t *testing.T) {
	l, says := logged(layout{name: "astray", processes: []int{0, 1, 2}, gpus: []int{0, 1, 2}, astray: true})
	run(t, []layout{l}, oneQueue(true), func(r *rank) {
		space := r.space(1 << 20)
		for _, c := range calls(elem.Int32, elem.Sum, 1001, r.Size()) {
			c.check(r, space)
		}
		checkExchange(r)
		if r.Rank() == 0 {
			says(r, "ranks 0 and 1 relay GPU data through the host's memory: their GPUs claim peer access")
			says(r, "team of ranks 0, 2 works in the memory of 2 GPUs")
		}
	})
}

func TestPeerAccessTurnedOff(t *testing.T) {
	l, says := logged(peers)
	l.env = []string{"TUTTI_GPU_P2P=0"}
	run(t, []layout{l}, oneQueue(true), func(r *rank) {
		call{operation: plan.AllReduce, typ: elem.Int32, op: elem.Sum, count: 1001}.check(r, r.space(1<<20))
		if r.Rank() == 1 {
			says(r, "ranks 1 and 0 relay GPU data through the host's memory: TUTTI_GPU_P2P is off")
			says(r, "team of ranks 1, 2 works in the memory of one GPU")
		}
	})
}

// The calls are long enough for every rail, and for sums that come back narrow.
func TestRails(t *testing.T) {
	unequal := layout{name: "goroutine-unequal", processes: make([]int, 5), gpus: []int{0, 0, 0, 1, 1}, isolated: true}
	run(t, []layout{teams, unequal}, oneQueue(true), func(r *rank) {
		space := r.space(2 << 20)
		for _, c := range calls(elem.Float16, elem.Avg, 20011, r.Size()) {
			c.check(r, space)
		}
	})
}
