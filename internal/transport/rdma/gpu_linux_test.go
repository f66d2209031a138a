package rdma_test

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/testenv"
)

const gpuTests = "build/test/cuda.test"

// testGPU carries the buffers and port channels of a fake GPU.
func testGPU(t *testing.T) {
	cmd := exec.Command(testenv.Path(t, gpuTests), "-test.v", "-test.run=^TestOverRDMA$")
	cmd.Env = append(os.Environ(), "TEST_RDMA=1")
	if out, err := cmd.CombinedOutput(); err != nil || !strings.Contains(string(out), "--- PASS: TestOverRDMA/") {
		t.Errorf("%v\n%s", err, out)
	}
}

func buildGPUTests(t *testing.T) {
	if out, err := exec.Command("go", "test", "-c", "-o", testenv.Path(t, gpuTests), testenv.Path(t, "cuda")).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
}
