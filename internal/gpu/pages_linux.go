package gpu

import (
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/shared"
)

func createPages(bytes int, huge bool) (*pages, error) {
	file, err := shared.Create(bytes, huge)
	if err != nil {
		return nil, err
	}
	p := &pages{mem: file.Mem, name: pagesName{pid: os.Getpid(), fd: file.FD}}
	var stat unix.Stat_t
	if err := unix.Fstat(file.FD, &stat); err != nil {
		return nil, errors.Join(err, p.unmap())
	}
	p.name.device, p.name.inode = stat.Dev, stat.Ino
	return p, nil
}

// openPages maps the pages of a process that this one can see.
func openPages(name pagesName) (*pages, error) {
	path := fmt.Sprintf("/proc/%d/fd/%d", name.pid, name.fd)
	var stat unix.Stat_t
	if err := unix.Stat(path, &stat); err != nil || stat.Dev != name.device || stat.Ino != name.inode {
		return nil, fmt.Errorf("cannot see the shared memory of process %d", name.pid)
	}
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	mem, err := shared.Map(int(file.Fd()))
	return &pages{mem: mem}, err
}

func (p *pages) unmap() error {
	if p.name.pid != 0 {
		unix.Close(p.name.fd)
	}
	return shared.Unmap(p.mem)
}

// nap sleeps for less than the millisecond to which an idle Go scheduler rounds up.
func nap(d time.Duration) {
	t := unix.NsecToTimespec(int64(d))
	_ = unix.Nanosleep(&t, nil) // a signal only shortens it
}
