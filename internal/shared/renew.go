package shared

import (
	"sync"
	"sync/atomic"
)

// A peer that has been cut off may wake at any time and write through a window that it had. Renew takes the pages
// from under it, and waits for no call that uses the segment, since such a call may be waiting for the renewer:
//
//   - Calls touch a segment only under their User's lock, and Renew has all those locks.
//   - A window that is open while the lock is free has a Pin, which keeps the file that the window names.
//   - When such a window closes, what the peer wrote through it is carried over to the segment's new file.

// A backing is one of the files that a segment has had.
type backing struct {
	id   uint64
	file *File
	refs atomic.Int32 // pins, and one for being the segment's

	mu       sync.Mutex
	watchers map[Watcher]struct{}
}

func newBacking(file *File) *backing {
	b := &backing{id: lastID.Add(1), file: file}
	b.refs.Store(1)
	return b
}

func (b *backing) release() {
	if b.refs.Add(-1) == 0 {
		_ = b.destroy() // it cannot fail on a whole mapping
	}
}

func (b *backing) destroy() error {
	b.mu.Lock()
	watchers := b.watchers
	b.watchers = nil
	b.mu.Unlock()
	for w := range watchers {
		w.Drop(b.id)
	}
	return b.file.destroy()
}

// A User runs calls on segments.
type User interface {
	// Pause takes the lock under which it touches segments, and stops any device that is writing to s. It must not
	// wait for a peer.
	Pause(s *Segment)

	// Resume releases that lock. Windows on s that have no Pin are no longer valid.
	Resume()
}

var (
	renewal sync.Mutex // guards users; it comes before their locks, and they before registry
	users   = map[User]struct{}{}
)

// AddUser has u paused for each renewal, until RemoveUser. The caller of either must not have u's lock.
func AddUser(u User) {
	renewal.Lock()
	defer renewal.Unlock()
	users[u] = struct{}{}
}

// RemoveUser undoes AddUser.
func RemoveUser(u User) {
	renewal.Lock()
	defer renewal.Unlock()
	delete(users, u)
}

// Renew moves the segment's contents to fresh pages at the same address, so that a peer that still maps the old
// ones can no longer change it. Only Users may be writing to it meanwhile, and the caller must have no User's lock.
func (s *Segment) Renew() error {
	renewal.Lock()
	defer renewal.Unlock()
	for u := range users {
		u.Pause(s)
		defer u.Resume()
	}
	registry.Lock()
	defer registry.Unlock()
	if s.holds.Load() == freed {
		return nil
	}
	old := s.current.Load()
	fresh, err := old.file.renew()
	if fresh == nil {
		return err
	}
	s.current.Store(newBacking(fresh))
	old.release()
	return nil
}

// A Pin keeps the file that a window names for as long as a peer may use the window. The zero Pin does nothing.
// Its segment must stay held, and all that is done with it needs the lock of a User.
type Pin struct {
	segment *Segment
	backing *backing
}

// PinOf pins the present file of the segment that contains p. For other memory it returns the zero Pin.
func PinOf(p []byte) Pin {
	s := Find(p)
	if s == nil {
		return Pin{}
	}
	b := s.current.Load()
	b.refs.Add(1)
	return Pin{s, b}
}

// Collect is for a part of the segment that the peer has finished writing through the window. If the segment has
// been renewed meanwhile, it fetches those bytes from the old file.
func (p *Pin) Collect(written []byte) {
	if p.backing != nil && p.backing != p.segment.current.Load() && len(written) > 0 {
		copy(written, p.backing.file.Mem[p.segment.Offset(written):])
	}
}

// Release makes p the zero Pin. A file that the segment no longer has goes with its last one.
func (p *Pin) Release() {
	if p.backing != nil {
		p.backing.release()
		*p = Pin{}
	}
}
