package tutti_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/tutti/tutti"
)

func TestAFrozenSenderHoldsNoRecvPastItsDeadline(t *testing.T) {
	const n = 1 << 23
	for _, transport := range []string{"shm", "tcp"} {
		for _, when := range []string{"at the start", "midway"} {
			t.Run(transport+" "+when, func(t *testing.T) {
				t.Parallel()
				settings := []string{"TUTTI_TRANSPORT=" + transport, "TUTTI_COPY=staged", "TUTTI_TIMEOUT=1m"}
				onProcesses(t, 2, settings, func(ctx context.Context, p process) error {
					s, err := make([]int32, n), p.Barrier(ctx)
					if p.Rank() == 0 {
						fill(s, 0)
						p.mark("sending", 0)
						return cmp.Or(err, p.Send(ctx, tutti.Of(s), 1, 0), sumsRight(ctx, p.Comm, 10), p.Close())
					}
					p.await("sending")
					time.Sleep(100 * time.Millisecond)
					arrived := false
					if when == "midway" && err == nil {
						arrived, err = beginToReceive(ctx, p.Comm, s, func() {})
					}
					p.freeze(0)
					for i := 0; i < 3 && !arrived && err == nil; i++ { // if one were held, nobody would thaw the sender
						brief, cancel := context.WithTimeout(ctx, 30*time.Millisecond)
						err = p.Recv(brief, tutti.Of(s), 0, 0)
						if arrived = err == nil; errors.Is(err, context.DeadlineExceeded) {
							err = p.Err()
						}
						cancel()
					}
					if p.thaw(0); !arrived && err == nil {
						given := s
						clear(given)
						s = make([]int32, n)
						if err = p.Recv(ctx, tutti.Of(s), 0, 0); expect(given, func(int) int32 { return 0 }) != nil {
							return fmt.Errorf("a buffer was written after its Recv had returned (%v)", err)
						}
					}
					return cmp.Or(err, expect(s, dataOf(0)), sumsRight(ctx, p.Comm, 10), p.Close())
				})
			})
		}
	}
}
