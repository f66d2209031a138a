package shm

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/reduce"
	"github.com/tutti/tutti/internal/shared"
	"github.com/tutti/tutti/internal/transport"
)

// step is the most bytes that one Get or Put moves.
const step = 256 << 10

// An exportTable is what one end tells the other about its windows. It changes only on rare events, so the
// peer reads it from its cache.
type exportTable struct {
	drops       atomic.Uint64 // changes when this end has sent noteDrop, or needs room to
	losses      atomic.Uint64 // counts the other's segments that this end could not map
	withdrawals atomic.Uint64
	_           [104]byte
	withdrawn   [2048]atomic.Uint64 // the serials of the latest early withdrawals
}

// direct implements transport.Mapper.
//
// A window's Key is the id of a segment, which the peer maps, and its Place an offset in that. Bound is
// exportTable.withdrawals when the window was made.
type direct struct {
	socket       socket
	mine, theirs *exportTable
	serial       uint64

	// In front of the two maps, by the low bits of a segment's id. Ids are never used again.
	recent [16]struct {
		exported export
		mapped   uint64
		mem      []byte
	}

	mapped  map[uint64][]byte // the peer's segments
	mapErr  error             // why one of them is missing
	dropped []uint64          // those to unmap once nothing refers to them
	drops   uint64            // theirs.drops, when it was last acted on

	mu       sync.Mutex        // Drop comes from any goroutine
	exported map[uint64]export // this end's segments that the peer maps; nil once closed
	untold   []uint64          // freed ones, for whose noteDrop the socket had no room
	behind   atomic.Bool       // there are some
}

// An export is a segment whose file has been sent. If the peer has lost any file since, as it does while it is out of
// descriptors, that may have been this one, so it is sent again.
type export struct {
	segment    *shared.Segment
	id, losses uint64
}

// Expose takes only mapped memory. The kernel could copy any other, but no faster than a ring does.
func (d *direct) Expose(p []byte, _ bool) transport.Window {
	s := shared.Find(p)
	if s == nil || !d.share(s) {
		return transport.Window{}
	}
	d.serial++
	return transport.Window{Serial: d.serial, Key: s.ID(), Place: uint64(s.Offset(p)), Bound: d.mine.withdrawals.Load()}
}

// share makes sure that the peer has, or is about to get, the segment's file.
func (d *direct) share(s *shared.Segment) bool {
	recent := &d.recent[s.ID()%uint64(len(d.recent))]
	l := export{s, s.ID(), d.theirs.losses.Load()}
	if recent.exported != l && d.sendFile(l) {
		recent.exported = l
	}
	return recent.exported == l
}

func (d *direct) sendFile(l export) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if s := l.segment; d.exported[s.ID()] != l {
		if !d.socket.send(note{noteMap, s.ID()}, unix.UnixRights(s.File().FD)) {
			return false
		}
		d.exported[s.ID()] = l
		s.Watch(d)
	}
	return true
}

// Drop implements shared.Watcher.
func (d *direct) Drop(id uint64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if _, ok := d.exported[id]; ok {
		delete(d.exported, id)
		d.untold = append(d.untold, id)
		d.tellDrops()
	}
}

// tellDrops sends as many notes as the socket takes, and has the peer read them. The caller holds mu.
func (d *direct) tellDrops() {
	for len(d.untold) > 0 && d.socket.send(note{noteDrop, d.untold[0]}, nil) {
		d.untold = d.untold[1:]
	}
	d.behind.Store(len(d.untold) > 0)
	d.mine.drops.Add(1)
}

func (d *direct) Withdraw(w transport.Window, early bool) {
	if early {
		n := d.mine.withdrawals.Load()
		d.mine.withdrawn[n%uint64(len(d.mine.withdrawn))].Store(w.Serial)
		d.mine.withdrawals.Store(n + 1)
	}
}

func (d *direct) Exposed(w transport.Window) bool {
	// Go's atomic loads do not keep earlier plain loads before them on arm64; a read-modify-write does.
	if runtime.GOARCH != "amd64" {
		var fence atomic.Uint32
		fence.Add(1)
	}
	kept := uint64(len(d.theirs.withdrawn))
	for i := w.Bound; i < d.theirs.withdrawals.Load(); i++ {
		if d.theirs.withdrawn[i%kept].Load() == w.Serial || d.theirs.withdrawals.Load()-i >= kept {
			return false
		}
	}
	return true
}

func (d *direct) Map(w transport.Window, n int) ([]byte, error) {
	id := w.Key
	recent := &d.recent[id%uint64(len(d.recent))]
	if recent.mapped != id || recent.mem == nil {
		if d.mapped[id] == nil {
			d.readNotes()
		}
		recent.mapped, recent.mem = id, d.mapped[id]
	}
	switch mem, place := recent.mem, w.Place; {
	case mem != nil && place <= uint64(len(mem)) && n <= len(mem)-int(place):
		return mem[place:][:n], nil
	case !d.Exposed(w):
		return nil, transport.ErrWithdrawn
	case d.mapErr != nil:
		return nil, fmt.Errorf("%w: %w", transport.ErrRefused, d.mapErr)
	}
	return nil, errors.New("the peer named memory that it has not shared")
}

func (d *direct) Get(p []byte, w transport.Window, off int, stream bool) (int, error) {
	p = p[:min(len(p), step)]
	mem, err := d.Map(w, off+len(p))
	if err != nil {
		return 0, err
	}
	if reduce.Copy(p, mem[off:], stream); !d.Exposed(w) {
		return 0, transport.ErrWithdrawn
	}
	return len(p), nil
}

func (d *direct) Put(w transport.Window, off int, p []byte, stream bool) (int, error) {
	p = p[:min(len(p), step)]
	mem, err := d.Map(w, off+len(p))
	if err != nil {
		return 0, err
	}
	if !d.Exposed(w) {
		return 0, transport.ErrWithdrawn
	}
	reduce.Copy(mem[off:], p, stream)
	return len(p), nil
}

func (d *direct) Abandon() {} // nothing goes on between calls

// readNotes empties the socket, and reports whether it is still open.
func (d *direct) readNotes() bool {
	for {
		n, control, errno := d.socket.receive()
		switch {
		case errno != 0:
			return errno == unix.EAGAIN || errno == unix.EINTR
		case n.kind == noteDrop:
			d.dropped = append(d.dropped, n.segment)
		case n.kind == noteMap:
			d.onMap(n.segment, control)
		}
	}
}

func (d *direct) onMap(id uint64, control []byte) {
	switch mem, err := mapRights(control); {
	case d.mapped[id] == nil && err == nil:
		d.mapped[id] = mem
	case d.mapped[id] == nil:
		d.mapErr = err
		d.mine.losses.Add(1)
	case err == nil:
		_ = shared.Unmap(mem) // it was sent again in case it had been lost
	}
}

// tidy unmaps the segments that the peer has freed, and goes on telling it of this end's.
func (d *direct) tidy() {
	if d.behind.Load() {
		d.mu.Lock()
		d.tellDrops()
		d.mu.Unlock()
	}
	drops := d.theirs.drops.Load()
	if drops == d.drops {
		return
	}
	d.drops = drops
	d.readNotes()
	for _, id := range d.dropped {
		if mem, ok := d.mapped[id]; ok {
			delete(d.mapped, id)
			d.recent[id%uint64(len(d.recent))].mapped = 0
			_ = shared.Unmap(mem) // cannot fail on a whole mapping
		}
	}
	d.dropped = d.dropped[:0]
}

func (d *direct) close() error {
	d.mine.withdrawals.Add(uint64(len(d.mine.withdrawn))) // too many to look up, so all windows count as withdrawn
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, l := range d.exported {
		l.segment.Unwatch(d)
	}
	d.exported = nil
	err := unix.Close(d.socket.fd)
	for _, mem := range d.mapped {
		err = errors.Join(err, shared.Unmap(mem))
	}
	return err
}
