package checkpoint

import (
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/kv/disk"
)

const lockName = ".lock"

// claimTime is how long a store that has just been closed may take to let go of its folder.
const claimTime = 5 * time.Second

// Claim makes the folder if there is none, and keeps other stores out of it until release is called or the process
// ends. Two would remove each other's checkpoints. Where the file system has no locks, it keeps nobody out.
func (f Folder) Claim() (release func(), err error) {
	if Is(string(f)) {
		return nil, fmt.Errorf("%s is one checkpoint; name the folder that holds it, and move newer ones away to go back to it", f)
	}
	if err := disk.MakeDir(string(f)); err != nil {
		return nil, err
	}
	// NFS passes a lock on to other hosts only for a plain file that is open for writing.
	lock, err := os.OpenFile(f.join(lockName), os.O_RDWR|os.O_CREATE, 0o666)
	if err != nil { // the folder is read-only or full, or the file another user's
		lock, err = os.Open(f.join(lockName))
	}
	if err != nil {
		return func() {}, nil
	}
	taken := func() bool {
		err := unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB)
		return err == unix.EWOULDBLOCK || err == unix.EINTR
	}
	for start := time.Now(); taken(); time.Sleep(10 * time.Millisecond) {
		if time.Since(start) > claimTime {
			lock.Close()
			return nil, fmt.Errorf("another store is using %s; give each a folder of its own", f)
		}
	}
	return sync.OnceFunc(func() {
		_ = unix.Flock(int(lock.Fd()), unix.LOCK_UN) // closing would not do while a forked child shares the descriptor
		lock.Close()
	}), nil
}
