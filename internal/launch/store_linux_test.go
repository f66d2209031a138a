package launch_test

import (
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/tutti/tutti/internal/testenv"
)

// withPyTorch returns a PATH whose Python has PyTorch, and no tutti.
func withPyTorch(t *testing.T) string {
	return "PATH=" + filepath.Join(testenv.Conda(t, "pytorch"), "bin") + ":" + os.Getenv("PATH")
}

// outlivesRankZero needs the store before the first process group, and after rank 0.
const outlivesRankZero = `import os, time, torch, torch.distributed as dist
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=False)
store.add("came", 1)
dist.init_process_group("gloo")
x = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(x)
dist.destroy_process_group()
if os.environ["RANK"] == "0":
    print(x.item())
    store.set("leaving", "yes")
    os._exit(0)
store.get("leaving")
time.sleep(2)
print(x.item(), store.add("came", 0), dist.is_torchelastic_launched())
`

func TestPyTorchScriptRunsUnchanged(t *testing.T) {
	path := withPyTorch(t)
	if !enter(t) {
		return
	}
	script := filepath.Join(t.TempDir(), "train.py")
	write(t, script, outlivesRankZero, 0o644)
	r := tutti(t, "--hosts host1,host2", script).with(path)
	write(t, filepath.Join(r.Dir, "random.py"), "raise SystemExit('not the standard one')", 0o644)
	r.exits(0).prints("[0] 3", "[1] 3 2 True")

	share := func(node int) *run {
		return prepare(t, "on", fmt.Sprint("host", node+1), testenv.Build(t, "cmd/tutti"), "run", "-n", "1",
			"--nodes", "2", "--node-rank", fmt.Sprint(node), "--addr", "host1:7000", script).with(path).start()
	}
	first, second := share(0), share(1)
	first.exits(0).prints("[0] 3")
	second.exits(0).prints("[1] 3 2 True")
}

func TestTheStoresDeathEndsTheJob(t *testing.T) {
	r := tutti(t, "-n 1", "python", "-c", `import os, time; print(os.environ["MASTER_PORT"]); time.sleep(600)`).with(withPyTorch(t))
	stores := processesWith("cmdline", "\x00127.0.0.1\x00"+r.start().read(1)[0]+"\x00")
	if len(stores) != 1 {
		t.Fatalf("the stores are %v", stores)
	}
	must(t, syscall.Kill(stores[0], syscall.SIGKILL))
	r.exits(137, "tutti: PyTorch's store (host ", "was killed by SIGKILL")
}

func TestTheStoreIsLeftToRankZero(t *testing.T) {
	const listens = `import os, socket
socket.create_server(("127.0.0.1", int(os.environ["MASTER_PORT"])))
print(os.environ["TORCHELASTIC_USE_AGENT_STORE"])`
	t.Run("in a Python without PyTorch", func(t *testing.T) {
		r := tutti(t, "-n 1", testenv.Program(t, "python3"), "-c", listens)
		write(t, filepath.Join(r.Dir, "sitecustomize.py"), "import sys; sys.modules['torch'] = None", 0o644)
		r.with("PYTHONPATH=.").exits(0).prints("False")
	})
	t.Run("on request", func(t *testing.T) {
		tutti(t, "-n 1 -x TORCHELASTIC_USE_AGENT_STORE=False", "python", "-c", listens).with(withPyTorch(t)).exits(0).prints("False")
	})
}
