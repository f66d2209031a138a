package rdma

import (
	"errors"
	"fmt"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/transport"
	"github.com/tutti/tutti/internal/transport/rdma/verbs"
)

// A Get keeps readDepth reads of maxRead bytes in flight: enough to hide a round trip on any network.
const (
	maxRead   = 1 << 20
	readDepth = 2
)

// direct is the part of a link that moves bytes with no copy. The receiver's card always does it.
// A window's Key is the card's, its Place an address, and its Bound a length.
type direct struct {
	// Exposing.
	loop    verbs.Path
	serial  uint64
	exports map[uint64]export
	retired []*verbs.Window // never bound again, since the peer may yet use their last key
	warn    func(error)

	// Getting.
	reader     *verbs.QP // nil while control renews it
	generation int       // of reader; completions of earlier ones may still be queued
	chunk      int
	request    verbs.Request
	target     registration // of the Get under way, if there is one
	getting    uint64       // the serial of its window
	posted     int          // bytes, from the start of the caller's next p
	done       int          // of those
	refused    bool         // the peer's card no longer knows the key
}

func (l *link) newReader() (*verbs.QP, error) {
	return l.card.NewQP(l.cq, l.control.path, verbs.Shape{Sends: readDepth})
}

func (l *link) newResponder() (*verbs.QP, error) {
	return l.card.NewQP(l.cq, l.control.path, verbs.Shape{Access: verbs.RemoteRead})
}

func (l *link) Expose(p []byte, write bool) transport.Window {
	d := &l.direct
	if write || len(p) == 0 {
		return transport.Window{}
	}
	e, err := l.card.export(p, d.loop)
	if err != nil {
		d.cannotRegister(p, err)
		return transport.Window{}
	}
	d.serial++
	d.exports[d.serial] = e
	return transport.Window{Serial: d.serial, Place: uint64(buffer.Address(p)), Bound: uint64(len(p)), Key: uint64(e.key)}
}

func (d *direct) cannotRegister(p []byte, err error) {
	if d.warn != nil {
		d.warn(fmt.Errorf("%d bytes cannot be registered: %w", len(p), err))
	}
}

func (l *link) Withdraw(w transport.Window, early bool) {
	d := &l.direct
	e, ok := d.exports[w.Serial]
	if !ok {
		return
	}
	delete(d.exports, w.Serial)
	switch window := l.card.revoke(e); {
	case window == nil:
	case early:
		d.retired = append(d.retired, window)
	default:
		l.card.recycle(window)
	}
	if early {
		l.control.tellWithdrawn(w.Serial)
	}
}

func (l *link) Get(p []byte, w transport.Window, off int, _ bool) (n int, err error) {
	d := &l.direct
	if uint64(off+len(p)) > w.Bound {
		return 0, errors.New("the peer exposed less than it offered")
	}
	l.poll()
	if d.target.Region == nil && len(p) > 0 {
		if d.target, err = l.card.acquire(p, verbs.LocalWrite); err != nil {
			d.cannotRegister(p, err)
			return 0, transport.ErrRefused
		}
		d.getting = w.Serial
	}
	n, d.posted, d.done = d.done, d.posted-d.done, 0
	l.read(p[n:], w, off+n)
	switch {
	case n == len(p):
	case l.err != nil:
		err = l.err
	case d.refused:
		err = transport.ErrWithdrawn
	default:
		return n, nil
	}
	l.Abandon()
	return n, err
}

// read posts as many of the reads that fill p as may be in flight.
func (l *link) read(p []byte, w transport.Window, off int) {
	d := &l.direct
	if d.reader == nil {
		d.reader = l.control.renewed.Swap(nil)
	}
	for d.reader != nil && l.err == nil && !d.refused && d.posted < len(p) && d.posted <= (readDepth-1)*d.chunk {
		n := min(d.chunk, len(p)-d.posted)
		d.request = verbs.Request{
			ID: requestID(kindRead, d.generation, n), Opcode: verbs.Read, Signaled: true,
			Local: p[d.posted:][:n], LocalKey: d.target.LocalKey, Remote: w.Place + uint64(off+d.posted), RemoteKey: uint32(w.Key),
		}
		l.fail(d.reader.Post(&d.request))
		d.posted += n
	}
	d.request.Local = nil
}

func (l *link) onRead(status verbs.Status, generation, bytes int) {
	switch d := &l.direct; {
	case generation != d.generation || d.refused:
	case status == verbs.Success:
		d.done += bytes
	case status == verbs.AccessRefused, l.control.wasWithdrawn(d.getting):
		d.refused = true
	default:
		l.fail(l.statusError(status))
	}
}

// getReady reports whether Get has something to do.
func (l *link) getReady() bool {
	d := &l.direct
	return d.done > 0 || d.refused || d.target.Region != nil && l.control.renewed.Load() != nil
}

// Abandon stops the reads that are in flight, in the only way there is: it ends their connection.
func (l *link) Abandon() {
	d := &l.direct
	if d.posted > d.done {
		l.fail(d.reader.Close())
		d.reader = nil
		d.generation++
		if l.err == nil {
			l.fail(l.askForReader())
		}
	}
	d.target.end()
	d.target, d.posted, d.done, d.refused = registration{}, 0, 0, false
}

// Put is never called, since Expose gives no window for writing.
func (l *link) Put(transport.Window, int, []byte, bool) (int, error) {
	return 0, errors.New("the peer named memory that it cannot have exposed for writing")
}

func (l *link) closeDirect() error {
	d := &l.direct
	err := d.reader.Close()
	d.target.end()
	for _, e := range d.exports {
		if w := l.card.revoke(e); w != nil {
			d.retired = append(d.retired, w)
		}
	}
	clear(d.exports)
	for _, w := range d.retired {
		err = errors.Join(err, w.Close())
	}
	return err
}
