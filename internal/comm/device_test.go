package comm

import (
	"log/slog"
	"strings"
	"testing"
)

func TestOverdueCallsOfADeviceAreLogged(t *testing.T) {
	var log strings.Builder
	c, _ := pair(t, slog.New(slog.NewTextHandler(&log, nil)))
	c.Overdue(warnAfter, nil, nil)
	c.Overdue(warnAfter+1, nil, nil)
	c.Overdue(2*warnAfter, []int{1}, nil)
	for _, want := range []string{"a GPU stream of rank 0 has not passed a call for 30s", "rank 0 has waited 1m0s in a GPU call for rank 1"} {
		if strings.Count(log.String(), want) != 1 {
			t.Errorf("the log does not say %q once:\n%s", want, &log)
		}
	}
}
