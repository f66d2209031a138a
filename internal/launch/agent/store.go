package agent

import (
	"bytes"
	_ "embed"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"

	"github.com/tutti/tutti/internal/job/address"
)

// Store asks for PyTorch's key-value store at MASTER_PORT. As under torchrun it belongs to no rank, so it outlives
// each process group, and rank 0.
type Store struct {
	Port    int
	Private bool // only this host needs it
}

//go:embed store.py
var storeScript string

// start has the ranks' own Python serve the store, since its protocol is private to each version of PyTorch.
// It ends with the agent's other descendants. Where that Python has no PyTorch, rank 0 is left to serve one.
func (s Store) start(python string, ranks []Rank) error {
	path, err := Find(python)
	if err != nil {
		return err
	}
	host := ""
	if s.Private {
		host = address.Loopback().String()
	}
	cmd := exec.Command(path, "-W", "ignore", "-c", storeScript, host, strconv.Itoa(s.Port))
	cmd.Env = append(os.Environ(), "TORCH_DEVICE_BACKEND_AUTOLOAD=0")
	cmd.Stderr, cmd.SysProcAttr = os.Stderr, DieWithParent()
	cmd.SysProcAttr.Setpgid = true
	listening, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return fmt.Errorf("cannot start PyTorch's store: %w", err)
	}
	defer listening.Close()
	if said, _ := io.ReadAll(listening); !bytes.HasSuffix(said, []byte("listening\n")) {
		for i := range ranks {
			ranks[i].Env = append(ranks[i].Env, "TORCHELASTIC_USE_AGENT_STORE=False")
		}
	}
	return cmd.Process.Release()
}
