package dataset_test

import (
	"bytes"
	"compress/gzip"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/tutti/tutti/examples/internal/dataset"
	"github.com/tutti/tutti/examples/internal/dataset/datasettest"
)

const (
	images = "train-images-idx3-ubyte"
	labels = "train-labels-idx1-ubyte"
)

func zipped(b []byte) []byte {
	var out bytes.Buffer
	w := gzip.NewWriter(&out)
	w.Write(b)
	w.Close()
	return out.Bytes()
}

func same(b []byte) []byte { return b }

// altered returns a folder in which one file has a new name and content.
func altered(t *testing.T, name, newName string, change func([]byte) []byte) string {
	dir := datasettest.Small(t, 20)
	content, err := os.ReadFile(filepath.Join(dir, name))
	if err != nil {
		t.Fatal(err)
	}
	os.Remove(filepath.Join(dir, name))
	if err := os.WriteFile(filepath.Join(dir, newName), change(content), 0o666); err != nil {
		t.Fatal(err)
	}
	return dir
}

func TestEveryFormReadsAlike(t *testing.T) {
	want, _, err := dataset.Load(datasettest.Small(t, 20))
	if err != nil || want.Len() != 20 {
		t.Fatal(want.Len(), err)
	}
	for _, name := range []string{images, images + ".gz", "train-images.idx3-ubyte"} {
		for _, form := range []func([]byte) []byte{same, zipped} {
			if got, _, err := dataset.Load(altered(t, images, name, form)); err != nil || !reflect.DeepEqual(got, want) {
				t.Errorf("%s reads differently: %v", name, err)
			}
		}
	}
}

func TestBadFiles(t *testing.T) {
	set := func(at int, to byte) func([]byte) []byte {
		return func(b []byte) []byte { b[at] = to; return b }
	}
	for _, c := range []struct {
		file   string
		change func([]byte) []byte
		want   string
	}{
		{images, func([]byte) []byte { return nil }, images + " is cut short"},
		{images, func(b []byte) []byte { return b[:len(b)-1] }, images + " is cut short"},
		{images, func(b []byte) []byte { return zipped(b)[:200] }, images + " is cut short"},
		{images, func(b []byte) []byte { b = zipped(b); b[len(b)-6]++; return b }, "invalid checksum"},
		{images, func([]byte) []byte { return []byte("<html>404 Not Found</html>") }, "does not start like an IDX file"},
		{images, func(b []byte) []byte { return append(b, 0) }, "longer than its header says"},
		{images, set(4, 0xFF), "1 to 1000000 are allowed"},
		{images, set(7, 0), "claims 0 items"},
		{images, set(11, 32), "measure [32 28]"},
		{labels, set(8, 10), "include 10"},
		{labels, func(b []byte) []byte { b[7]--; return b[:len(b)-1] }, "20 images but 19 labels"},
	} {
		_, _, err := dataset.Load(altered(t, c.file, c.file, c.change))
		if err == nil || !strings.Contains(err.Error(), c.want) || !strings.Contains(err.Error(), "apt install") {
			t.Errorf("got %v, want %q and the remedy", err, c.want)
		}
	}
	if _, _, err := dataset.Load(altered(t, labels, "other", same)); err == nil || !strings.Contains(err.Error(), "found no "+labels) {
		t.Errorf("a missing file gives %v", err)
	}
}

func TestSharesCoverEachItemOnce(t *testing.T) {
	items := []int{4, 2, 0, 1, 3}
	for size := 1; size <= 7; size++ {
		var all []int
		for rank := range size {
			all = append(all, dataset.Share(items, rank, size)...)
		}
		if !slices.Equal(all, items) {
			t.Errorf("%d ranks get %v", size, all)
		}
	}
}
