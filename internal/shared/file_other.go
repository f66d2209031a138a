//go:build !linux

package shared

import "golang.org/x/sys/unix"

// A File is plain mapped memory here, where ranks talk only by TCP.
type File struct {
	Mem []byte
}

// Create makes size zeroed bytes.
func Create(size int, _ bool) (*File, error) {
	mem, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	return &File{Mem: mem}, err
}

func createWithinLimit(size int) (*File, error) {
	if err := room.take(size); err != nil {
		return nil, err
	}
	return Create(size, true)
}

func (f *File) leavesRoom() error     { return nil }
func (f *File) renew() (*File, error) { return nil, nil } // no peer maps it, so it can stay
func (f *File) destroy() error        { return unix.Munmap(f.Mem) }
