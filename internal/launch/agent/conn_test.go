package agent

import (
	"io"
	"net"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestOnlySilenceEndsAConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		near, far := net.Pipe()
		a, b := NewConn(near, near), NewConn(far, far)
		defer near.Close()
		defer a.Close(io.EOF)
		a.KeepAlive(time.Second)
		b.KeepAlive(time.Second)
		time.Sleep(time.Minute)

		// Nobody receives at a for a long time, as when the launcher's output goes to a pager.
		const messages = 100
		go func() {
			for i := range messages {
				b.Send(Exit{Rank: i})
			}
		}()
		time.Sleep(time.Minute)
		for i := range messages {
			if exit, err := Expect[Exit](a); err != nil || exit.Rank != i {
				t.Fatalf("message %d is %+v, %v", i, exit, err)
			}
		}

		b.Close(io.EOF)
		if _, err := a.Receive(); err == nil || !strings.Contains(err.Error(), "no sign of life for 1s") {
			t.Errorf("got %v", err)
		}
	})
}
