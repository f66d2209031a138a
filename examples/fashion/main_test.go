package main

import (
	"context"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tutti/tutti/examples/internal/dataset/datasettest"
	"github.com/tutti/tutti/internal/testenv"
)

// dieAt names a variable that makes the test binary act as the program, with one difference: in
// the first attempt, the first rank 0 is killed as soon as it has printed the variable's text.
// With always set too, so is any rank.
const (
	dieAt  = "FASHION_TEST_DIE_AT"
	always = "FASHION_TEST_ALWAYS"
)

type fuse string

func (text fuse) Write(p []byte) (int, error) {
	n, err := os.Stdout.Write(p)
	if strings.Contains(string(p), string(text)) && (os.Getenv(always) != "" || os.Getenv("RANK") == "0" && os.Getenv("TUTTI_RESTART") == "0") {
		syscall.Kill(os.Getpid(), syscall.SIGKILL)
		time.Sleep(time.Minute)
	}
	return n, err
}

func TestMain(m *testing.M) {
	if text := os.Getenv(dieAt); text != "" {
		os.Exit(command(os.Args[1:], fuse(text)))
	}
	os.Exit(m.Run())
}

// launch runs `tutti run` with the given variable, if any, and returns all that it printed.
func launch(t *testing.T, variable string, args ...string) (string, error) {
	tutti := testenv.Build(t, "cmd/tutti")
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, tutti, append([]string{"run"}, args...)...)
	cmd.Env = append(os.Environ(), strings.Fields(variable)...)
	out, err := cmd.CombinedOutput()
	return string(out), err
}

var lastLines = regexp.MustCompile(`test accuracy (\d\.\d{4})\n.*identical weights \((\d+) compared, SHA-256 (\w+)\)\n`)

// wantResult checks the accuracy and the number of ranks at the end, and returns the weights' hash.
func wantResult(t *testing.T, out string, ranks int) string {
	t.Helper()
	all := lastLines.FindAllStringSubmatch(out, -1)
	if all == nil {
		t.Fatalf("no result in:\n%s", out)
	}
	m := all[len(all)-1]
	if accuracy, _ := strconv.ParseFloat(m[1], 64); accuracy < 0.85 || m[2] != strconv.Itoa(ranks) {
		t.Errorf("want an accuracy of 0.85 on %d ranks, got:\n%s", ranks, out)
	}
	return m[3]
}

func TestLearnsFashionMNIST(t *testing.T) {
	if testing.Short() {
		t.Skip("trains for several seconds")
	}
	datasettest.Real(t)
	out, err := launch(t, "", "-n", "2", "--", testenv.Build(t, "examples/fashion"))
	if err != nil {
		t.Fatal(err, out)
	}
	wantResult(t, out, 2)
	if strings.Count(out, "images/s\n") != 20 || strings.ContainsAny(out, "\r\x1b") {
		t.Errorf("want 20 plain lines of progress, got:\n%q", out)
	}
}

func TestTransportsGiveTheSameWeights(t *testing.T) {
	data, hashes := datasettest.Small(t, 1000), map[string]bool{}
	for _, transport := range []string{"shm", "tcp"} {
		out, err := launch(t, "TUTTI_REPRODUCIBLE=1 TUTTI_TRANSPORT="+transport, "-n", "3", "--", testenv.Build(t, "examples/fashion"), "-data", data, "-epochs", "3")
		if err != nil {
			t.Fatal(err, out)
		}
		hashes[wantResult(t, out, 3)] = true
	}
	if len(hashes) != 1 {
		t.Errorf("got %v", hashes)
	}
}

func TestSurvivorsGoOn(t *testing.T) {
	out, _ := launch(t, dieAt+"=10/20", "-n", "3", "--keep-going", "--", os.Args[0], "-data", datasettest.Small(t, 1200), "-epochs", "2")
	if !regexp.MustCompile(`going on with 2 of 3 ranks: rank 0 .* exited`).MatchString(out) {
		t.Errorf("no word of the loss in:\n%s", out)
	}
	wantResult(t, out, 2)
}

func TestTwentyKillsCostNoAccuracy(t *testing.T) {
	if testing.Short() {
		t.Skip("trains for several seconds")
	}
	datasettest.Real(t)
	var accuracy [2]float64
	for i, variable := range []string{dieAt + "=never", dieAt + "=images/s " + always + "=1"} {
		out, err := launch(t, variable, "-n", "3", "--elastic", "3", "--", os.Args[0], "-epochs", "1")
		if kills := strings.Count(out, "going on with 2 of 3"); err != nil || kills != 20*i {
			t.Fatalf("%d kills, and the error %v:\n%s", kills, err, out)
		}
		accuracy[i], _ = strconv.ParseFloat(lastLines.FindStringSubmatch(out)[1], 64)
	}
	if t.Logf("accuracy %v with no kill, %v with 20", accuracy[0], accuracy[1]); accuracy[0] < 0.8 || math.Abs(accuracy[0]-accuracy[1]) > 0.005 {
		t.Error("want them within half a point, and over 0.8")
	}
}

func TestRestartResumes(t *testing.T) {
	if testing.Short() {
		t.Skip("is slow under the race detector")
	}
	data := datasettest.Small(t, batchSize) // one step in each epoch
	for _, ranks := range []int{1, 2} {
		checkpoint := filepath.Join(t.TempDir(), "saved weights")
		out, err := launch(t, dieAt+"=60/80", "-n", strconv.Itoa(ranks), "--restarts", "1", "--", os.Args[0], "-data", data, "-epochs", "80", "-checkpoint", checkpoint)
		if err != nil || !strings.Contains(out, "resuming from "+checkpoint) {
			t.Fatalf("did not resume: %v\n%s", err, out)
		}
		hash := wantResult(t, out, ranks)
		if ranks > 1 {
			continue // the survivor may have taken some steps alone, which round differently
		}
		unbroken, _ := launch(t, dieAt+"=never", "-n", "1", "--", os.Args[0], "-data", data, "-epochs", "80")
		if !strings.Contains(out, "at step 50\n") || hash != wantResult(t, unbroken, 1) {
			t.Errorf("a restart changed the result:\n%s\nwithout it:\n%s", out, unbroken)
		}
	}
}

func TestBadInput(t *testing.T) {
	data, notes := datasettest.Small(t, 10), filepath.Join(t.TempDir(), "notes")
	if err := os.WriteFile(notes, []byte("precious"), 0o666); err != nil {
		t.Fatal(err)
	}
	for want, args := range map[string][]string{
		"apt install dataset-fashion-mnist": {"-data", t.TempDir()},
		"no checkpoint of this program":     {"-data", data, "-checkpoint", notes},
		"cannot save the checkpoint":        {"-data", data, "-checkpoint", filepath.Join(data, "absent", "file")},
		"1 to 1000 epochs":                  {"-epochs", "0"},
	} {
		out, err := launch(t, "", append([]string{"-n", "2", "--", testenv.Build(t, "examples/fashion")}, args...)...)
		if err == nil || !strings.Contains(out, want) {
			t.Errorf("%q: want a failure that says %q, got %v:\n%s", args, want, err, out)
		}
	}
	if content, _ := os.ReadFile(notes); string(content) != "precious" {
		t.Errorf("a file that is no checkpoint now holds %q", content)
	}
}

func TestDamagedCheckpoint(t *testing.T) {
	path, saved, loaded := filepath.Join(t.TempDir(), "weights"), &state{Step: 7}, new(state)
	saved.Velocity[3] = 0.5
	if err := saved.save(path); err != nil {
		t.Fatal(err)
	}
	if err := loaded.load(path); err != nil || *loaded != *saved {
		t.Fatalf("the state did not come back: %v", err)
	}
	content, _ := os.ReadFile(path)
	content[1000] ^= 1
	os.WriteFile(path, content, 0o666)
	if err := loaded.load(path); err == nil || !strings.Contains(err.Error(), "damaged") {
		t.Errorf("a flipped bit gives %v", err)
	}
}
