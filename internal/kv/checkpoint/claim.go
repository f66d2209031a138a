package checkpoint

import (
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// claimTime is how long a store that has just been closed may take to let go of its folder.
const claimTime = 5 * time.Second

// Claim makes the folder if there is none, and keeps other stores out of it until release is called or the process
// ends. Two would remove each other's checkpoints. Where the file system has no locks, it keeps nobody out.
func (f Folder) Claim() (release func(), err error) {
	if Is(string(f)) {
		return nil, fmt.Errorf("%s is one checkpoint; name the folder that holds it, and move newer ones away to go back to it", f)
	}
	if err := f.create(); err != nil {
		return nil, err
	}
	dir, err := os.Open(string(f))
	if err != nil {
		return nil, err
	}
	for start := time.Now(); unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB) == unix.EWOULDBLOCK; time.Sleep(10 * time.Millisecond) {
		if time.Since(start) > claimTime {
			dir.Close()
			return nil, fmt.Errorf("another store is using %s; give each a folder of its own", f)
		}
	}
	return sync.OnceFunc(func() {
		_ = unix.Flock(int(dir.Fd()), unix.LOCK_UN) // closing would not do while a forked child shares the descriptor
		dir.Close()
	}), nil
}
