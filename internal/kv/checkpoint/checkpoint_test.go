package checkpoint

import (
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"hash/crc32"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/kv/optimizer"
	"github.com/tutti/tutti/internal/kv/shard"
	"github.com/tutti/tutti/internal/kv/table"
)

// version1 was written by two servers, and is never written again.
const version1 = "testdata/version1"

var newest = Choice{UpTo: math.MaxInt}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// describe prints all that a folder holds, as so many servers restore it.
func describe(t testing.TB, f Folder, servers int) string {
	var lines []string
	for index := range servers {
		s, _, err := f.Restore(newest, index, servers)
		must(t, err)
		defer s.Free()
		for _, k := range s.Sorted() {
			lines = append(lines, fmt.Sprintf("%q: %s, step %d, %v", k.Key, k.Form(), k.Step(), k.Optimizer))
			for _, b := range k.Blocks {
				lines = append(lines, fmt.Sprintf("%q: after %d steps %x, state %v", k.Key, b.Steps, b.Value, buffer.As[float32](b.State)))
			}
			if k.Sparse() {
				lines = append(lines, describeRows(k.Key, k.Rows)...)
			}
		}
	}
	slices.Sort(lines)
	return strings.Join(slices.Compact(lines), "\n") + "\n"
}

func describeRows(key string, t *table.Table) (lines []string) {
	for e := range t.Entries(false) {
		lines = append(lines, fmt.Sprintf("%q: row %d, age %d of %d: %v", key, e.ID, e.Age, t.Pushes(), buffer.As[float32](buffer.Raw(e.Data))))
	}
	for e := range t.Entries(true) {
		lines = append(lines, fmt.Sprintf("%q: candidate %d, age %d: %v", key, e.ID, e.Age, e.Data))
	}
	return lines
}

func TestVersion1StaysReadable(t *testing.T) {
	want, err := os.ReadFile(version1 + ".txt")
	for _, servers := range []int{1, 2, 5} {
		if got := describe(t, version1, servers); got != string(want) {
			t.Errorf("%d servers read\n%s%v", servers, got, err)
		}
	}
}

// twoCheckpoints returns a folder with version1, and a copy of it as its second.
func twoCheckpoints(t *testing.T) Folder {
	f := Folder(t.TempDir())
	for number := 1; number <= 2; number++ {
		must(t, os.CopyFS(f.Path(number), os.DirFS(Folder(version1).Path(1))))
	}
	return f
}

func TestAnyDamageIsNamedAndPassedOver(t *testing.T) {
	f := twoCheckpoints(t)
	for _, name := range []string{"manifest", "shard-0", "shard-1"} {
		path := filepath.Join(f.Path(2), name)
		whole, err := os.ReadFile(path)
		must(t, err)
		expect := func(how string) {
			s, found, err := f.Restore(newest, 0, 1)
			if err != nil || found.Number != 1 || len(found.Damaged) != 1 || !strings.HasPrefix(found.Damaged[0], path) {
				t.Fatalf("with %s %s, found %v, %v", name, how, found, err)
			}
			s.Free()
		}
		for at := 0; at < len(whole); at += 1 + len(whole)/100 {
			flipped := slices.Clone(whole)
			flipped[at] ^= 0x81
			must(t, os.WriteFile(path, flipped, 0o666))
			expect(fmt.Sprint("changed at ", at))
		}
		for _, length := range []int{0, len(whole) - 1} {
			must(t, os.WriteFile(path, whole[:length], 0o666))
			expect(fmt.Sprint("cut at ", length))
		}
		must(t, os.Remove(path))
		expect("gone")
		must(t, os.WriteFile(path, whole, 0o666))
	}
}

func TestANewerVersionIsNotTakenForDamage(t *testing.T) {
	f, text := twoCheckpoints(t), "tutti checkpoint 3\nanything\n"
	text += fmt.Sprintf(lastLine, crc32.Checksum([]byte(text), castagnoli))
	must(t, os.WriteFile(filepath.Join(f.Path(2), manifestName), []byte(text), 0o666))
	if _, _, err := f.Restore(newest, 0, 1); err == nil || !strings.Contains(err.Error(), "use a newer one") {
		t.Errorf("got %v", err)
	}
}

func (f Folder) emptyShard(draft string, index int) (File, error) {
	return f.WriteRecords(draft, index, func(*bufio.Writer) error { return nil })
}

func (f Folder) writeEmpty(keep int) (int, error) {
	return f.Write(Manifest{}, keep, func(draft string) (File, error) { return f.emptyShard(draft, 0) })
}

func TestAFileThatCannotBeReadIsNotTakenForDamage(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("it needs /proc for a plain file whose reads fail")
	}
	f := twoCheckpoints(t)
	m, err := ReadManifest(f.Path(2))
	must(t, err)
	m.Shards[0].Size = 0
	text, err := m.encode()
	must(t, errors.Join(err, os.WriteFile(filepath.Join(f.Path(2), manifestName), text, 0o666), os.Remove(shardPath(f.Path(2), 0))))
	must(t, os.Symlink("/proc/self/mem", shardPath(f.Path(2), 0)))
	if _, found, err := f.Restore(newest, 0, 1); !errors.Is(err, syscall.EIO) || found.Damaged != nil {
		t.Errorf("found %v, %v", found, err)
	}
}

func TestASnapshotIsOfItsMomentWhateverChanges(t *testing.T) {
	s, _, err := Folder(version1).Restore(newest, 0, 1)
	must(t, err)
	defer s.Free()
	f, m := Folder(t.TempDir()), ManifestOf(s)
	snapshot := Take(s, m.Keys, new(sync.Mutex))
	for range 20 { // enough for rows to be evicted
		for _, k := range s.Keys {
			for _, b := range k.Blocks {
				k.Apply(b, 1, optimizer.Delay{}, bytes.Repeat([]byte{0x3f}, len(b.Value)))
			}
			if k.Sparse() {
				must(t, k.Rows.Push(1, table.Batch{IDs: []uint64{2, 77}, Rows: slices.Repeat([]float32{1}, 2*k.Table.Width)}))
			}
		}
	}
	_, err = f.Write(m, 0, func(draft string) (File, error) { return f.WriteShard(t.Context(), draft, snapshot) })
	must(t, err)
	if got, want := describe(t, f, 1), describe(t, version1, 1); got != want {
		t.Errorf("got\n%swant\n%s", got, want)
	}
}

func TestAFolderStaysLockedWhileAnyProcessOfItsStoreLives(t *testing.T) {
	f := Folder(t.TempDir())
	first, err := f.Claim("ours")
	must(t, err)
	second, err := f.Join("ours")
	must(t, err)
	first()
	lock, err := os.Open(f.join(lockName))
	must(t, err)
	defer lock.Close()
	if !taken(lock, unix.LOCK_EX) {
		t.Error("the lock has lapsed")
	}
	second()
	other, err := f.Claim("theirs")
	must(t, err)
	other()
	if _, err := f.Join("ours"); err == nil || !strings.Contains(err.Error(), "another store") {
		t.Errorf("a store that has lost its folder gets %v", err)
	}
}

func TestOnlyOwnFilesAreRemoved(t *testing.T) {
	f := twoCheckpoints(t)
	for _, name := range []string{"draft-of-my-paper", "checkpoint-best", NewDraft()} {
		must(t, os.Mkdir(f.join(name), 0o777))
	}
	number, err := f.writeEmpty(2)
	must(t, err)
	names, err := filepath.Glob(f.join("*"))
	if want := []string{f.Path(2), f.Path(number), f.join("checkpoint-best"), f.join("draft-of-my-paper")}; !slices.Equal(names, want) {
		t.Errorf("the folder has %v, %v", names, err)
	}
	if _, err := f.emptyShard("../outside", 0); err == nil {
		t.Error("a path is taken for a draft")
	}
}

func TestOddNamesHideNoCheckpoint(t *testing.T) {
	f := twoCheckpoints(t)
	must(t, os.Rename(f.Path(2), f.Path(99_999_999)))
	must(t, os.Mkdir(f.Path(0), 0o777))
	number, err := f.writeEmpty(0)
	must(t, err)
	must(t, os.WriteFile(f.Path(number+1), nil, 0o666)) // no folder
	if _, found, err := f.Restore(newest, 0, 1); err != nil || found.Number != 100_000_000 || len(found.Damaged) != 1 {
		t.Errorf("found %v, %v", found, err)
	}
}

func TestAShardThatServer0CannotSeeIsNotCommitted(t *testing.T) {
	here, elsewhere, draft := Folder(t.TempDir()), Folder(t.TempDir()), NewDraft()
	first, err := here.emptyShard(draft, 0)
	second, other := elsewhere.emptyShard(draft, 1)
	must(t, cmp.Or(err, other))
	if _, err := here.Commit(draft, Manifest{Shards: []File{first, second}}, 0); err == nil || !strings.Contains(err.Error(), "shared folder") {
		t.Errorf("got %v", err)
	}
}

// Records are read before their checksum is known, so any bytes must be safe.
func FuzzRecords(f *testing.F) {
	dir := Folder(version1).Path(1)
	m, err := ReadManifest(dir)
	for i := range m.Shards {
		data, reading := os.ReadFile(shardPath(dir, i))
		err = errors.Join(err, reading)
		f.Add(data)
	}
	must(f, err)
	f.Fuzz(func(t *testing.T, data []byte) {
		l := loader{shard: shard.New(0, 1), filled: make([]int, len(m.Keys))}
		defer l.shard.Free()
		for _, meta := range m.Keys {
			k, err := l.shard.Add(meta)
			must(t, err)
			l.keys = append(l.keys, k)
		}
		if err := readRecords(bufio.NewReader(bytes.NewReader(data)), m.Keys, l.read); err != nil && err != errNonsense && !strings.Contains(err.Error(), "twice") {
			t.Fatal(err)
		}
	})
}
