package agent

import (
	"io"
	"os/exec"
	"testing"
)

// A signal can find a rank's group empty between the wait for the rank and the report of its end.
func TestARankWhoseGroupWasSeenEmptyStillEnds(t *testing.T) {
	cmd := exec.Command("true")
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	defer cmd.Process.Release()
	silence, open := io.Pipe()
	defer open.Close()
	f, pid := newProcessTree(NewConn(silence, io.Discard), new(serverPool)), cmd.Process.Pid
	f.ranks[pid], f.running[pid] = 0, new(child)
	f.gone.Store(pid, true)
	if f.reap(); len(f.running) > 0 {
		t.Error("the rank's end went unnoticed")
	}
}

func TestASignalWithoutANameIsStillASignal(t *testing.T) {
	if got, want := exitOf(0, 1, 40), (Exit{Pid: 1, Status: 168, Signal: "signal 40"}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}
