// Package disk writes files and folders so that they outlast a loss of power.
package disk

import (
	"bufio"
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

// MakeDir makes a folder and its parents, if they are not there.
func MakeDir(path string) error {
	if info, err := os.Stat(path); err == nil && !info.IsDir() {
		return fmt.Errorf("%s is not a folder", path)
	} else if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	parent := filepath.Dir(filepath.Clean(path))
	if err := MakeDir(parent); err != nil {
		return err
	}
	if err := os.Mkdir(path, 0o777); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return SyncDir(parent)
}

// SyncDir syncs the names in a folder. Some file systems, such as SMB and FUSE ones, cannot, and have no other way.
// Nor is there one for a folder that may be written but not read.
func SyncDir(path string) error {
	dir, err := os.Open(path)
	if err == nil {
		err = errors.Join(dir.Sync(), dir.Close())
	}
	if errors.Is(err, syscall.EINVAL) || errors.Is(err, errors.ErrUnsupported) || errors.Is(err, fs.ErrPermission) {
		return nil
	}
	return err
}

// Write makes a new file, and syncs its contents, of which the witnesses get a copy. The writer keeps its first
// error, so write need not.
func Write(path string, write func(*bufio.Writer) error, witnesses ...io.Writer) error {
	return create(path, nil, func(file *os.File) error {
		w := bufio.NewWriterSize(io.MultiWriter(append(witnesses, file)...), 1<<20)
		return cmp.Or(write(w), w.Flush())
	})
}

func create(path string, like fs.FileInfo, write func(*os.File) error) error {
	mode := fs.FileMode(0o666)
	if like != nil {
		mode = like.Mode().Perm()
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if err != nil {
		return err
	}
	if like != nil {
		_ = file.Chmod(mode) // against the umask; not every file system has modes
	}
	if err = write(file); err == nil {
		err = file.Sync()
	}
	return errors.Join(err, file.Close()) // NFS may report a full disk only now
}

// Replace is like Write for a file that may be there. It keeps its permissions and, after an error, its contents.
func Replace(path string, write func(*os.File) error) error {
	var old fs.FileInfo
	if target, err := filepath.EvalSymlinks(path); err == nil {
		if old, err = os.Stat(target); err == nil && !old.Mode().IsRegular() {
			return fmt.Errorf("%s is not a plain file; name one to write", path)
		}
		path = target
	}
	draft := filepath.Join(filepath.Dir(path), ".draft-"+rand.Text())
	defer os.Remove(draft)
	err := create(draft, old, write)
	if err == nil {
		err = os.Rename(draft, path)
	}
	if err == nil {
		err = SyncDir(filepath.Dir(path))
	}
	if own, ok := errors.AsType[*fs.PathError](err); ok && own.Path != draft && own.Path != filepath.Dir(path) {
		return err // of what write was reading
	} else if cause, ok := errors.AsType[syscall.Errno](err); ok {
		return fmt.Errorf("cannot write %s: %w", path, cause)
	}
	return err
}
