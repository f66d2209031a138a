package after

import (
	"context"
	"testing"
	"testing/synctest"
	"time"
)

func TestStopWaitsForAFunctionThatRuns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		finished := false
		stop := Done(ctx, func() {
			time.Sleep(time.Second)
			finished = true
		})
		cancel()
		if prevented := stop(); prevented || !finished {
			t.Errorf("stop returned %v, with finished = %v", prevented, finished)
		}
	})
}

func TestStopPreventsTheFunction(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		stop := Done(ctx, func() { t.Error("it ran") })
		if first, second := stop(), stop(); !first || !second {
			t.Error("stop reports that it came too late")
		}
		cancel()
		synctest.Wait()
	})
}
