package launcher

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/manual"
	"github.com/tutti/tutti/internal/testenv"
)

// guideProgram is the guide's ./train. In an elastic job it trains until there are four members.
const guideProgram = `#!/bin/bash
set -o pipefail
[[ $TUTTI_ELASTIC ]] || exec SUM
MEMBER | while read -r line; do [[ $line != *"of 4" ]] || touch finish; echo "ok: $line"; done
`

func TestLaunchingGuide(t *testing.T) {
	if testing.Short() {
		t.Skip("launchers are not for a short run")
	}
	t.Parallel()
	testenv.Program(t, "slurmctld")
	mpi := testenv.Conda(t, "mpich")
	if !(testenv.Cluster{Hosts: 3}).Enter(t) {
		return
	}
	os.Setenv("SLURM_CONF", "/run/slurm/slurm.conf")
	expect(t, "NODES=host"+startSlurm)
	os.Setenv("PATH", strings.Join([]string{filepath.Dir(testenv.Build(t, "cmd/tutti")), mpi + "/bin", os.Getenv("PATH")}, ":"))

	dir := t.TempDir()
	program := strings.NewReplacer("SUM", testenv.Build(t, "internal/job/launcher/testdata/sum"),
		"MEMBER", testenv.Build(t, "internal/launch/testdata/member")).Replace(guideProgram)
	for name, text := range map[string]string{"train": program, "config.json": "{}"} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o755); err != nil {
			t.Fatal(err)
		}
	}
	manual.Follow(t, "docs/guide/launching.md", func(script string) string {
		out, err := run(t, "cd "+dir+"\n"+script)
		// Each command starts two ranks or more, and a rank that has found no others would say "0/1".
		if err != nil || strings.Count(out, "ok: ") < 2*strings.Count(script, "./train") || strings.Contains(out, "ok: 0/1 ") {
			t.Fatalf("%s: %v\n%s", script, err, out)
		}
		return out
	})
}
