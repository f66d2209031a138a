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
func (f Folder) Restore(c Choice, index, servers int) (*shard.Shard, Restored, error) {
	var r Restored
	numbers, err := f.Numbers()
	if err != nil {
		return nil, r, err
	}
	for _, r.Number = range numbers {
		if r.Number > c.UpTo && c.Session == "" {
			continue
		}
		var s *shard.Shard
		m, err := readManifest(f.Path(r.Number))
		if err == nil && r.Number > c.UpTo && m.Session != c.Session {
			continue
		} else if err == nil {
			s, err = load(f.Path(r.Number), m, c.Session, index, servers)
		}
		if !errors.As(err, new(*damage)) {
			return s, r, err
		}
		r.Damaged = append(r.Damaged, err.Error())
	}
	if r.Number = 0; r.Damaged != nil {
		return nil, r, fmt.Errorf("no checkpoint is whole: %s; to start afresh, move them away", strings.Join(r.Damaged, "; "))
	}
	return shard.New(index, servers), r, nil
}

// Is reports whether path is a checkpoint, as opposed to a folder of them.
func Is(path string) bool {
	_, err := os.Stat(filepath.Join(path, manifestName))
	return err == nil
}

// Read returns all of the checkpoint at path as one shard.
func Read(path string) (*shard.Shard, error) {
	m, err := readManifest(path)
	if err != nil {
		return nil, err
	}
	return load(path, m, "", 0, 1)
}

// load reads one server's shard. The workers' counts of pushes go on only within their session.
func load(dir string, m Manifest, session string, index, servers int) (_ *shard.Shard, err error) {
	l := loader{shard: shard.New(index, servers), filled: make([]int, len(m.Keys))}
	defer func() {
		if err != nil {
			l.shard.Free()
		}
	}()
	for _, meta := range m.Keys {
		if session == "" || m.Session != session {
			meta.Base, meta.Pushes = meta.Step(), nil
		}
		k, err := l.shard.Add(meta)
		if err != nil {
			return nil, fmt.Errorf("the key %q: %w", meta.Key, err)
		}
		l.keys = append(l.keys, k)
	}
	for i, file := range m.Shards {
		if i == index || len(m.Shards) != servers {
			if err := l.readFile(shardPath(dir, i), file); err != nil {
				return nil, err
			}
		}
	}
	if k := l.lacking(); k != nil {
		return nil, &damage{dir, fmt.Sprintf("it does not hold each element of %q once", k.Key)}
	}
	return l.shard, nil
}

// readFile reads a file in one pass, so its records are not to be trusted before the end.
func (l *loader) readFile(path string, want File) error {
	file, size, err := open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	if size != want.Size {
		return &damage{path, fmt.Sprintf("it has %d bytes, not %d", size, want.Size)}
	}
	sum := crc32.New(castagnoli)
	r := bufio.NewReaderSize(io.TeeReader(file, sum), 1<<20)
	refused := l.read(r)
	switch _, err := io.Copy(io.Discard, r); {
	case err != nil:
		return &damage{path, err.Error()}
	case sum.Sum32() != want.CRC:
		return &damage{path, "its checksum is wrong"}
	case refused == errNonsense:
		return &damage{path, refused.Error()}
	}
	return refused
}
