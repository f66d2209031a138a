package rdma_test

import (
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/shared"
	"github.com/tutti/tutti/internal/testenv"
	"github.com/tutti/tutti/internal/transport/rdma"
)

// commandVariable holds the path of the tutti command, and is set only inside the machine.
const commandVariable = "RDMA_TEST_COMMAND"

// TestSoftwareRoCE runs itself in scripts/rdma-machine, where all that needs a device shares one boot.
func TestSoftwareRoCE(t *testing.T) {
	if os.Getenv(commandVariable) == "" {
		enterMachine(t)
		return
	}
	t.Run("Links", rdma.RunLinkTests)
	t.Run("Collectives", testCollectives)
	t.Run("PayloadAvoidsTCP", testPayloadAvoidsTCP)
	t.Run("AllReduceCopiesLittle", testCopies)
	t.Run("KilledPeer", testKilledPeer)
	t.Run("Store", testStore)
	t.Run("GPU", testGPU)
	t.Run("CutWire", testCutWire)
	t.Run("Fallbacks", testFallbacks)
	t.Run("DeadPort", testDeadPort)
	t.Run("ForbiddenHugePages", testForbiddenHugePages)
}

func enterMachine(t *testing.T) {
	switch {
	case testing.Short():
		t.Skip("boots an emulated machine")
	case runtime.GOARCH != "amd64":
		t.Skip("the emulated machine runs this host's programs, and is amd64")
	}
	testenv.Program(t, "qemu-system-x86_64")
	script := testenv.Path(t, "scripts/rdma-machine")
	if out, err := exec.Command(script, "--prepare").CombinedOutput(); err != nil {
		testenv.Lacks(t, "the emulated machine: %s", out)
	}
	buildGPUTests(t)
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	cmd := exec.CommandContext(t.Context(), script, self, "-test.v", "-test.timeout=8m", "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), commandVariable+"="+testenv.Build(t, "cmd/tutti"), storeVariable+"="+buildStoreTests(t))
	out, err := cmd.CombinedOutput()
	if t.Logf("%s", out); err != nil || !strings.Contains(string(out), "--- PASS: "+t.Name()+" ") {
		t.Fatalf("the tests in the machine failed: %v", err)
	}
}

// testForbiddenHugePages is here because it needs a kernel whose settings it may change.
func testForbiddenHugePages(t *testing.T) {
	const script = `echo 8 >/proc/sys/vm/nr_hugepages; mkdir /run/groups; mount -t cgroup2 none /run/groups; cd /run/groups
		echo +hugetlb >cgroup.subtree_control; mkdir pod; echo $PPID >pod/cgroup.procs`
	if out, err := exec.Command("sh", "-ec", script).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	for _, limit := range []string{"max", "0"} {
		if err := os.WriteFile("/run/groups/pod/hugetlb.2MB.max", []byte(limit), 0); err != nil {
			t.Fatal(err)
		}
		mem, err := shared.Alloc(2 * shared.HugePage)
		if err != nil {
			t.Fatal(err)
		}
		clear(mem)
		used, _ := os.ReadFile("/run/groups/pod/hugetlb.2MB.current")
		if err := shared.Free(mem); err != nil || (string(used) == "0\n") != (limit == "0") {
			t.Errorf("with the limit %s, %q bytes of huge pages were in use (%v)", limit, used, err)
		}
	}
}
