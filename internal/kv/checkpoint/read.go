package checkpoint

import (
	"bufio"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/tutti/tutti/internal/kv/disk"
	"github.com/tutti/tutti/internal/kv/shard"
)

// A Choice says which checkpoints will do: those up to a number, and any that one session has written.
type Choice struct {
	UpTo    int
	Session string
}

// Restored says what Restore has found.
type Restored struct {
	Number  int      // of the checkpoint; 0 if there is none
	Damaged []string // what is wrong with each newer one
}

// Restore returns one server's shard from the newest checkpoint that c allows and that is not damaged. With
// none at all the shard is empty, but with damaged ones alone that is an error.
func (f Folder) Restore(c Choice, index, servers int) (s *shard.Shard, r Restored, err error) {
	r, err = f.Newest(c, func(dir string, m Manifest) (err error) {
		s, err = load(dir, m, c.Session, index, servers)
		return err
	})
	if err == nil && r.Number == 0 {
		s = shard.New(index, servers)
	}
	return s, r, err
}

// Newest calls use with one checkpoint that c allows after another, the newest first, until it finds no damage.
func (f Folder) Newest(c Choice, use func(dir string, m Manifest) error) (r Restored, err error) {
	numbers, err := f.Numbers()
	if err != nil {
		return r, err
	}
	for _, r.Number = range numbers {
		if r.Number > c.UpTo && c.Session == "" {
			continue
		}
		m, err := ReadManifest(f.Path(r.Number))
		if err == nil && r.Number > c.UpTo && m.Session != c.Session {
			continue
		} else if err == nil {
			err = use(f.Path(r.Number), m)
		}
		if !errors.As(err, new(*damage)) {
			return r, err
		}
		r.Damaged = append(r.Damaged, err.Error())
	}
	if r.Number = 0; r.Damaged != nil {
		return r, fmt.Errorf("no checkpoint is whole: %s; to start afresh, move them away", strings.Join(r.Damaged, "; "))
	}
	return r, nil
}

// Is reports whether path is a checkpoint, as opposed to a folder of them.
func Is(path string) bool {
	_, err := os.Stat(filepath.Join(path, manifestName))
	return err == nil
}

// Scan streams all records of a checkpoint to use, which need not read all of a body. They are not to be trusted
// unless it returns nil.
func Scan(dir string, m Manifest, use func(r Record, body io.Reader) error) error {
	filled := make([]int, len(m.Keys))
	for i, file := range m.Shards {
		if err := readFile(shardPath(dir, i), file, m.Keys, func(record Record, r *bufio.Reader) error {
			body := &io.LimitedReader{R: r, N: record.Size}
			if record.Values {
				filled[record.Key] += record.Count
			}
			err := use(record, body)
			if err == nil {
				_, err = r.Discard(int(body.N))
			}
			return err
		}); err != nil {
			return err
		}
	}
	for i, k := range m.Keys {
		if filled[i] != k.Len {
			return incomplete(dir, k.Key)
		}
	}
	return nil
}

func incomplete(dir, key string) error {
	return &damage{dir, fmt.Sprintf("it does not hold each element of %q once", key)}
}

// load reads one server's shard. The workers' counts of pushes go on only within their session.
func load(dir string, m Manifest, session string, index, servers int) (_ *shard.Shard, err error) {
	l := loader{shard: shard.New(index, servers), filled: make([]int, len(m.Keys))}
	defer func() {
		if err != nil {
			l.shard.Free()
		}
	}()
	l.shard.Metadata = m.Metadata
	for _, meta := range m.Keys {
		if session == "" || m.Session != session {
			meta.Base, meta.Pushes, meta.Vetoed = meta.Step(), nil, 0
		}
		k, err := l.shard.Add(meta)
		if err != nil {
			return nil, fmt.Errorf("the key %q: %w", meta.Key, err)
		}
		l.keys = append(l.keys, k)
	}
	for i, file := range m.Shards {
		if i == index || len(m.Shards) != servers {
			if err := readFile(shardPath(dir, i), file, m.Keys, l.read); err != nil {
				return nil, err
			}
		}
	}
	if k := l.lacking(); k != nil {
		return nil, incomplete(dir, k.Key)
	}
	return l.shard, nil
}

// readFile reads a file in one pass, so its records are not to be trusted before the end.
func readFile(path string, want File, keys []shard.Meta, read func(Record, *bufio.Reader) error) error {
	file, size, err := open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	if size != want.Size {
		return &damage{path, fmt.Sprintf("it has %d bytes, not %d", size, want.Size)}
	}
	sum := crc32.New(castagnoli)
	r := bufio.NewReaderSize(io.TeeReader(disk.Patient(file), sum), 1<<20)
	refused := readRecords(r, keys, read)
	switch _, err := io.Copy(io.Discard, r); {
	case err != nil:
		return err
	case sum.Sum32() != want.CRC:
		return &damage{path, "its checksum is wrong"}
	case refused == errNonsense:
		return &damage{path, refused.Error()}
	}
	return refused
}
