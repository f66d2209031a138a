package rdma_test

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/testenv"
)

// storeVariable holds the path of the parameter server's test program.
const storeVariable = "RDMA_TEST_STORE"

func buildStoreTests(t *testing.T) string {
	path := testenv.Path(t, "build/test/kvstore.test")
	if out, err := exec.Command("go", "test", "-c", "-o", path, testenv.Path(t, "kvstore")).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	return path
}

// testStore runs the few of those tests that an emulated machine has time for.
func testStore(t *testing.T) {
	tests := "TestPushesAreSummed/servers=1|TestRowsAreMadeOnFirstUse/servers=3|TestAsyncDropsWhatIsTooStale"
	out, err := exec.Command(os.Getenv(storeVariable), "-transport=rdma", "-test.v", "-test.run="+tests).CombinedOutput()
	if err != nil || strings.Count("\n"+string(out), "\n--- PASS") != 3 {
		t.Errorf("%v\n%s", err, out)
	}
}
