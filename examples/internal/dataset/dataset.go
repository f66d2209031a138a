// Package dataset reads Fashion-MNIST, or any other set of 28 by 28 images in its IDX format.
package dataset

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

const (
	// DefaultDir is where Debian's package dataset-fashion-mnist puts the files.
	DefaultDir = "/usr/share/datasets/fashion-mnist"

	// Pixels is the number of bytes of one image, and Classes the number of labels.
	Pixels  = side * side
	Classes = 10

	side     = 28
	maxItems = 1_000_000
	remedy   = "install Fashion-MNIST with `sudo apt install dataset-fashion-mnist`, or name a folder that holds its four files with -data"
)

// A Set is a list of labelled images.
type Set struct {
	images, labels []byte
}

// Len returns the number of images.
func (s Set) Len() int { return len(s.labels) }

// Item returns the pixels and the label of image i.
func (s Set) Item(i int) (pixels []byte, label int) {
	return s.images[i*Pixels : (i+1)*Pixels], int(s.labels[i])
}

// Order returns the indexes of all images, shuffled. It depends on the epoch alone, so all ranks
// agree on it without a word, also after a restart.
func (s Set) Order(epoch int) []int {
	return rand.New(rand.NewPCG(uint64(epoch), 0)).Perm(s.Len())
}

// Share returns the part of items that falls to one of size ranks. Parts differ by one at most.
func Share(items []int, rank, size int) []int {
	return items[len(items)*rank/size : len(items)*(rank+1)/size]
}

// Load reads the training set and the test set from dir. The files may be gzipped or not.
func Load(dir string) (train, test Set, err error) {
	if train, err = loadSet(dir, "train"); err == nil {
		test, err = loadSet(dir, "t10k")
	}
	if err != nil {
		return Set{}, Set{}, fmt.Errorf("%w; %s", err, remedy)
	}
	return train, test, nil
}

func loadSet(dir, prefix string) (s Set, err error) {
	if s.images, err = load(dir, prefix+"-images-idx3-ubyte", side, side); err != nil {
		return Set{}, err
	}
	if s.labels, err = load(dir, prefix+"-labels-idx1-ubyte"); err != nil {
		return Set{}, err
	}
	if images := len(s.images) / Pixels; images != s.Len() {
		return Set{}, fmt.Errorf("the %s files in %s hold %d images but %d labels", prefix, dir, images, s.Len())
	}
	if label := slices.Max(s.labels); label >= Classes {
		return Set{}, fmt.Errorf("the %s labels in %s include %d, but there are %d classes", prefix, dir, label, Classes)
	}
	return s, nil
}

// load reads the named file, under any of the names that unpacking programs give it.
func load(dir, name string, shape ...uint32) ([]byte, error) {
	dotted := strings.Replace(name, "-idx", ".idx", 1)
	for _, candidate := range []string{name + ".gz", name, dotted + ".gz", dotted} {
		path := filepath.Join(dir, candidate)
		if info, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) || err == nil && info.IsDir() {
			continue
		}
		file, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		switch data, err := decode(file, shape); {
		case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
			return nil, fmt.Errorf("%s is cut short", path)
		case err != nil:
			return nil, fmt.Errorf("%s is damaged: %w", path, err)
		default:
			return data, nil
		}
	}
	return nil, fmt.Errorf("found no %s or %[1]s.gz in %s", name, dir)
}

// decode reads an IDX file of bytes whose items have the given shape. It tells gzip by the content,
// because browsers unpack a download and keep its name.
func decode(file io.Reader, shape []uint32) (data []byte, err error) {
	buffered := bufio.NewReader(file)
	r := io.Reader(buffered)
	if magic, _ := buffered.Peek(2); bytes.Equal(magic, []byte{0x1F, 0x8B}) {
		if r, err = gzip.NewReader(buffered); err != nil {
			return nil, err
		}
	}
	header := make([]uint32, 2+len(shape))
	if err := binary.Read(r, binary.BigEndian, header); err != nil {
		return nil, err
	}
	magic, size := header[0], header[1]
	switch {
	case magic != uint32(0x801+len(shape)):
		return nil, errors.New("it does not start like an IDX file of this kind")
	case !slices.Equal(header[2:], shape):
		return nil, fmt.Errorf("its images measure %v, not %v", header[2:], shape)
	case size == 0 || size > maxItems:
		return nil, fmt.Errorf("it claims %d items, where 1 to %d are allowed", size, maxItems)
	}
	for _, n := range shape {
		size *= n
	}
	data = make([]byte, size)
	if _, err := io.ReadFull(r, data); err != nil {
		return nil, err
	}
	switch _, err := io.ReadFull(r, make([]byte, 1)); err { // at the end, gzip compares its checksum
	case io.EOF:
		return data, nil
	case nil:
		return nil, errors.New("it is longer than its header says")
	default:
		return nil, err
	}
}
