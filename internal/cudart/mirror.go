//go:build linux

package cudart

import (
	"bytes"
	"slices"

	"github.com/tutti/tutti/internal/gpu/driver"
)

// A mirror is the GPU memory that kernels use in the place of some pinned host memory.
//
// What the host has changed is sent before any work is queued or waited for, and what the GPU has changed is fetched
// after each wait. Both go by what the two last agreed on, so neither undoes the other's writes to other bytes.
type mirror struct {
	device     *device
	base, addr driver.Ptr // of its allocation, and of its first byte
	host       []byte
	agreed     []byte
}

// reflect gives p a mirror in a new allocation, which is zero.
func (p *pinned) reflect(d *device, base, addr driver.Ptr) error {
	host := list[byte](p.addr, int(p.bytes))
	p.mirror = &mirror{device: d, base: base, addr: addr, host: host, agreed: make([]byte, len(host))}
	d.mirrors = append(d.mirrors, p.mirror)
	return p.mirror.send(p.mirror.changes(true))
}

func (m *mirror) close() error {
	d := m.device
	d.mirrors = slices.DeleteFunc(d.mirrors, func(other *mirror) bool { return other == m })
	return d.gpu.Free(m.base)
}

type run struct{ from, to int }

// differences calls yield for the runs of bytes in which a and b differ, in order. If coarse, it rounds them to pieces.
func differences(a, b []byte, coarse bool, yield func(run)) {
	const piece = 4096
	for from := 0; from < len(a); from += piece {
		to := min(from+piece, len(a))
		if bytes.Equal(a[from:to], b[from:to]) {
			continue
		}
		for i := from; i < to; {
			for !coarse && i < to && a[i] == b[i] {
				i++
			}
			start := i
			for i < to && (coarse || a[i] != b[i]) {
				i++
			}
			if i > start {
				yield(run{start, i})
			}
		}
	}
}

// mostRuns is how many exact runs are sent one by one. For more it is quicker to wait, and send whole pieces.
const mostRuns = 256

// changes returns what the host has written.
func (m *mirror) changes(coarse bool) (runs []run) {
	differences(m.host, m.agreed, coarse, func(r run) {
		if last := len(runs) - 1; last >= 0 && runs[last].to == r.from {
			runs[last].to = r.to
		} else {
			runs = append(runs, r)
		}
	})
	return runs
}

func (m *mirror) send(runs []run) error {
	side := m.device.side
	for _, r := range runs {
		side.queued++
		copy(m.agreed[r.from:r.to], m.host[r.from:r.to])
		if err := m.device.gpu.UploadAsync(side.handle, m.addr+driver.Ptr(r.from), m.agreed[r.from:r.to]); err != nil {
			return err
		}
	}
	return nil
}

// publish sends what the host has written. Whole pieces may go only while no work can be writing to their other bytes.
func (d *device) publish() error {
	exact, waited := d.stale, false
	for i := 0; i < len(d.mirrors); i++ {
		m := d.mirrors[i]
		runs := m.changes(!exact)
		if exact && !waited && len(runs) > mostRuns {
			if err := d.drain(); err != nil {
				return err
			}
			exact, waited, i = d.raced(), true, -1 // the list may have changed meanwhile
			continue
		}
		if err := m.send(runs); err != nil {
			return err
		}
	}
	return nil
}

// beginWrite precedes work that is queued without the lock. No wait of another thread covers that work, so the mirrors
// stay stale until endWrite.
func (d *device) beginWrite() { d.writers, d.stale = d.writers+1, true }
func (d *device) endWrite()   { d.writers-- }

// writing is unlocked for a call that queues work.
func (d *device) writing(work func() error) error {
	d.beginWrite()
	defer d.endWrite()
	return unlocked(work)
}

// raced reports whether any work is being queued, or has been since its stream was last waited for.
func (d *device) raced() bool {
	for s := range d.streams {
		if !s.now().passed() {
			return true
		}
	}
	return d.writers > 0
}

// collect fetches what the GPU has written.
func (d *device) collect() error {
	if !d.stale || len(d.mirrors) == 0 {
		return nil
	}
	fetched := make([][]byte, len(d.mirrors))
	for i, m := range d.mirrors {
		fetched[i] = make([]byte, len(m.host))
		if err := d.gpu.DownloadAsync(d.side.handle, fetched[i], m.addr); err != nil {
			return err
		}
	}
	if err := d.gpu.Sync(d.side.handle); err != nil {
		return err
	}
	for i, m := range d.mirrors {
		differences(fetched[i], m.agreed, false, func(r run) { copy(m.host[r.from:r.to], fetched[i][r.from:r.to]) })
		m.agreed = fetched[i]
	}
	d.stale = d.raced()
	return nil
}
