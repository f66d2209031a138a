package checkpoint

import (
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/kv/disk"
)

// Two stores in one folder would remove each other's checkpoints. So a store takes the lock file alone, writes its
// session there, and from then on shares the lock among its processes, any of which may die. Where the file system has
// no locks, that keeps nobody out.
const lockName = ".lock"

// claimTime is how long a store that has just been closed may take to let go of its folder.
const claimTime = 5 * time.Second

// Claim makes the folder if there is none, and keeps other stores out of it until release is called or the process ends.
func (f Folder) Claim(session string) (release func(), err error) {
	if Is(string(f)) {
		return nil, fmt.Errorf("%s is one checkpoint; name the folder that holds it, and move newer ones away to go back to it", f)
	}
	if err := disk.MakeDir(string(f)); err != nil {
		return nil, err
	}
	// NFS passes a lock on to other hosts only for a plain file that is open for writing.
	lock, err := os.OpenFile(f.join(lockName), os.O_RDWR|os.O_CREATE, 0o666)
	if err != nil { // the folder is read-only or full, or the file another user's
		session = ""
		lock, err = os.Open(f.join(lockName))
	}
	if err != nil {
		return func() {}, nil
	}
	for start := time.Now(); taken(lock, unix.LOCK_EX); time.Sleep(10 * time.Millisecond) {
		if time.Since(start) > claimTime {
			lock.Close()
			return nil, f.inUse()
		}
	}
	if session == "" {
		return f.share(lock, "")
	} else if lock.Truncate(0) == nil {
		_, _ = lock.WriteAt([]byte(session), 0) // on a full disk it stays empty, which contradicts nobody
	}
	return f.share(lock, session)
}

// Join is Claim for a further process of the session that has claimed the folder.
func (f Folder) Join(session string) (release func(), err error) {
	lock, err := os.OpenFile(f.join(lockName), os.O_RDWR, 0)
	if err != nil {
		session = ""
		lock, err = os.Open(f.join(lockName))
	}
	if err != nil {
		return func() {}, nil
	}
	return f.share(lock, session)
}

func (f Folder) share(lock *os.File, session string) (release func(), err error) {
	release = sync.OnceFunc(func() {
		_ = unix.Flock(int(lock.Fd()), unix.LOCK_UN) // closing would not do while a forked child shares the descriptor
		lock.Close()
	})
	refused := taken(lock, unix.LOCK_SH)
	owner, _ := io.ReadAll(io.NewSectionReader(lock, 0, 1<<10))
	if refused || session != "" && len(owner) > 0 && string(owner) != session {
		release()
		return nil, f.inUse()
	}
	return release, nil
}

func taken(lock *os.File, how int) bool {
	for {
		if err := unix.Flock(int(lock.Fd()), how|unix.LOCK_NB); err != unix.EINTR {
			return err == unix.EWOULDBLOCK
		}
	}
}

func (f Folder) inUse() error {
	return fmt.Errorf("another store is using %s; give each a folder of its own", f)
}
