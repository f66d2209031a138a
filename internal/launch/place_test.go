package launch

import (
	"fmt"
	"testing"

	"github.com/tutti/tutti/internal/launch/hostfile"
)

func TestRanksOnHosts(t *testing.T) {
	for _, c := range []struct {
		hosts     string
		ranks     int
		allocated bool
		want      string
	}{
		{"a:4,b:2", 0, false, "a[0 1 2 3]b[4 5]"},
		{"a:4,b:4,c:4", 5, false, "a[0 1 2 3]b[4]"},
		{"a:2,b", 0, false, "a[0 1]b[2]"},
		{"a,b,c", 0, false, "a[0]b[1]c[2]"},
		{"a,b,c", 7, false, "a[0 1 2]b[3 4]c[5 6]"},
		{"a,b,c", 2, false, "a[0]b[1]"},
		{"a,b,a,b", 0, false, "a[0 2]b[1 3]"},
		{"a,b,a,b", 2, false, "a[0]b[1]"},
		{"a port=1,a port=2,a port=1", 0, false, "a[0 2]a[1]"},
		{"a:1,b:1", 4, true, "a[0 1]b[2 3]"},
	} {
		hosts, err := hostfile.ParseList(c.hosts)
		if err != nil {
			t.Fatal(err)
		}
		places, _, err := arrange(Job{Hosts: hosts, Ranks: c.ranks, Allocated: c.allocated})
		got := ""
		for _, p := range places {
			got += fmt.Sprintf("%s%v", p.host.Name, p.ranks)
		}
		if err != nil || got != c.want {
			t.Errorf("%d ranks on %s: got %v, %v; want %s", c.ranks, c.hosts, got, err, c.want)
		}
	}
}
