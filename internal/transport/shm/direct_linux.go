package shm

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/reduce"
	"github.com/tutti/tutti/internal/shared"
	"github.com/tutti/tutti/internal/transport"
)

// The most bytes that one Get or Put moves. The kernel's copy has a fixed cost of about a microsecond.
const (
	mappedStep = 256 << 10
	kernelStep = 1 << 20
)

// An exportTable is what one end tells the other about its windows. It changes only on rare events, so the
// peer reads it from its cache.
type exportTable struct {
	nonce       uint64 // random; at nonceAt in this end's address space
	nonceAt     uint64
	canRead     atomic.Uint64 // 1 if the kernel lets this end read the other's memory
	drops       atomic.Uint64 // changes when this end has sent noteDrop, or needs room to
	losses      atomic.Uint64 // counts the other's segments that this end could not map
	withdrawals atomic.Uint64
	_           [80]byte
	withdrawn   [2048]atomic.Uint64 // the serials of the latest early withdrawals
}

// direct implements transport.Mapper.
//
// A window's Key is the id of a segment, which the peer maps, and its Place an offset in that. Other memory has the Key 0
// and its address as the Place, and the peer may only read it, through the kernel. Bound is exportTable.withdrawals when the
// window was made.
type direct struct {
	socket       socket
	mine, theirs *exportTable
	pid          int       // the peer, as this process's namespace knows it
	proven       time.Time // when it last was known to be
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

func (d *direct) introduce() {
	d.mapped, d.exported = map[uint64][]byte{}, map[uint64]export{}
	d.mine.nonce = rand.Uint64()
	d.mine.nonceAt = uint64(uintptr(unsafe.Pointer(&d.mine.nonce)))
}

// probe finds out whether the kernel lets this process read the peer's memory. Containers and Yama
// often do not.
func (d *direct) probe() {
	peer, err := unix.GetsockoptUcred(d.socket.fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil || peer.Pid == 0 {
		return
	}
	d.pid = int(peer.Pid)
	if d.prove() {
		d.mine.canRead.Store(1)
	}
}

// proofLasts is far less than it takes the kernel to come round to a dead process's id again.
const proofLasts = time.Millisecond

// prove reads the nonce, which shows that the process id still is the peer's.
func (d *direct) prove() bool {
	var nonce [8]byte
	now := time.Now()
	if !d.readProcess(nonce[:], d.theirs.nonceAt) || binary.NativeEndian.Uint64(nonce[:]) != d.theirs.nonce {
		return false
	}
	d.proven = now
	return true
}

// readPeer copies from the peer's address space. A proof with each copy would add a third to one of 64 KiB.
func (d *direct) readPeer(p []byte, addr uint64) bool {
	return d.readProcess(p, addr) && (time.Since(d.proven) < proofLasts || d.prove())
}

func (d *direct) readProcess(p []byte, addr uint64) bool {
	local, remote := unix.Iovec{Base: &p[0], Len: uint64(len(p))}, unix.RemoteIovec{Base: uintptr(addr), Len: len(p)}
	n, _, errno := unix.RawSyscall6(unix.SYS_PROCESS_VM_READV, uintptr(d.pid),
		uintptr(unsafe.Pointer(&local)), 1, uintptr(unsafe.Pointer(&remote)), 1, 0)
	return errno == 0 && int(n) == len(p)
}

func (d *direct) Expose(p []byte, write bool) (w transport.Window) {
	switch s := shared.Find(p); {
	case s != nil && d.share(s):
		w.Key, w.Place = s.ID(), uint64(s.Offset(p))
	case !write && d.theirs.canRead.Load() != 0:
		w.Place = uint64(buffer.Address(p))
	default:
		return w
	}
	d.serial++
	w.Serial, w.Bound = d.serial, d.mine.withdrawals.Load()
	return w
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
	read := true
	if w.Mappable() {
		p = p[:min(len(p), mappedStep)]
		mem, err := d.Map(w, off+len(p))
		if err != nil {
			return 0, err
		}
		reduce.Copy(p, mem[off:], stream)
	} else {
		p = p[:min(len(p), kernelStep)]
		read = d.readPeer(p, w.Place+uint64(off))
	}
	if !d.Exposed(w) {
		return 0, transport.ErrWithdrawn
	}
	if !read {
		d.mine.canRead.Store(0)
		return 0, transport.ErrRefused
	}
	return len(p), nil
}

func (d *direct) Put(w transport.Window, off int, p []byte, stream bool) (int, error) {
	p = p[:min(len(p), mappedStep)]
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
