// Package checkpoint writes the shards of a store to a folder, and reads them back onto any number of
// servers. docs/reference/checkpoint-format.md describes the format, of which every version stays readable.
package checkpoint

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/tutti/tutti/internal/kv/disk"
	"github.com/tutti/tutti/internal/kv/shard"
)

// version is the newest of the format. It adds residuals, and a checkpoint without those is written as version 1.
const version = 2

const (
	manifestName = "manifest"
	firstLine    = "tutti checkpoint %d\n"
	lastLine     = "crc32c %08x\n"
	lastLineSize = len("crc32c 00000000\n")

	maxManifest = 1 << 30
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// A Manifest lists what a checkpoint holds.
type Manifest struct {
	Session string       `json:"session"` // names the store, from Open to Close, that Pushes count in
	Keys    []shard.Meta `json:"keys"`
	Shards  []File       `json:"shards"`

	// Metadata is that of the safetensors files that the store was imported from.
	Metadata map[string]string `json:"metadata,omitempty"`
}

// A File describes the file of one shard.
type File struct {
	Size int64  `json:"size"`
	CRC  uint32 `json:"crc32c"`

	Residuals bool `json:"residuals,omitzero"` // it holds some
}

// damage says that a file is not as it was written.
type damage struct{ path, how string }

func (d *damage) Error() string { return fmt.Sprintf("%s is damaged: %s", d.path, d.how) }

func (m Manifest) encode() ([]byte, error) {
	body, err := json.MarshalIndent(m, "", "\t")
	needs := 1
	if slices.ContainsFunc(m.Shards, func(f File) bool { return f.Residuals }) {
		needs = version
	}
	text := fmt.Appendf(nil, firstLine+"%s\n", needs, body)
	return fmt.Appendf(text, lastLine, crc32.Checksum(text, castagnoli)), err
}

// open opens a file of a checkpoint, and returns its size.
func open(path string) (*os.File, int64, error) {
	info, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) || err == nil && !info.Mode().IsRegular() {
		return nil, 0, &damage{path, "it is missing"}
	} else if err != nil {
		return nil, 0, err
	}
	file, err := os.Open(path)
	return file, info.Size(), err
}

// ReadManifest reads that of the checkpoint in dir.
func ReadManifest(dir string) (m Manifest, err error) {
	path := filepath.Join(dir, manifestName)
	file, size, err := open(path)
	if err != nil {
		return m, err
	}
	defer file.Close()
	if size < int64(lastLineSize) || size > maxManifest {
		return m, &damage{path, fmt.Sprintf("it has %d bytes", size)}
	}
	text := make([]byte, size)
	if _, err := io.ReadFull(disk.Patient(file), text); err != nil {
		return m, err
	}
	text, last := text[:len(text)-lastLineSize], text[len(text)-lastLineSize:]
	if string(last) != fmt.Sprintf(lastLine, crc32.Checksum(text, castagnoli)) {
		return m, &damage{path, "its checksum is wrong"}
	}
	first, body, _ := bytes.Cut(text, []byte("\n"))
	if line := string(first) + "\n"; line != fmt.Sprintf(firstLine, 1) && line != fmt.Sprintf(firstLine, version) {
		return m, fmt.Errorf("%s begins with %.40q, and this tutti reads up to version %d; use a newer one", path, first, version)
	}
	if err = json.Unmarshal(body, &m); err == nil {
		err = m.check()
	}
	if err != nil {
		return m, &damage{path, err.Error()}
	}
	return m, nil
}

func (m Manifest) check() error {
	if len(m.Shards) < 1 || len(m.Shards) > shard.MaxServers {
		return fmt.Errorf("it lists %d shards", len(m.Shards))
	}
	for i, k := range m.Keys {
		if err := k.Check(); err != nil {
			return fmt.Errorf("the key %.80q: %w", k.Key, err)
		}
		if i > 0 && m.Keys[i-1].Key >= k.Key {
			return fmt.Errorf("the key %q is out of order", k.Key)
		}
	}
	return nil
}
