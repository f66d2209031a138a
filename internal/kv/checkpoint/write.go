package checkpoint

import (
	"bufio"
	"crypto/rand"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"

	"github.com/tutti/tutti/internal/kv/shard"
)

// A Folder holds checkpoints, numbered from 1. Each is written as a draft, and gets its number by one rename
// once all of it is on disk. Only then is an older one removed.
type Folder string

var (
	finishedName = regexp.MustCompile(`^checkpoint-(\d{8})$`)
	draftName    = regexp.MustCompile(`^draft-[A-Z2-7]{26}$`)
)

const bufferSize = 1 << 20

// NewDraft returns a name for a draft.
func NewDraft() string { return "draft-" + rand.Text()[:26] }

// Path returns the folder of a checkpoint.
func (f Folder) Path(number int) string { return f.join(fmt.Sprintf("checkpoint-%08d", number)) }

func (f Folder) join(name string) string { return filepath.Join(string(f), name) }

func shardPath(dir string, index int) string { return filepath.Join(dir, "shard-"+strconv.Itoa(index)) }

// Numbers returns the numbers of the checkpoints, the newest first.
func (f Folder) Numbers() ([]int, error) {
	entries, err := os.ReadDir(string(f))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var numbers []int
	for _, entry := range slices.Backward(entries) {
		if match := finishedName.FindStringSubmatch(entry.Name()); match != nil {
			n, _ := strconv.Atoi(match[1])
			numbers = append(numbers, n)
		}
	}
	return numbers, err
}

// create makes the folder if there is none, in a way that outlasts a loss of power.
func (f Folder) create() error {
	if info, err := os.Stat(string(f)); err == nil && !info.IsDir() {
		return fmt.Errorf("%s is not a folder", f)
	} else if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	parent := filepath.Dir(filepath.Clean(string(f)))
	if err := Folder(parent).create(); err != nil {
		return err
	}
	if err := os.Mkdir(string(f), 0o777); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return syncDir(parent)
}

// Clean removes all drafts. What it cannot remove does no harm, and is tried again the next time.
func (f Folder) Clean() {
	entries, _ := os.ReadDir(string(f))
	for _, entry := range entries {
		if draftName.MatchString(entry.Name()) {
			_ = os.RemoveAll(f.join(entry.Name()))
		}
	}
}

// WriteShard writes s's part of keys, which it has, to a draft.
func (f Folder) WriteShard(draft string, s *shard.Shard, keys []shard.Meta) (File, error) {
	if !draftName.MatchString(draft) {
		return File{}, fmt.Errorf("%.80q is not the name of a draft", draft)
	}
	if err := Folder(f.join(draft)).create(); err != nil {
		return File{}, err
	}
	return WriteFile(shardPath(f.join(draft), s.Index), func(w *bufio.Writer) { writeRecords(w, s, keys) })
}

// WriteFile makes a file, and syncs it. The writer keeps its first error, so write need not.
func WriteFile(path string, write func(*bufio.Writer)) (File, error) {
	file, err := os.Create(path)
	if err != nil {
		return File{}, err
	}
	sum := crc32.New(castagnoli)
	w := bufio.NewWriterSize(io.MultiWriter(sum, file), bufferSize)
	write(w)
	if err = w.Flush(); err == nil {
		err = file.Sync()
	}
	size, _ := file.Seek(0, io.SeekCurrent)
	return File{size, sum.Sum32()}, errors.Join(err, file.Close())
}

func syncDir(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// Commit makes a checkpoint of a draft whose shards are all written, and returns its number. It then removes
// those before keep, which is the latest that is known to be good.
func (f Folder) Commit(draft string, m Manifest, keep int) (int, error) {
	if !draftName.MatchString(draft) {
		return 0, fmt.Errorf("%.80q is not the name of a draft", draft)
	}
	dir := f.join(draft)
	for i, file := range m.Shards {
		if info, err := os.Stat(shardPath(dir, i)); err != nil || info.Size() != file.Size {
			return 0, fmt.Errorf("server 0 does not find what server %d has written to %s; all servers need one shared folder", i, f)
		}
	}
	text, err := m.encode()
	if err != nil {
		return 0, err
	}
	if _, err := WriteFile(filepath.Join(dir, manifestName), func(w *bufio.Writer) { _, _ = w.Write(text) }); err != nil {
		return 0, err
	}
	older, err := f.Numbers()
	number := slices.Max(append(older, 0)) + 1
	if err = errors.Join(err, syncDir(dir)); err == nil {
		err = os.Rename(dir, f.Path(number))
	}
	if err == nil {
		err = syncDir(string(f))
	}
	if err != nil {
		return 0, err
	}
	for _, n := range older {
		if n < keep {
			_ = os.Rename(f.Path(n), f.join(NewDraft())) // so that no half of one is ever seen
		}
	}
	f.Clean()
	return number, nil
}

// Write writes a store that is all in one shard, and is otherwise like Commit.
func (f Folder) Write(s *shard.Shard, keep int) (number int, err error) {
	f.Clean()
	defer f.Clean()
	m, draft := Manifest{Keys: []shard.Meta{}, Shards: make([]File, 1)}, NewDraft()
	for _, k := range s.Sorted() {
		m.Keys = append(m.Keys, k.Meta)
	}
	if m.Shards[0], err = f.WriteShard(draft, s, m.Keys); err != nil {
		return 0, err
	}
	return f.Commit(draft, m, keep)
}
