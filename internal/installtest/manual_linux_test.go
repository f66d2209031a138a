package installtest

import (
	"os"
	"testing"

	"github.com/tutti/tutti/internal/manual"
	"github.com/tutti/tutti/internal/testenv"
)

// torchrun gives the new environment the command that pip would have installed there with PyTorch.
const torchrun = `printf '#!/bin/sh\nexec python -m torch.distributed.run "$@"\n' >~/venv/bin/torchrun && chmod +x ~/venv/bin/torchrun`

// A user who has no checkout follows these pages, each in an empty folder. Those on launching and Kubernetes need
// clusters, so packages launcher and launch follow them.
func TestManual(t *testing.T) {
	dist := release(t)
	testenv.Program(t, "openssl")
	if _, err := os.Stat("/usr/share/datasets/fashion-mnist"); err != nil {
		testenv.Lacks(t, "Fashion-MNIST (run scripts/install debian)")
	}
	t.Parallel()
	id := os.Geteuid()
	if id == 0 {
		id = 65534
	}
	u := newUser(t, id, dist)

	// TestFromTheArchives runs the rest of this page.
	manual.Replay(t, manual.Blocks(t, "docs/guide/install.md")["console"][0], u.after(""))
	expect(t, u.sh("tutti version"), 1, "tutti v0.0.0-")

	u.sh(torchEnvironment + `python -m pip install --quiet "$DIST"/tutti-*_x86_64.whl` + "\n" + torchrun)
	for _, page := range []string{"guide/pytorch", "guide/go", "guide/surviving-failures", "guide/parameter-server", "reference/command"} {
		t.Run(page, func(t *testing.T) {
			reader := *u
			reader.t = t
			manual.Follow(t, "docs/"+page+".md", reader.after(". ~/venv/bin/activate; mkdir -p "+page+"; cd "+page))
		})
	}
}
