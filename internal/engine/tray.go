package engine

import (
	"errors"
	"log/slog"
	"time"

	"github.com/tutti/tutti/internal/reduce"
	"github.com/tutti/tutti/internal/shared"
)

// A tray is mapped memory that stands in for a rank's ordinary buffers in a fusion. It has a slot for each
// rank. The owner puts a piece of that rank's share there, and finds the result in its place.
//
// So a cache line goes to a peer and back once for an operand and its result, where a link's rings would move
// it twice as often: each writer has to take its lines back from the reader.
type tray []byte

// Tuned with 2 and with 8 ranks on two cores of an Ice Lake Xeon.
const (
	traySize     = 512 << 10
	maxSlot      = 128 << 10
	maxTrayRanks = 16
)

// slotSize returns the bytes of a slot among so many ranks: whole pages.
func slotSize(ranks int) int { return min(traySize/min(ranks, maxTrayRanks)&^(page-1), maxSlot) }

func (t tray) slot(rank, size int) []byte { return t[rank*size:][:size] }

// fillTray puts the current piece of each peer's share in the tray, if there is one.
func (f *fusion) fillTray() {
	for i := 0; f.tray != nil && i < len(f.peers); i++ {
		from, to := f.span(f.peers[i].rank)
		reduce.Copy(f.tray.slot(f.peers[i].rank, f.piece), f.src[from:to], false)
	}
}

// emptyTray takes their results out.
func (f *fusion) emptyTray() {
	for i := 0; f.tray != nil && i < len(f.peers); i++ {
		from, to := f.span(f.peers[i].rank)
		reduce.Copy(f.dst[from:to], f.tray.slot(f.peers[i].rank, f.piece)[:to-from], f.spec.Stream)
	}
}

// trays are those of one rank.
type trays struct {
	free    []tray
	taken   int
	refused time.Time // when the process last could have no more shared memory
}

const (
	maxTrays  = 4 // each holds a descriptor; further calls at the same time run their plans
	trayRetry = time.Second
)

// get returns nil if there is none to be had.
func (ts *trays) get(log *slog.Logger) (t tray) {
	if n := len(ts.free) - 1; n >= 0 {
		t, ts.free = ts.free[n], ts.free[:n]
	} else if t = ts.create(log); t == nil {
		return nil
	}
	ts.taken++
	return t
}

// isNext reports whether get would return t.
func (ts *trays) isNext(t tray) bool {
	n := len(ts.free) - 1
	return n >= 0 && &ts.free[n][0] == &t[0]
}

func (ts *trays) create(log *slog.Logger) tray {
	if ts.taken == maxTrays || time.Since(ts.refused) < trayRetry {
		return nil
	}
	t, err := shared.Alloc(traySize)
	if err != nil {
		log.Debug("no tray", "error", err)
		ts.refused = time.Now()
	}
	return t
}

// put takes back a tray. One from a failed call is destroyed, since a peer may yet write to it.
func (ts *trays) put(t tray, failed bool) {
	if ts.taken--; failed {
		_ = shared.Free(t) // nobody holds it
	} else {
		ts.free = append(ts.free, t)
	}
}

func (ts *trays) close() (err error) {
	for _, t := range ts.free {
		err = errors.Join(err, shared.Free(t))
	}
	ts.free = nil
	return err
}
