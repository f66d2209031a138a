//go:build linux && !tutti_static

package main

import (
	"testing"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/devices"
	"github.com/tutti/tutti/internal/gpu/gputest"
)

func TestRing(t *testing.T) {
	if !gputest.Real() {
		if err := devices.Adopt(&gputest.Fake{}); err != nil {
			t.Fatal(err)
		}
	}
	if err := tutti.Local(t.Context(), 3, run); err != nil {
		t.Error(err)
	}
}
