package checkpoint

import (
	"bufio"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"

	"github.com/tutti/tutti/internal/kv/disk"
	"github.com/tutti/tutti/internal/kv/shard"
)

// A Folder holds checkpoints, numbered from 1. Each is written as a draft, and gets its number by one rename
// once all of it is on disk. Only then is an older one removed.
type Folder string

var (
	finishedName = regexp.MustCompile(`^checkpoint-(\d{8}|[1-9]\d{8,17})$`)
	draftName    = regexp.MustCompile(`^draft-[A-Z2-7]{26}$`)
)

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
	for _, entry := range entries {
		if match := finishedName.FindStringSubmatch(entry.Name()); match != nil {
			if n, _ := strconv.Atoi(match[1]); n > 0 {
				numbers = append(numbers, n)
			}
		}
	}
	slices.Sort(numbers)
	slices.Reverse(numbers)
	return numbers, err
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

// WriteShard writes a snapshot to a draft, unless ctx ends first, and closes it. The caller does not hold the shard's lock.
func (f Folder) WriteShard(ctx context.Context, draft string, s *Snapshot) (File, error) {
	defer s.close()
	file, err := f.WriteRecords(draft, s.index, func(w *bufio.Writer) error {
		s.write(ctx, w)
		return ctx.Err()
	})
	file.Residuals = s.residuals
	return file, err
}

// WriteRecords writes a shard's file of a draft. The writer keeps its first error.
func (f Folder) WriteRecords(draft string, index int, write func(*bufio.Writer) error) (File, error) {
	if !draftName.MatchString(draft) {
		return File{}, fmt.Errorf("%.80q is not the name of a draft", draft)
	}
	if err := disk.MakeDir(f.join(draft)); err != nil {
		return File{}, err
	}
	var size counter
	sum := crc32.New(castagnoli)
	err := disk.Write(shardPath(f.join(draft), index), write, sum, &size)
	return File{Size: int64(size), CRC: sum.Sum32()}, err
}

// A counter counts the bytes that are written to it.
type counter int64

func (c *counter) Write(p []byte) (int, error) {
	*c += counter(len(p))
	return len(p), nil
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
	if err := disk.Write(filepath.Join(dir, manifestName), func(w *bufio.Writer) error { _, err := w.Write(text); return err }); err != nil {
		return 0, err
	}
	older, err := f.Numbers()
	number := slices.Max(append(older, 0)) + 1
	if err = errors.Join(err, disk.SyncDir(dir)); err == nil {
		err = os.Rename(dir, f.Path(number))
	}
	if err == nil {
		err = disk.SyncDir(string(f))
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
func (f Folder) Write(m Manifest, keep int, write func(draft string) (File, error)) (number int, err error) {
	f.Clean()
	defer f.Clean()
	draft := NewDraft()
	file, err := write(draft)
	if err != nil {
		return 0, err
	}
	m.Shards = []File{file}
	return f.Commit(draft, m, keep)
}

// ManifestOf returns that of all keys of a store that is in one shard.
func ManifestOf(s *shard.Shard) Manifest {
	m := Manifest{Keys: []shard.Meta{}, Metadata: s.Metadata}
	for _, k := range s.Sorted() {
		m.Keys = append(m.Keys, k.Meta)
		m.Keys[len(m.Keys)-1].Pushes = slices.Clone(k.Pushes)
	}
	return m
}
