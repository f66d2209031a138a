package main

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/testenv"
)

// runBench runs the command with short batches, and returns its output and its errors.
func runBench(t *testing.T, before []string, args ...string) (stdout, stderr string, err error) {
	argv := append(append(before, testenv.Build(t, "cmd/tutti"), "bench", "--batches=1", "--batch-time=0"), args...)
	var out, errs bytes.Buffer
	cmd := exec.CommandContext(t.Context(), argv[0], argv[1:]...)
	cmd.Stdout, cmd.Stderr = &out, &errs
	err = cmd.Run()
	return out.String(), errs.String(), err
}

func TestBenchStartsItsRanks(t *testing.T) {
	out, errs, err := runBench(t, nil, "all_reduce", "-n", "3", "-b", "1K", "-e", "1M", "-f", "32", "-d", "half", "-o", "avg")
	rows := regexp.MustCompile(`(?m)^ +\d+ +\d+ +float16 +avg +-1( +[\d.]+ +[\d.]+ +[\d.]+ +0){2}$`).FindAllString(out, -1)
	if err != nil || len(rows) != 3 || !strings.Contains(out, "3 ranks") || !strings.Contains(out, ": 0 OK") {
		t.Errorf("%v\n%s%s", err, out, errs)
	}
}

func TestBenchIsOneRankUnderALauncher(t *testing.T) {
	launcher := []string{"env", "TUTTI_TRANSPORT=tcp", testenv.Build(t, "cmd/tutti"), "run", "-n", "3", "--unmarked", "--"}
	out, errs, err := runBench(t, launcher, "all_gather", "-b", "12K", "-e", "12K", "--json")
	var row struct {
		Ranks, Bytes int
		Transport    string
	}
	if err != nil || json.Unmarshal([]byte(out), &row) != nil || row.Ranks != 3 || row.Bytes != 12<<10 || row.Transport != "tcp" {
		t.Errorf("%v\n%s%s", err, out, errs)
	}
}

func TestBenchTakesTheNamesOfTheAPI(t *testing.T) {
	for _, name := range []string{"all_to_all", "AllToAll"} {
		if out, errs, err := runBench(t, nil, name, "-e", "8", "--json"); err != nil || !strings.Contains(out, `"operation":"alltoall"`) {
			t.Errorf("%s: %v\n%s%s", name, err, out, errs)
		}
	}
}

func TestBenchPlotsEachWayToCopy(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux has the shared-memory transport")
	}
	path := filepath.Join(t.TempDir(), "a plot.svg")
	out, errs, err := runBench(t, nil, "copy", "-b", "64K", "-e", "256K", "--json", "--plot", path)
	if err != nil {
		t.Fatalf("%v\n%s%s", err, out, errs)
	}
	svg, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	for _, way := range []string{"staged", "receiver-cached", "sender-stream", "default-alloc"} {
		if rows, lines := strings.Count(out, `"copy":"`+way+`"`), bytes.Count(svg, []byte(way)); rows != 4 || lines != 2 {
			t.Errorf("%s has %d rows and %d lines, want 4 and 2", way, rows, lines)
		}
	}
}

func TestBenchRefusesBadInput(t *testing.T) {
	for args, want := range map[string]string{
		"all_sum":                     "choose one of all_reduce, all_gather",
		"all_reduce -d complex":       "choose one of int8,",
		"all_reduce -o xor":           "choose one of sum,",
		"all_reduce --memory disk":    "choose one of alloc,",
		"all_reduce -b 1X":            "like 8, 64K or 1M",
		"all_reduce -b 2M -e 1M":      "-b (2 MiB) is more than -e (1 MiB)",
		"all_reduce -f 1":             "at least 2",
		"all_reduce -f 0":             "at least 2",
		"all_reduce --servers 2":      "only for the operation kv",
		"all_reduce -n 0":             "at least 1",
		"all_reduce -e 2T":            "more than the largest size",
		"all_reduce --plot a.txt":     "must end in .svg",
		"all_reduce --plot no/to.svg": "there is no folder",
		"reduce -r 2":                 "the ranks are 0 to 1",
		"pingpong -n 1":               "at least 2 ranks",
		"copy -n 3":                   "runs on 2 ranks",
	} {
		if out, errs, err := runBench(t, nil, strings.Fields(args)...); err == nil || out != "" || strings.Count(errs, want) != 1 {
			t.Errorf("%s: want an error with %q, got %v\n%s%s", args, want, err, out, errs)
		}
	}
}
