package agent

import (
	_ "embed"
	"fmt"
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
// It ends with the agent's other descendants.
func (s Store) start(python string) error {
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
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("cannot start PyTorch's store: %w", err)
	}
	return cmd.Process.Release()
}
