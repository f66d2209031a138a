package shared

import (
	"errors"
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// HugePage is the size of a transparent huge page on the usual kernels.
const HugePage = 2 << 20

// A File is a mapped memfd. It has no name that could outlive the process, and a sealed size, so that
// no process can make another's access to it fault.
type File struct {
	FD  int
	Mem []byte
}

// Create makes a zeroed file of at least size bytes. With huge set, and enough bytes, it asks for huge
// pages, which also commits the memory.
func Create(size int, huge bool) (*File, error) {
	if huge && size >= HugePage {
		size = roundUp(size, HugePage)
		if f := createReserved(size); f != nil {
			return f, nil
		}
		f, err := create(size, 0)
		if err == nil {
			f.collapse()
		}
		return f, err
	}
	return create(roundUp(size, os.Getpagesize()), 0)
}

// createReserved makes a file of the huge pages that the administrator has set aside, or returns nil.
func createReserved(size int) *File {
	f, err := create(size, unix.MFD_HUGETLB|21<<unix.MFD_HUGE_SHIFT)
	if err == nil && f.commit() != nil {
		_ = f.destroy()
		return nil
	}
	return f
}

// createWithinLimit is Create for memory that is committed at once, and refused if there is no room for it.
func createWithinLimit(size int) (*File, error) {
	if size < HugePage {
		size = roundUp(size, os.Getpagesize())
	} else {
		size = roundUp(size, HugePage)
		if f := createReserved(size); f != nil {
			return f, nil // those pages do not count as free memory
		}
	}
	if err := room.take(size); err != nil {
		return nil, err
	}
	f, err := Create(size, true)
	if err != nil {
		return nil, err
	}
	if err := f.commit(); errors.Is(err, unix.ENOMEM) || errors.Is(err, unix.ENOSPC) {
		return nil, errors.Join(fmt.Errorf("making %d bytes of shared memory: %w", size, err), f.destroy())
	}
	return f, nil
}

func create(size, flags int) (*File, error) {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_FSIZE, &limit) == nil && uint64(size) > limit.Cur { // SIGXFSZ would kill a C program
		return nil, fmt.Errorf("making %d bytes of shared memory: %w (the limit is %d bytes); raise ulimit -f", size, unix.EFBIG, limit.Cur)
	}
	fd, err := unix.MemfdCreate("tutti", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING|flags)
	if err != nil {
		return nil, fmt.Errorf("creating shared memory: %w", err)
	}
	if err = unix.Ftruncate(fd, int64(size)); err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW)
	}
	var mem []byte
	if err == nil {
		mem, err = Map(fd)
	}
	if err != nil {
		unix.Close(fd)
		return nil, fmt.Errorf("making %d bytes of shared memory: %w", size, err)
	}
	return &File{FD: fd, Mem: mem}, nil
}

// commit takes all the file's pages now. A cgroup may forbid the huge pages that mmap has reserved, as Kubernetes does
// for a pod that has asked for none, and the first access would then raise SIGBUS.
func (f *File) commit() error {
	for {
		if err := unix.Fallocate(f.FD, 0, 0, int64(len(f.Mem))); err != unix.EINTR {
			return err
		}
	}
}

// leavesRoom refuses a file that has taken one of the last descriptors, which links need.
func (f *File) leavesRoom() error {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) == nil && uint64(f.FD) > limit.Cur-limit.Cur/4 {
		return fmt.Errorf("three quarters of this process's %d descriptors are in use, and each allocation takes one; slice a larger one, or raise ulimit -n", limit.Cur)
	}
	return nil
}

// collapse asks for transparent huge pages. Most systems give shared memory none by default, but
// honour MADV_COLLAPSE (Linux 6.1) on a range that has at least one page. Refusal costs only speed.
func (f *File) collapse() {
	_ = unix.Madvise(f.Mem, unix.MADV_HUGEPAGE)
	for off := 0; off < len(f.Mem); off += HugePage {
		f.Mem[off] = 0
	}
	_ = unix.Madvise(f.Mem, unix.MADV_COLLAPSE)
}

// withGap returns the addresses that a mapping takes. A short one is followed by some that no page backs, or else a core
// that reaches its end would fetch ahead into the next, and take lines from the peer that is working there. On a Zen 4
// EPYC that adds a tenth to an all-reduce of 64 KiB, and a fifth between chiplets.
func withGap(size uintptr) uintptr {
	if size < HugePage {
		return size + 64<<10
	}
	return size
}

// Map maps the whole of a file that Create made, in this process or another.
func Map(fd int) ([]byte, error) {
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return nil, err
	}
	size := uintptr(stat.Size)
	if size < HugePage || stat.Blksize >= HugePage { // the kernel's own placement will do
		at, err := unix.MmapPtr(fd, 0, nil, withGap(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
		if err != nil {
			return nil, err
		}
		return unsafe.Slice((*byte)(at), size), nil
	}

	// Huge pages need an aligned address: reserve more than enough, and give the ends back.
	area, err := unix.MmapPtr(-1, 0, nil, size+HugePage, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, err
	}
	skip := -uintptr(area) % HugePage
	if skip > 0 {
		_ = unix.MunmapPtr(area, skip)
	}
	_ = unix.MunmapPtr(unsafe.Add(area, skip+size), HugePage-skip)
	mem := unsafe.Slice((*byte)(unsafe.Add(area, skip)), size)
	if err := mapOver(mem, fd); err != nil {
		return nil, err // the range may be another thread's by now, so it is not unmapped
	}
	return mem, nil
}

func mapOver(mem []byte, fd int) error {
	_, err := unix.MmapPtr(fd, 0, unsafe.Pointer(unsafe.SliceData(mem)), uintptr(len(mem)),
		unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_FIXED)
	return err
}

// Unmap undoes Map, and takes all that it returned.
func Unmap(mem []byte) error {
	return unix.MunmapPtr(unsafe.Pointer(unsafe.SliceData(mem)), withGap(uintptr(len(mem))))
}

// renew returns a copy of the file, which has taken over its address. f is then mapped elsewhere.
func (f *File) renew() (*File, error) {
	fresh, err := Create(len(f.Mem), true)
	if err != nil {
		return nil, err
	}
	aside, err := Map(f.FD)
	if err != nil {
		return nil, errors.Join(err, fresh.destroy())
	}
	copy(fresh.Mem, f.Mem)
	if err := mapOver(f.Mem, fresh.FD); err != nil {
		return nil, errors.Join(err, Unmap(aside), fresh.destroy())
	}
	_ = Unmap(fresh.Mem) // it cannot fail on a whole mapping
	fresh.Mem, f.Mem = f.Mem, aside
	return fresh, nil
}

// destroy gives the pages back at once, even while peers still map them.
func (f *File) destroy() error {
	_ = unix.Fallocate(f.FD, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, int64(len(f.Mem)))
	return errors.Join(Unmap(f.Mem), unix.Close(f.FD))
}

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }
