package main

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/tutti/tutti/examples/internal/dataset/datasettest"
)

// asProgram names a variable that makes the test binary act as the program.
const asProgram = "GOMLX_TEST_AS_PROGRAM"

func TestMain(m *testing.M) {
	if os.Getenv(asProgram) != "" {
		main()
		return
	}
	os.Exit(m.Run())
}

func TestThreeRanks(t *testing.T) {
	tutti := filepath.Join(t.TempDir(), "tutti")
	build := exec.Command("go", "build", "-C", "../..", "-o", tutti, "./cmd/tutti")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	launch := func(images int) (string, error) {
		ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
		defer cancel()
		cmd := exec.CommandContext(ctx, tutti, "run", "-n", "3", "--", os.Args[0], "-data", datasettest.Small(t, images), "-epochs", "2")
		cmd.Env = append(os.Environ(), asProgram+"=1")
		out, err := cmd.CombinedOutput()
		return string(out), err
	}

	// The ranks start from different weights and see different images, so they end alike only if
	// both the broadcast and the averaging work.
	learnt := regexp.MustCompile(`test accuracy (0\.9|1\.0)\d{3}\n.*identical weights \(3 compared`)
	if out, err := launch(2000); err != nil || !learnt.MatchString(out) {
		t.Errorf("%v:\n%s", err, out)
	}
	if out, err := launch(100); err == nil || !strings.Contains(out, "100 images are too few for 3 ranks") {
		t.Errorf("%v:\n%s", err, out)
	}
}
