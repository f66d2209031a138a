package status

import (
	"os"
	"runtime"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/testenv"
)

func TestAServerAnswersOnlyItsUser(t *testing.T) {
	testenv.Root(t)
	server, err := Open(func(bool) Job { return Job{ID: "mine"} })
	if err != nil {
		t.Fatal(err)
	}
	defer server.Close()
	s := &source{name: server.listener.Addr().String(), uid: os.Geteuid()}
	if err := s.ask(askAll, time.Minute); err != nil || s.job.ID != "mine" {
		t.Fatalf("the server's own user got %+v, %v", s.job, err)
	}
	if err := (&source{name: s.name, uid: 1}).ask(askAll, time.Minute); err == nil {
		t.Error("a server passed for another user's")
	}

	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread() // for good: this thread becomes another user, and ends with the goroutine
		const nobody = 65534
		other := &source{name: s.name, uid: s.uid}
		if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, nobody, nobody, nobody); errno != 0 {
			t.Error(errno)
		} else if err := other.ask(askAll, time.Minute); err == nil {
			t.Errorf("another user got %+v", other.job)
		}
	}()
	<-done
}
