package observe

import (
	"cmp"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func startTrace(t *testing.T) (*Recorder, string) {
	path := filepath.Join(t.TempDir(), "trace.json")
	r, err := Open(Config{Trace: path})
	check(t, err)
	return r, path
}

// tracks returns the track of each call in a trace.
func tracks(t *testing.T, path string) (ids []int) {
	var events []struct {
		Ph  string
		Tid int
	}
	text, err := os.ReadFile(path)
	check(t, cmp.Or(err, json.Unmarshal(text, &events)))
	for _, e := range events {
		if e.Ph == "X" {
			ids = append(ids, e.Tid)
		}
	}
	return ids
}

func TestFrozenHolderOfTheLockStopsNobody(t *testing.T) {
	r, path := startTrace(t)
	frozen, err := os.Open(path)
	check(t, err)
	defer frozen.Close()
	call := Call{Name: "Barrier", Number: 1, Began: time.Now()}

	check(t, unix.Flock(int(frozen.Fd()), unix.LOCK_EX))
	r.Record(call)
	check(t, r.Flush())
	if n := len(tracks(t, path)); n != 0 {
		t.Fatalf("%d calls were written without the lock", n)
	}
	check(t, unix.Flock(int(frozen.Fd()), unix.LOCK_UN))
	check(t, r.Flush())
	if n := len(tracks(t, path)); n != 1 {
		t.Fatalf("the trace has %d calls once the lock is free, want 1", n)
	}

	check(t, unix.Flock(int(frozen.Fd()), unix.LOCK_EX))
	r.Record(call)
	if err := r.Close(); !errors.Is(err, errLocked) {
		t.Errorf("Close returned %v, want %v", err, errLocked)
	}
}

func TestOverlappingMessagesGetTracksOfTheirOwn(t *testing.T) {
	r, path := startTrace(t)
	start := time.Now()
	for _, began := range []time.Duration{0, 5, 10, 30} {
		r.Record(Call{Name: "Send", Began: start.Add(began * time.Second), Took: 10 * time.Second})
	}
	check(t, r.Close())
	if got, want := tracks(t, path), []int{2, 4, 2, 2}; !slices.Equal(got, want) {
		t.Errorf("the tracks are %v, want %v", got, want)
	}
}

func TestAShortWriteLeavesTheTraceWhole(t *testing.T) {
	r, path := startTrace(t)
	call := Call{Name: "Barrier", Number: 1, Began: time.Now()}
	r.Record(call)
	check(t, r.Flush())
	for range 20_000 {
		r.Record(call)
	}
	var limit unix.Rlimit
	check(t, unix.Getrlimit(unix.RLIMIT_FSIZE, &limit))
	check(t, unix.Setrlimit(unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: 1 << 20, Max: limit.Max}))
	err := r.Close()
	check(t, unix.Setrlimit(unix.RLIMIT_FSIZE, &limit))
	if n := len(tracks(t, path)); n != 1 || !errors.Is(err, unix.EFBIG) {
		t.Errorf("the trace has %d calls, want 1, and the error is %v", n, err)
	}
}

func TestAJobAfterAnotherIsPartOfTheRun(t *testing.T) {
	first, path := startTrace(t)
	call := Call{Name: "Barrier", Number: 1, Began: time.Now()}
	first.Record(call)
	check(t, first.Close())
	second, err := Open(Config{Trace: path, Job: "second"})
	check(t, err)
	second.Record(call)
	if check(t, second.Close()); len(tracks(t, path)) != 2 {
		t.Errorf("the trace has %d calls, want 2", len(tracks(t, path)))
	}
}

func TestTwoRunsAreNotMixed(t *testing.T) {
	first, path := startTrace(t)
	call := Call{Name: "Barrier", Number: 1, Began: time.Now()}
	first.Record(call)
	check(t, first.Flush())

	sameRun, err := Open(Config{Trace: path, Job: "joined by the same process"})
	check(t, err)
	sameRun.Record(call)
	if check(t, sameRun.Close()); len(tracks(t, path)) != 2 {
		t.Errorf("two jobs of one process left %d calls", len(tracks(t, path)))
	}

	second, err := Open(Config{Trace: filepath.Dir(path) + "/./trace.json", Job: "second"}) // as if it were another process
	check(t, err)
	first.Record(call)
	second.Record(call)
	if err := first.Close(); !errors.Is(err, errReplaced) {
		t.Errorf("the first run's Close returned %v, want %v", err, errReplaced)
	}
	if check(t, second.Close()); len(tracks(t, path)) != 1 {
		t.Errorf("the second run's trace has %d calls, want 1", len(tracks(t, path)))
	}
}
