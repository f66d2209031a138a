package safetensors

import (
	"bytes"
	"encoding/binary"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/buffer"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func write(t *testing.T, header string, data []byte) string {
	path := filepath.Join(t.TempDir(), "model.safetensors")
	must(t, os.WriteFile(path, append(append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header...), data...), 0o666))
	return path
}

func export(t *testing.T, from string) (path string, contents []byte) {
	path = filepath.Join(t.TempDir(), "out.safetensors")
	must(t, Export(from, path, func(damage string) { t.Error(damage) }))
	contents, err := os.ReadFile(path)
	must(t, err)
	return path, contents
}

func TestImportAndExport(t *testing.T) {
	const header = `{"__metadata__": {"format": "pt"},
		"../bias": {"dtype": "U8", "shape": [], "data_offsets": [0, 1]},
		"empty": {"dtype": "F64", "shape": [0, 3], "data_offsets": [1, 1]},
		"words": {"dtype": "BF16", "shape": [2, 1], "data_offsets": [1, 5]},
		"w": {"dtype": "I16", "shape": [1, 2], "data_offsets": [5, 9]}}  `
	folder := filepath.Join(t.TempDir(), "new")
	must(t, Import(write(t, header, []byte("\x07\x80\x3f\x00\xc0abcd")), folder, []string{"words"}))
	_, got := export(t, folder)

	const want = `{"../bias":{"dtype":"U8","shape":[],"data_offsets":[28,29]},` +
		`"__metadata__":{"format":"pt","tutti.table.words":"{\"width\":1,\"seed\":0,\"uniform\":0,\"normal\":0,\"admit\":0,\"evict\":0,\"limit\":0}"},` +
		`"empty":{"dtype":"F64","shape":[0,3],"data_offsets":[0,0]},"w":{"dtype":"I16","shape":[1,2],"data_offsets":[24,28]},` +
		`"words":{"dtype":"F32","shape":[2,1],"data_offsets":[16,24]},"words.ids":{"dtype":"I64","shape":[2],"data_offsets":[0,16]}}`
	n := binary.LittleEndian.Uint64(got)
	data := string(buffer.Raw([]int64{0, 1})) + string(buffer.Raw([]float32{1, -2})) + "abcd\x07"
	if n%8 != 0 || strings.TrimRight(string(got[8:8+n]), " ") != want || string(got[8+n:]) != data {
		t.Errorf("got %q", got)
	}
}

func TestACheckpointSurvivesTheRoundTrip(t *testing.T) {
	path, first := export(t, "../checkpoint/testdata/version1/checkpoint-00000001")
	f, err := parse(bytes.NewReader(first), int64(len(first)))
	must(t, err)
	if ids, _ := io.ReadAll(f.open(f.tensors["rows.ids"])); !bytes.Equal(ids, buffer.Raw([]int64{1, 2, 3, -1})) {
		t.Errorf("the ids are %x", ids)
	}
	folder := t.TempDir()
	must(t, Import(path, folder, nil))
	if _, second := export(t, folder); !bytes.Equal(first, second) {
		t.Errorf("%q has become %q", first, second)
	}
}

func TestBadFilesAreRefusedAndNothingIsWritten(t *testing.T) {
	entry := func(fields string) string { return `{"w": {` + fields + `}}` }
	for _, c := range []struct {
		header, table, want string
	}{
		{"PK\x03\x04", "", "not a safetensors file"},
		{entry(`"dtype": "F32", "shape": [9], "data_offsets": [0, 36]`), "", "cut short"},
		{entry(`"dtype": "F32", "shape": [3], "data_offsets": [0, 16]`), "", "does not fit"},
		{entry(`"dtype": "U8", "shape": [4294967296, 4294967296], "data_offsets": [0, 0]`), "", "does not fit"},
		{entry(`"dtype": "U8", "shape": [-1], "data_offsets": [1, 0]`), "", "does not fit"},
		{entry(`"dtype": "C64", "shape": [1], "data_offsets": [0, 8]`), "", `no element type "C64"`},
		{entry(`"dtype": "F32", "shape": [4], "data_offsets": [0, 16]`), "w", "needs a matrix"},
		{entry(`"dtype": "F32", "shape": [4], "data_offsets": [0, 16]`), "v", "no tensor of that name"},
		{`{"w": {"dtype": "F16", "shape": [2, 1], "data_offsets": [0, 4]}, "w.ids": {"dtype": "I64", "shape": [2], "data_offsets": [0, 16]}}`, "w", "id 0 is there twice"},
	} {
		folder := filepath.Join(t.TempDir(), "new")
		err := Import(write(t, c.header, make([]byte, 16)), folder, strings.Fields(c.table))
		if _, made := os.Stat(folder); err == nil || !strings.Contains(err.Error(), c.want) || made == nil {
			t.Errorf("%s gives %v, want %q", c.header, err, c.want)
		}
	}
	kept := write(t, "{}", nil)
	err := Export(t.TempDir(), kept, nil)
	if text, _ := os.ReadFile(kept); err == nil || !strings.Contains(err.Error(), "no checkpoint") || len(text) != 10 {
		t.Errorf("an empty folder gives %v, and leaves %q", err, text)
	}
}
