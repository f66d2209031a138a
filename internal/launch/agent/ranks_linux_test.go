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
	f := &family{conn: NewConn(silence, io.Discard), ranks: map[int]int{cmd.Process.Pid: 0}, servers: new(serverPool)}
	f.gone.Store(cmd.Process.Pid, true)
	ended := make(chan struct{})
	f.reap(f.ranks, ended)
	select {
	case <-ended:
	default:
		t.Error("the rank's end went unnoticed")
	}
}

func TestASignalWithoutANameIsStillASignal(t *testing.T) {
	if got, want := exitOf(0, 1, 40), (Exit{Pid: 1, Status: 168, Signal: "signal 40"}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}
