package launch

import (
	"fmt"
	"testing"

	"github.com/tutti/tutti/internal/launch/hostfile"
)

func TestRanksOnHosts(t *testing.T) {
	for _, c := range []struct {
		hosts string
		ranks int
		want  string
	}{
		{"a:4,b:2", 0, "[4 2]"},
		{"a:4,b:4,c:4", 5, "[4 1 0]"},
		{"a:2,b", 0, "[2 1]"},
		{"a,b,c", 0, "[1 1 1]"},
		{"a,b,c", 7, "[3 2 2]"},
		{"a,b,c", 2, "[1 1 0]"},
	} {
		hosts, err := hostfile.ParseList(c.hosts)
		if err != nil {
			t.Fatal(err)
		}
		if got, err := countRanks(c.ranks, hosts); err != nil || fmt.Sprint(got) != c.want {
			t.Errorf("%d ranks on %s: got %v, %v; want %s", c.ranks, c.hosts, got, err, c.want)
		}
	}
}
