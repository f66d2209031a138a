package rdma

import (
	"errors"
	"slices"

	"github.com/tutti/tutti/internal/transport"
	"github.com/tutti/tutti/internal/transport/rdma/verbs"
)

// Reads take turns at the lanes, each a connection, since a card spreads connections over its engines and a fabric over
// its paths. Together they hold 4 MiB, which is 80 µs at 400 Gb/s.
const (
	lanes     = 2
	readDepth = 8 // of a lane
	maxReads  = lanes * readDepth
	maxRead   = 256 << 10
	maxGets   = 8
)

// laneSet has a connection for each lane.
type laneSet [lanes]*verbs.QP

func (l *link) newLanes(shape verbs.Shape) (set *laneSet, err error) {
	set = new(laneSet)
	for i := range set {
		if set[i], err = l.card.NewQP(l.cq, l.control.path, shape); err != nil {
			return nil, errors.Join(err, set.close())
		}
	}
	return set, nil
}

func (l *link) newReaders() (*laneSet, error) { return l.newLanes(verbs.Shape{Sends: readDepth}) }

func (l *link) newResponders() (*laneSet, error) {
	return l.newLanes(verbs.Shape{Access: verbs.RemoteRead})
}

func (s *laneSet) addresses() (all *[lanes]verbs.Address) {
	all = new([lanes]verbs.Address)
	for i, qp := range s {
		all[i] = qp.Address
	}
	return all
}

func (s *laneSet) connect(path verbs.Path, peers *[lanes]verbs.Address) (err error) {
	for i := 0; i < lanes && err == nil; i++ {
		err = s[i].Connect(path, peers[i])
	}
	return err
}

// close does nothing on nil.
func (s *laneSet) close() (err error) {
	for i := 0; s != nil && i < lanes; i++ {
		err = errors.Join(err, s[i].Close())
	}
	return err
}

// reading is the part of a link that reads the peer's windows.
//
//   - Gets are posted in their order, and their reads are counted in that order, whichever lane is quicker.
//   - Reads in flight can be stopped only by ending their connections. The gets that remain then start again from the
//     bytes that were counted, on new ones.
type reading struct {
	readers    *laneSet // nil while control renews them
	generation int      // of readers; completions of earlier ones may still be queued
	chunk      int
	request    verbs.Request
	gets       []get

	flight          [maxReads]read // by their number, modulo its length
	posted, counted int            // reads
}

// A get is the rest of a window on its way into a buffer.
type get struct {
	window  transport.Window
	target  registration
	p       []byte // what Get has yet to report,
	off     int    // and where that begins in the window
	posted  int    // bytes of p
	done    int    // of those
	refused bool   // the peer's card no longer knows the key
}

// A read is one request.
type read struct {
	serial uint64 // of its window
	bytes  int
	done   bool
}

func (r *reading) find(serial uint64) int {
	return slices.IndexFunc(r.gets, func(g get) bool { return g.window.Serial == serial })
}

// begin returns the index of a window's get, which it adds if it is new.
func (l *link) begin(p []byte, w transport.Window, off int) (int, error) {
	r := &l.reading
	if i := r.find(w.Serial); i >= 0 {
		return i, nil
	}
	if uint64(off+len(p)) > w.Bound {
		return 0, errors.New("the peer exposed less than it offered")
	}
	target, err := l.card.acquire(p, verbs.LocalWrite)
	if err != nil {
		l.direct.cannotRegister(p, err)
		return 0, transport.ErrRefused
	}
	r.gets = append(r.gets, get{window: w, target: target, p: p, off: off})
	return len(r.gets) - 1, nil
}

func (l *link) Prefetch(p []byte, w transport.Window, off int) bool {
	r := &l.reading
	if r.find(w.Serial) >= 0 {
		return true
	} else if len(r.gets) == maxGets || r.posted-r.counted == maxReads {
		return false
	}
	_, err := l.begin(p, w, off) // Get meets the error again
	l.read()
	return err == nil
}

func (l *link) Get(p []byte, w transport.Window, off int, _ bool) (n int, err error) {
	r := &l.reading
	if len(p) == 0 {
		return 0, nil
	}
	l.poll()
	i, err := l.begin(p, w, off)
	if err != nil {
		return 0, err
	}
	l.read()
	g := &r.gets[i]
	n = g.done
	g.p, g.off, g.posted, g.done = g.p[n:], g.off+n, g.posted-n, 0
	switch {
	case len(g.p) == 0:
	case l.err != nil:
		l.Abandon()
		return n, l.err
	case g.refused:
		err = transport.ErrWithdrawn
	default:
		return n, nil
	}
	g.target.end()
	r.gets = slices.Delete(r.gets, i, i+1)
	return n, err
}

// read posts as many reads as may be in flight.
func (l *link) read() {
	r := &l.reading
	if r.readers == nil {
		r.readers = l.control.renewed.Swap(nil)
	}
	for i := range r.gets {
		for g := &r.gets[i]; r.readers != nil && l.err == nil && !g.refused && g.posted < len(g.p) && r.posted-r.counted < maxReads; {
			n, slot := min(r.chunk, len(g.p)-g.posted), r.posted%maxReads
			r.request = verbs.Request{
				ID: requestID(kindRead, r.generation, slot), Opcode: verbs.Read, Signaled: true, Local: g.p[g.posted:][:n],
				LocalKey: g.target.LocalKey, Remote: g.window.Place + uint64(g.off+g.posted), RemoteKey: uint32(g.window.Key),
			}
			l.fail(r.readers[slot%lanes].Post(&r.request))
			r.flight[slot] = read{serial: g.window.Serial, bytes: n}
			g.posted += n
			r.posted++
		}
	}
	r.request.Local = nil
}

func (l *link) onRead(status verbs.Status, generation, slot int) {
	r := &l.reading
	switch {
	case generation != r.generation:
	case status == verbs.Success:
		for r.flight[slot].done = true; r.counted < r.posted && r.flight[r.counted%maxReads].done; r.counted++ {
			oldest := &r.flight[r.counted%maxReads]
			r.gets[r.find(oldest.serial)].done += oldest.bytes
		}
	case l.noteWithdrawn():
	case status == verbs.AccessRefused:
		r.gets[r.find(r.flight[slot].serial)].refused = true
		l.stopReads()
	default:
		l.fail(l.statusError(status))
	}
}

// noteWithdrawn gives up the gets whose windows the peer says it has taken back, and reports whether that stopped any read.
func (l *link) noteWithdrawn() (stopped bool) {
	for i := range l.reading.gets {
		if g := &l.reading.gets[i]; !g.refused && l.control.wasWithdrawn(g.window.Serial) {
			g.refused, stopped = true, stopped || g.posted > g.done
		}
	}
	if stopped {
		l.stopReads()
	}
	return stopped
}

// stopReads ends those that are in flight.
func (l *link) stopReads() {
	r := &l.reading
	if r.posted == r.counted {
		return
	}
	l.fail(r.readers.close())
	r.readers, r.counted = nil, r.posted
	r.generation++
	for i := range r.gets {
		r.gets[i].posted = r.gets[i].done
	}
	if l.err == nil {
		l.fail(l.askForReaders())
	}
}

// getReady reports whether Get has something to do.
func (l *link) getReady() bool {
	r := &l.reading
	if len(r.gets) == 0 {
		return false
	}
	l.read()
	return r.gets[0].done > 0 || r.gets[0].refused
}

func (l *link) Abandon() {
	l.stopReads()
	l.reading.dropGets()
}

func (r *reading) dropGets() {
	for _, g := range r.gets {
		g.target.end()
	}
	r.gets = slices.Delete(r.gets, 0, len(r.gets))
}

func (r *reading) close() error {
	defer r.dropGets()
	return r.readers.close()
}
