package observe

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

var errLocked = errors.New("another process keeps it locked")

// staleTime is how long one holder may keep a lock folder before it is taken to have died.
const staleTime = 10 * time.Second

// A fileLock keeps processes from writing a file at once. Lustre and NFS may be mounted without flock; there the lock is
// a folder beside the file.
type fileLock struct {
	file   *os.File
	holder time.Time // the date of the folder that was last seen
	since  time.Time // when that was first seen, by this host's clock
}

// do runs fn under the lock, for which it waits so long.
func (l *fileLock) do(patience time.Duration, fn func() error) error {
	unlock, err := l.try()
	for began := time.Now(); err == errLocked && time.Since(began) < patience; {
		time.Sleep(time.Millisecond)
		unlock, err = l.try()
	}
	if err != nil {
		return fmt.Errorf("locking %s: %w", l.file.Name(), err)
	}
	return errors.Join(fn(), unlock())
}

func (l *fileLock) try() (unlock func() error, err error) {
	fd := int(l.file.Fd())
	switch err := unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB); err {
	case unix.EWOULDBLOCK:
		return nil, errLocked
	case unix.ENOSYS, unix.ENOLCK, unix.EOPNOTSUPP:
		return l.tryFolder()
	default:
		return func() error { return unix.Flock(fd, unix.LOCK_UN) }, err
	}
}

func (l *fileLock) tryFolder() (unlock func() error, err error) {
	folder := l.file.Name() + ".lock"
	if err = os.Mkdir(folder, 0o777); err == nil {
		// NFS passes changes on when a file is synced, and looks for them when it is opened.
		if again, err := os.Open(l.file.Name()); err == nil {
			again.Close()
		}
		return func() error { return errors.Join(l.file.Sync(), os.Remove(folder)) }, nil
	} else if !errors.Is(err, fs.ErrExist) {
		return nil, err
	}
	if info, err := os.Stat(folder); err == nil && !info.ModTime().Equal(l.holder) {
		l.holder, l.since = info.ModTime(), time.Now()
	} else if err == nil && time.Since(l.since) > staleTime {
		_ = os.Remove(folder) // or another rank has
	}
	return nil, errLocked
}
