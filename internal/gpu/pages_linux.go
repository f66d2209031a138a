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
		return nil, errors.Join(err, p.Close())
	}
	p.name.device, p.name.inode = stat.Dev, stat.Ino
	return p, nil
}

func (name pagesName) path() string { return fmt.Sprintf("/proc/%d/fd/%d", name.pid, name.fd) }

// held reports whether this process can see that the maker of the pages still offers them.
func (name pagesName) held() bool {
	var stat unix.Stat_t
	return unix.Stat(name.path(), &stat) == nil && stat.Dev == name.device && stat.Ino == name.inode
}

// openPages maps the pages of a process that this one can see.
func openPages(name pagesName) (*pages, error) {
	if !name.held() {
		return nil, fmt.Errorf("cannot see the shared memory of process %d", name.pid)
	}
	file, err := os.OpenFile(name.path(), os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	mem, err := shared.Map(int(file.Fd()))
	if err != nil {
		return nil, err
	}
	return &pages{mem: mem}, nil
}

// hide gives up the descriptor through which others open p.
func (p *pages) hide() {
	if p.name.pid != 0 {
		unix.Close(p.name.fd)
	}
	p.name = pagesName{}
}

func (p *pages) unmap() error { return shared.Unmap(p.mem) }

// nap sleeps for less than the millisecond to which an idle Go scheduler rounds up.
func nap(d time.Duration) {
	t := unix.NsecToTimespec(int64(d))
	_ = unix.Nanosleep(&t, nil) // a signal only shortens it
}
