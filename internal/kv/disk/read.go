package disk

import (
	"fmt"
	"io"
	"time"
)

// A read that fails is tried so many more times, after pauses that double from firstPause.
const (
	retries    = 5
	firstPause = 20 * time.Millisecond
)

type patient struct {
	file io.ReaderAt
	at   int64
	err  error
}

// Patient reads a file from its start, and rides out an error that passes, as those of a network's file systems do.
// One that does not is final, and says nothing about the file's contents.
func Patient(file io.ReaderAt) io.Reader { return &patient{file: file} }

func (r *patient) Read(p []byte) (int, error) {
	for try := 0; r.err == nil; try++ {
		n, err := r.file.ReadAt(p, r.at)
		if r.at += int64(n); n > 0 || err == nil {
			return n, nil
		} else if err == io.EOF {
			return 0, err
		} else if try == retries {
			r.err = fmt.Errorf("%w; try again when the file can be read", err)
		} else {
			time.Sleep(firstPause << try)
		}
	}
	return 0, r.err
}
