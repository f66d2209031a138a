package main

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/testenv"
)

func TestHelpAndMisuse(t *testing.T) {
	const runUsage = "Usage: tutti run [flags] -- <program> [<argument> ...]\n\nStart the ranks"
	for _, c := range []struct {
		args, want string
		status     int
	}{
		{"", "Usage: tutti <command>", 0},
		{"help", "Usage: tutti <command>", 0},
		{"help kv export", "Usage: tutti kv export <checkpoint> <file>", 0},
		{"help run", runUsage, 0},
		{"help run false", runUsage, 0},
		{"run --help", runUsage, 0},
		{"kube -h", "Usage: tutti kube --ranks=N [flags] -- <program> [<argument> ...]\n", 0},
		{"run echo help --version", "help --version\n", 0},
		{"version", " go1.", 0},
		{"--version", " go1.", 0},
		{"runn", `did you mean "run"? See tutti --help`, 2},
		{"run --bad true", "unknown flag --bad; see tutti run --help", 2},
		{"run -np 2 --unmarked --grace 30 printf x", "x\nx\n", 0},
		{"run --nnodes=1 -np 1 echo -np", "-np\n", 0},
		{"run -hostfile /dev/null true", "no host with a slot", 1},
		{"run --nproc_per_node=2 train.py", "write -n N", 2},
		{"run -n 2 -m train", "python -m", 2},
		{"run --hosts localhost no-such-host -- true", "put commas", 1},
		{"run --hosts ./help.go -- true", "write --hostfile ./help.go", 1},
		{"bench", "; see tutti bench --help", 2},
		{"kv", "; see tutti kv --help", 2},
		{"kv export", "; see tutti kv export --help", 2},
	} {
		cmd := exec.CommandContext(t.Context(), testenv.Build(t, "cmd/tutti"), strings.Fields(c.args)...)
		out, err := cmd.CombinedOutput()
		if cmd.ProcessState.ExitCode() != c.status || strings.Count(string(out), c.want) != 1 {
			t.Errorf("tutti %s: want status %d and %q, got %v:\n%s", c.args, c.status, c.want, err, out)
		}
	}
}
