package mem

import (
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/shared"
)

// CreatePages makes pages that other processes can open, until Hide.
func CreatePages(bytes int, huge bool) (*Pages, error) {
	file, err := shared.Create(bytes, huge)
	if err != nil {
		return nil, err
	}
	p := &Pages{Mem: file.Mem, Name: PagesName{pid: os.Getpid(), fd: file.FD}}
	var stat unix.Stat_t
	if err := unix.Fstat(file.FD, &stat); err != nil {
		return nil, errors.Join(err, p.Close())
	}
	p.Name.device, p.Name.inode = stat.Dev, stat.Ino
	return p, nil
}

func (name PagesName) path() string { return fmt.Sprintf("/proc/%d/fd/%d", name.pid, name.fd) }

// Held reports whether this process can see that the maker of the pages still offers them.
func (name PagesName) Held() bool {
	var stat unix.Stat_t
	return unix.Stat(name.path(), &stat) == nil && stat.Dev == name.device && stat.Ino == name.inode
}

// OpenPages maps the pages of a process that this one can see.
func OpenPages(name PagesName) (*Pages, error) {
	if !name.Held() {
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
	return &Pages{Mem: mem}, nil
}

// Hide gives up the descriptor through which others open p.
func (p *Pages) Hide() {
	if p.Name.pid != 0 {
		unix.Close(p.Name.fd)
	}
	p.Name = PagesName{}
}

func (p *Pages) unmap() error { return shared.Unmap(p.Mem) }

// sleep sleeps for less than the millisecond to which an idle Go scheduler rounds up.
func sleep(d time.Duration) {
	t := unix.NsecToTimespec(int64(d))
	_ = unix.Nanosleep(&t, nil) // a signal only shortens it
}
