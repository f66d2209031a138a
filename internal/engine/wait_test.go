package engine

import (
	"testing"
	"time"
)

func TestOneSlowYieldMakesNoRankWary(t *testing.T) {
	var w wariness
	var now time.Duration
	yield := func(times int, took time.Duration) bool {
		for range times {
			w.note(now, now+took)
			now += took
		}
		return now < w.until
	}
	if yield(1, 5*time.Millisecond) || yield(100, time.Microsecond) || yield(1, 5*time.Millisecond) {
		t.Error("stalls that are far apart have stopped the yielding")
	}
	if yield(3, time.Microsecond) || !yield(1, 5*time.Millisecond) {
		t.Error("a rank goes on yielding to a thread that computes")
	}
}
