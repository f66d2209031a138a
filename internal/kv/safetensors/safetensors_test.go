package safetensors

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/kv/checkpoint"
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
	must(t, Import([]string{write(t, header, []byte("\x07\x80\x3f\x00\xc0abcd"))}, folder, []string{"words"}, nil))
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
	if ids, _ := io.ReadAll(f.tensors[slices.IndexFunc(f.tensors, func(t *tensor) bool { return t.name == "rows.ids" })].open()); !bytes.Equal(ids, buffer.Raw([]int64{1, 2, 3, -1})) {
		t.Errorf("the ids are %x", ids)
	}
	folder := t.TempDir()
	must(t, Import([]string{path}, folder, nil, nil))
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
		{entry(`"dtype": "C128", "shape": [1], "data_offsets": [0, 16]`), "", `no dtype "C128"`},
		{entry(`"dtype": "U8", "shape": [8], "data_offsets": [0, 8]`), "", "last 8 bytes belong to no tensor"},
		{entry(`"dtype": "U8", "shape": [8], "data_offsets": [8, 16]`), "", "begins at 8"},
		{entry(`"dtype": "U8", "Shape": [16], "data_offsets": [0, 16]`), "", "needs a dtype, a shape"},
		{`{"__metadata__": {}, "__metadata__": {}}`, "", "there twice"},
		{entry(`"dtype": "F32", "shape": [4], "data_offsets": [0, 16]`), "w", "needs a matrix"},
		{entry(`"dtype": "F32", "shape": [4], "data_offsets": [0, 16]`), "v", "no tensor of that name"},
		{`{"w": {"dtype": "F16", "shape": [2, 1], "data_offsets": [0, 4]}, "w.ids": {"dtype": "I64", "shape": [2], "data_offsets": [4, 20]}}`, "w", "id 0 is there twice"},
	} {
		folder := filepath.Join(t.TempDir(), "new")
		data := make([]byte, 16+4*strings.Count(c.header, "20]"))
		err := Import([]string{write(t, c.header, data)}, folder, strings.Fields(c.table), nil)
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

// sharded returns a folder with a model in two files, and an index.
func sharded(t *testing.T) (folder string, files []string) {
	folder = t.TempDir()
	for i, name := range []string{"a", "b"} {
		files = append(files, filepath.Join(folder, fmt.Sprintf("model-%05d-of-00002.safetensors", i+1)))
		header := fmt.Sprintf(`{"__metadata__": {"from %s": "yes"}, "%[1]s": {"dtype": "U16", "shape": [1, 1], "data_offsets": [0, 2]}}`, name)
		must(t, os.Rename(write(t, header, []byte(name+name)), files[i]))
	}
	index := fmt.Sprintf(`{"weight_map": {"a": %q, "b": %q}}`, filepath.Base(files[0]), filepath.Base(files[1]))
	must(t, os.WriteFile(filepath.Join(folder, "model"+indexSuffix), []byte(index), 0o666))
	return folder, files
}

func TestShardsMakeOneCheckpointHoweverTheyAreNamed(t *testing.T) {
	folder, files := sharded(t)
	index := filepath.Join(folder, "model"+indexSuffix)
	check := func(calls ...[]string) {
		t.Helper()
		saved := t.TempDir()
		for _, from := range calls {
			must(t, Import(from, saved, nil, func(string) {}))
		}
		const want = `{"__metadata__":{"from a":"yes","from b":"yes"},"a":{"dtype":"U16","shape":[1,1],"data_offsets":[0,2]},` +
			`"b":{"dtype":"U16","shape":[1,1],"data_offsets":[2,4]}}`
		if _, got := export(t, saved); !bytes.HasPrefix(got[8:], []byte(want)) || !bytes.HasSuffix(got, []byte("aabb")) {
			t.Errorf("%v gives %q", calls, got)
		}
	}
	refused := func(from, want string) {
		t.Helper()
		if err := Import([]string{from}, t.TempDir(), nil, nil); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	check([]string{index})
	check([]string{folder})
	check(files)
	check(files[:1], files[1:], files[:1])
	must(t, os.WriteFile(index, []byte(`{"weight_map": {"a": "../x.safetensors"}}`), 0o666))
	refused(folder, "not a safetensors file in its folder")
	must(t, os.WriteFile(index, fmt.Appendf(nil, `{"weight_map": {"b": %q}}`, filepath.Base(files[0])), 0o666))
	refused(folder, `lacks "b"`)
	must(t, os.Remove(index))
	check([]string{folder})
	must(t, os.Link(files[1], filepath.Join(folder, "other.safetensors")))
	refused(folder, `"b" is in `+files[1]+" too")
	must(t, os.Remove(files[0]))
	refused(folder, "only 1 of the 2 files")
}

func TestAnImportKeepsTheOtherKeysWithTheirState(t *testing.T) {
	_, files := sharded(t)
	folder := checkpoint.Folder(t.TempDir())
	must(t, os.CopyFS(string(folder), os.DirFS("../checkpoint/testdata/version1")))
	var notes []string
	must(t, Import(files, string(folder), nil, func(note string) { notes = append(notes, note) }))
	before, _, err := folder.Restore(checkpoint.Choice{UpTo: 1}, 0, 1)
	must(t, err)
	defer before.Free()
	after, _, err := folder.Restore(checkpoint.Choice{UpTo: 2}, 0, 1)
	must(t, err)
	defer after.Free()
	if len(after.Keys) != len(before.Keys)+2 || len(notes) != 1 {
		t.Errorf("%d keys have become %d, and the notes are %q", len(before.Keys), len(after.Keys), notes)
	}
	for name, k := range before.Keys {
		got := after.Keys[name]
		if !reflect.DeepEqual(got.Meta, k.Meta) || !reflect.DeepEqual(got.Blocks, k.Blocks) ||
			k.Sparse() && !reflect.DeepEqual(slices.Collect(got.Rows.Entries(false)), slices.Collect(k.Rows.Entries(false))) {
			t.Errorf("%q has changed", name)
		}
	}
}

func TestAnImportDoesNotBuildOnDamage(t *testing.T) {
	_, files := sharded(t)
	folder := checkpoint.Folder(t.TempDir())
	must(t, Import(files[:1], string(folder), nil, func(string) {}))
	must(t, os.Truncate(filepath.Join(folder.Path(1), "shard-0"), 1))
	if err := Import(files[1:], string(folder), nil, func(string) {}); err == nil || !strings.Contains(err.Error(), "no checkpoint is whole") {
		t.Errorf("got %v", err)
	}
}

func TestAnImportMakesNothingThatCannotBeExported(t *testing.T) {
	folder := t.TempDir()
	must(t, Import([]string{write(t, `{"a":{"dtype":"F32","shape":[1,1],"data_offsets":[0,4]}}`, make([]byte, 4))}, folder, []string{"a"}, func(string) {}))
	ids := write(t, `{"a.ids":{"dtype":"I64","shape":[1],"data_offsets":[0,8]}}`, make([]byte, 8))
	if err := Import([]string{ids}, folder, nil, func(string) {}); err == nil || !strings.Contains(err.Error(), "exports its ids") {
		t.Errorf("got %v", err)
	}
}

func TestBothWaysStream(t *testing.T) {
	const size = 16 << 20
	header := fmt.Sprintf(`{"w": {"dtype": "U8", "shape": [%d], "data_offsets": [0, %[1]d]},
		"t": {"dtype": "F32", "shape": [1024, 4096], "data_offsets": [%[1]d, %d]}}`, size, 2*size)
	path, folder := write(t, header, make([]byte, 2*size)), t.TempDir()
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	must(t, Import([]string{path}, folder, []string{"t"}, nil))
	must(t, Export(folder, path, nil))
	if runtime.ReadMemStats(&after); after.TotalAlloc-before.TotalAlloc > size*3/4 {
		t.Errorf("they have allocated %d bytes", after.TotalAlloc-before.TotalAlloc)
	}
}
