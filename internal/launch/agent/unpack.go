package agent

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// programLife is how long an unused program stays in the cache.
const programLife = 30 * 24 * time.Hour

// Describe returns the File for a file or folder, and follows a link to it.
func Describe(path string) (File, error) {
	info, err := os.Stat(path)
	if err != nil {
		return File{}, err
	}
	described := File{Path: path, Mode: info.Mode()}
	if !info.Mode().IsRegular() {
		return described, nil
	}
	file, err := os.Open(path)
	if err != nil {
		return File{}, err
	}
	defer file.Close()
	hash := sha256.New()
	described.Size, err = io.Copy(hash, file)
	hash.Sum(described.Sum[:0])
	return described, err
}

// isAt reports whether path holds this file already.
func (f File) isAt(path string) bool {
	info, err := os.Stat(path)
	if err != nil || f.Mode.IsDir() {
		return err == nil && info.IsDir()
	}
	if info.Size() != f.Size || info.Mode()&(fs.ModeType|0o100) != f.Mode&(fs.ModeType|0o100) {
		return false
	}
	there, err := Describe(path)
	return err == nil && there.Sum == f.Sum
}

// unpack fetches what this host lacks of a bundle, and points the setup at the copies. A host that has the same
// files in the same place, as on a shared file system, uses those.
func unpack(conn *Conn, setup *Setup) error {
	bundle, all := setup.Bundle, setup.Bundle.All()
	var want Want
	var targets []string
	need := func(index int, target string) {
		if !all[index].isAt(target) {
			want.Files, targets = append(want.Files, index), append(targets, target)
		}
	}
	differs := func(f File) bool { return !f.isAt(filepath.Join(setup.Dir, f.Path)) }
	if differs(File{Mode: fs.ModeDir}) || slices.ContainsFunc(bundle.Files, differs) {
		var err error
		if setup.Dir, err = workFolder(bundle); err != nil {
			return err
		}
		for i, file := range bundle.Files {
			need(i, filepath.Join(setup.Dir, file.Path))
		}
	}
	if program := bundle.Program; program != nil {
		if setup.Program = program.Path; !program.isAt(program.Path) {
			dir, err := programFolder(program)
			if err != nil {
				return err
			}
			setup.Program = filepath.Join(dir, filepath.Base(program.Path))
			need(len(bundle.Files), setup.Program)
		}
	}
	conn.Send(want)
	for i, index := range want.Files {
		if err := receive(conn, all[index], targets[i]); err != nil {
			return err
		}
	}
	return nil
}

// cacheFolder makes a folder in the user's cache.
func cacheFolder(elements ...string) (string, error) {
	cache, err := os.UserCacheDir()
	dir := filepath.Join(cache, "tutti", filepath.Join(elements...))
	if err == nil {
		err = os.MkdirAll(dir, 0o700)
	}
	if err != nil {
		return "", fmt.Errorf("%w; name a writable folder with -x XDG_CACHE_HOME=FOLDER", err)
	}
	return dir, nil
}

// programFolder returns the folder for one version of a program, and removes the versions that nobody runs.
func programFolder(program *File) (string, error) {
	dir, err := cacheFolder("programs", fmt.Sprintf("%x", program.Sum[:16]))
	if err != nil {
		return "", err
	}
	now := time.Now()
	err = os.Chtimes(dir, now, now)
	others, _ := os.ReadDir(filepath.Dir(dir))
	for _, other := range others {
		if info, err := other.Info(); err == nil && now.Sub(info.ModTime()) > programLife {
			_ = os.RemoveAll(filepath.Join(filepath.Dir(dir), other.Name()))
		}
	}
	return dir, err
}

// workFolder returns this host's stand-in for the launcher's directory, with the bundle's folders made. From those
// it removes the files that were shipped once and are gone now. What ranks have written stays.
func workFolder(bundle *Bundle) (string, error) {
	dir, err := cacheFolder("work", bundle.Folder)
	if err != nil {
		return "", err
	}
	isFolder := map[string]bool{} // has every path of the bundle
	var shipped []string
	for _, file := range bundle.Files {
		if !filepath.IsLocal(file.Path) {
			return "", fmt.Errorf("%s lies outside the job's folder", file.Path)
		}
		isFolder[file.Path] = file.Mode.IsDir()
		shipped = append(shipped, file.Path)
	}
	record := dir + ".shipped"
	earlier, _ := os.ReadFile(record)
	// In reverse order, a folder comes after its contents.
	for _, path := range slices.Backward(slices.Sorted(strings.SplitSeq(string(earlier), "\x00"))) {
		folder, current := isFolder[path]
		target := filepath.Join(dir, path)
		switch info, err := os.Lstat(target); {
		case err != nil || !filepath.IsLocal(path) || current && folder == info.IsDir():
		case current || within(isFolder, path):
			_ = os.Remove(target)
		default:
			shipped = append(shipped, path)
		}
	}
	for _, file := range bundle.Files {
		if file.Mode.IsDir() {
			err = errors.Join(err, os.MkdirAll(filepath.Join(dir, file.Path), 0o777))
		}
	}
	return dir, errors.Join(err, replace(record, 0o600, func(w io.Writer) error {
		_, err := io.WriteString(w, strings.Join(shipped, "\x00"))
		return err
	}))
}

// within reports whether one of the given paths is above path.
func within(paths map[string]bool, path string) bool {
	for path != "." {
		path = filepath.Dir(path)
		if _, ok := paths[path]; ok {
			return true
		}
	}
	return false
}

// receive stores the next file that the launcher sends.
func receive(conn *Conn, file File, target string) error {
	return replace(target, file.Mode.Perm(), func(w io.Writer) error {
		hash := sha256.New()
		for {
			chunk, err := Expect[Chunk](conn)
			if err != nil {
				return err
			}
			if len(chunk.Data) == 0 {
				break
			}
			if _, err := io.MultiWriter(w, hash).Write(chunk.Data); err != nil {
				return err
			}
		}
		if [sha256.Size]byte(hash.Sum(nil)) != file.Sum {
			return fmt.Errorf("%s changed on the way; try again", file.Path)
		}
		return nil
	})
}

// replace writes a file so that it appears whole or not at all, also to another host that shares the folder.
func replace(path string, mode fs.FileMode, write func(io.Writer) error) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return err
	}
	part, err := os.CreateTemp(filepath.Dir(path), ".part-")
	if err != nil {
		return err
	}
	defer os.Remove(part.Name())
	if err := errors.Join(write(part), part.Chmod(mode), part.Close()); err != nil {
		return err
	}
	// Such a host may run its own copy by now, which NFS would take from under it if it were replaced.
	if os.Link(part.Name(), path) == nil {
		return nil
	} else if written, err := Describe(part.Name()); err == nil && written.isAt(path) {
		return nil
	}
	return os.Rename(part.Name(), path)
}
