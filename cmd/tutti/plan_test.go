package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/testenv"
)

func TestPlanListsVerifiesAndDraws(t *testing.T) {
	path := filepath.Join(t.TempDir(), "a plan.svg")
	out, err := exec.CommandContext(t.Context(), testenv.Build(t, "cmd/tutti"), "plan", "all_reduce",
		"-n", "8", "--hosts", "4", "--bytes", "16M", "--rank", "0,7", "--verify", "--plot", path).CombinedOutput()
	for _, want := range []string{"rank 7, on host 3", "Verified", "* two-level-ring", "24 MiB", "  halving-doubling"} {
		if err != nil || !strings.Contains(string(out), want) {
			t.Fatalf("%v: want %q in\n%s", err, want, out)
		}
	}
	if picture, err := os.ReadFile(path); err != nil || !strings.HasPrefix(string(picture), "<svg") {
		t.Errorf("%v: got %.40q", err, picture)
	}
}

func TestPlanRefusesBadInput(t *testing.T) {
	for args, want := range map[string]string{
		"all_reduce --bytes 1X":      "like 8, 64K or 1M",
		"all_reduce --rank 2":        "--rank is 2, but must be from 0 to 1",
		"all_reduce -n 257 --verify": "at most 256 ranks",
		"barrier --plot plan.png":    "must end in .svg",
		"barrier --plot no/such.svg": "no/such.svg",
	} {
		out, err := exec.CommandContext(t.Context(), testenv.Build(t, "cmd/tutti"), append([]string{"plan"}, strings.Fields(args)...)...).CombinedOutput()
		if err == nil || !strings.Contains(string(out), want) {
			t.Errorf("%s: got %v, %q; want an error with %q", args, err, out, want)
		}
	}
}
