package main

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"os"

	"github.com/tutti/tutti/examples/internal/network"
)

// resume starts from the checkpoint if there is one, and else from random weights.
func (t *trainer) resume() error {
	copy(t.Weights[:], network.Random(1))
	if t.checkpoint == "" {
		if restart := os.Getenv("TUTTI_RESTART"); restart != "" && restart != "0" {
			t.start = "starting over; with -checkpoint FILE, a restart resumes"
		}
		return nil
	}
	err := t.load(t.checkpoint)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err == nil {
		t.start = fmt.Sprintf("resuming from %s at step %d", t.checkpoint, t.Step)
	}
	return err
}

// save writes the state and its checksum. The old file is replaced only once the new one is safe.
func (s *state) save(path string) error {
	content, err := binary.Append(nil, binary.LittleEndian, s)
	if err != nil {
		return err
	}
	file, err := os.Create(path + ".partial")
	if err != nil {
		return err
	}
	_, err = file.Write(binary.LittleEndian.AppendUint32(content, crc32.ChecksumIEEE(content)))
	if err := errors.Join(err, file.Sync(), file.Close()); err != nil {
		return err
	}
	return os.Rename(file.Name(), path)
}

func (s *state) load(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	size := binary.Size(s)
	content, err := io.ReadAll(io.LimitReader(file, int64(size)+5))
	if err != nil {
		return err
	}
	if len(content) != size+4 || crc32.ChecksumIEEE(content[:size]) != binary.LittleEndian.Uint32(content[size:]) {
		return fmt.Errorf("%s is damaged, or no checkpoint of this program; remove it, or name another file", path)
	}
	return s.Load(bytes.NewReader(content))
}
