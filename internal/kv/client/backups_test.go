package client

import (
	"slices"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/kv/protocol"
)

func TestBackupsAreFarAndEvenlySpread(t *testing.T) {
	for places, want := range map[string][]int{ // a kernel and a network for each server
		"a1 a1 a1":    {1, 2, 0},
		"a1 a1 b1 b1": {2, 3, 0, 1},
		"a1 a1 a1 b1": {3, 3, 3, 0},
		"a1 a1 a2 a2": {2, 3, 0, 1},
		"a1 a2 b1":    {2, 2, 0},
	} {
		var hosts []protocol.Host
		for place := range strings.FieldsSeq(places) {
			hosts = append(hosts, protocol.Host{Kernel: place[:1], Network: place[1:]})
		}
		if got := placeBackups(hosts); !slices.Equal(got, want) {
			t.Errorf("%s gives %v, want %v", places, got, want)
		}
	}
}
