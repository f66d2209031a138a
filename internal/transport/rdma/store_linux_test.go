package rdma_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/testenv"
)

// storeVariable holds the folder of the parameter server's test programs.
const storeVariable = "RDMA_TEST_STORE"

func buildStoreTests(t *testing.T) string {
	folder := testenv.Path(t, "build/test/store") + "/"
	build := exec.Command("go", "test", "-c", "-o", folder, "./kvstore", "./examples/kvfashion")
	build.Dir = testenv.Path(t, ".")
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	return folder
}

// testStore runs those tests in their short form, but for two that are about disks alone.
func testStore(t *testing.T) {
	run := func(name, pkg, want string, args ...string) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cmd := exec.Command(filepath.Join(os.Getenv(storeVariable), filepath.Base(pkg)+".test"), append(args, "-test.short", "-test.v")...)
			cmd.Dir, cmd.Env = testenv.Path(t, pkg), append(os.Environ(), "TUTTI_TRANSPORT=rdma")
			out, err := cmd.CombinedOutput()
			if err != nil || !strings.Contains(string(out), want) {
				t.Errorf("%v, or no %q in\n%s", err, want, out)
			}
			t.Log(strings.Count("\n"+string(out), "\n--- PASS"), "tests have passed")
		})
	}
	const restarts = "Kills|Restart|StaysAway|Checkpoint"
	flags := []string{"-transport=rdma", "-command=" + os.Getenv(commandVariable)}
	run("Calls", "kvstore", "PASS: TestPushesAreSummed", append(flags, "-test.run=^Test", "-test.skip=AFolderIsForOneStore|"+restarts)...)
	run("Restarts", "kvstore", "PASS: TestKillsLose", append(flags, "-test.run="+restarts, "-test.skip=AFolderIsForOneStore|AFullDisk")...)
	run("Training", "examples/kvfashion", "linked by rdma")
}
