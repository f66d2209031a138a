package machine

import (
	"fmt"
	"testing"
	"testing/fstest"
	"time"
)

func TestStolenTimeIsRememberedForAWhile(t *testing.T) {
	var m stealMeter
	start := time.Now()
	for _, step := range []struct {
		second, user, stolen int
		want                 bool
	}{
		{0, 10000, 100, false},
		{1, 10000, 101, false}, // rounding
		{2, 0, 0, false},       // a failed reading
		{3, 10200, 104, false},
		{4, 10400, 124, true},
		{32, 16000, 125, true},
		{35, 16400, 125, false},
	} {
		stat := fmt.Sprintf("cpu  %d 0 0 99999 5 0 7 %d 0 0\ncpu0 1 1 1 1 1 1 1 99999 0 0\n", step.user, step.stolen)
		root := fstest.MapFS{"proc/stat": {Data: []byte(stat)}}
		if got := m.recent(root, start.Add(time.Duration(step.second)*time.Second)); got != step.want {
			t.Errorf("after %+v, high steal time is %t", step, got)
		}
	}
	if new(stealMeter).recent(fstest.MapFS{}, start) {
		t.Error("a system that does not tell has high steal time")
	}
}
