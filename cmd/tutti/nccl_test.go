package main

import (
	"strings"
	"testing"
)

func TestShareGPUs(t *testing.T) {
	for _, c := range []struct {
		rank, ranks, visible string
		gpus                 int
		want                 string
	}{
		{"1", "2", "", 1, "CUDA_VISIBLE_DEVICES=0 LOCAL_RANK=0"},
		{"1", "4", "", 2, "CUDA_VISIBLE_DEVICES=0 LOCAL_RANK=0"},
		{"2", "4", "", 2, "CUDA_VISIBLE_DEVICES=1 LOCAL_RANK=0"},
		{"2", "3", "5, GPU-8932f937", 2, "CUDA_VISIBLE_DEVICES=GPU-8932f937 LOCAL_RANK=0"},
		{"1", "2", "", 2, ""},
		{"1", "2", "", 0, ""},
		{"", "", "", 1, ""},
	} {
		t.Setenv("LOCAL_RANK", c.rank)
		t.Setenv("LOCAL_WORLD_SIZE", c.ranks)
		t.Setenv("CUDA_VISIBLE_DEVICES", c.visible)
		if got := strings.Join(shareGPUs(func() int { return c.gpus }), " "); got != c.want {
			t.Errorf("%+v: got %q", c, got)
		}
	}
}
