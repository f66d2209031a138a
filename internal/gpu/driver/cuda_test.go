//go:build linux && !tutti_static

package driver

import (
	"maps"
	"strings"
	"testing"
)

func TestUnfitGPUsAreRefused(t *testing.T) {
	h100 := map[uintptr]int{75: 9, 41: 1, 99: 1, 122: 1}
	check := func(attributes map[uintptr]int) error {
		return checkFitness(Info{Name: "x"}, func(a uintptr) (int, error) { return attributes[a], nil })
	}
	if err := check(h100); err != nil {
		t.Error(err)
	}
	for _, c := range []struct {
		attribute uintptr
		value     int
		mention   string
	}{{75, 6, "capability 7.0"}, {41, 0, "unified"}, {99, 0, "host memory"}, {122, 0, "stream memory"}} {
		attributes := maps.Clone(h100)
		attributes[c.attribute] = c.value
		if err := check(attributes); err == nil || !strings.Contains(err.Error(), c.mention) {
			t.Errorf("%+v: got the error %v", c, err)
		}
	}
}
