package shm

import (
	"github.com/tutti/tutti/internal/contest"
	"github.com/tutti/tutti/internal/reduce"
)

type storeChoice struct {
	stores  contest.Contest // cached against non-temporal
	untimed int             // bytes until the next round of it
}

func (w *storeChoice) copy(to, body []byte) {
	if len(body) < 8<<10 {
		reduce.Copy(to, body, false)
		return
	}
	if w.untimed -= len(body); w.untimed > 0 {
		reduce.Copy(to, body, w.stores.Leader() == 1)
		return
	}
	way, began := w.stores.Next(128), contest.Now()
	reduce.Copy(to, body, way == 1)
	w.stores.Record(way, contest.Now()-began, len(body))
	w.untimed = 128 << 10
}
