package agent

import (
	"bytes"
	_ "embed"
	"encoding/gob"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"time"

	"github.com/tutti/tutti/internal/job/address"
)

// The messages about PyTorch's key-value store.
type (
	// Store asks for one at MASTER_PORT. As under torchrun it belongs to no rank, so it outlives each process group,
	// and rank 0.
	Store struct {
		Port    int
		Private bool // only this host needs it
	}

	// StoreExit says that it has failed.
	StoreExit struct{ Exit }
)

func init() { gob.Register(StoreExit{}) }

// NoStore tells PyTorch that rank 0 is to serve the store.
const NoStore = "TORCHELASTIC_USE_AGENT_STORE=False"

// storeLinger is how long a store waits for the ranks of other launchers. It is that of torchrun's exit barrier.
const storeLinger = 5 * time.Minute

//go:embed store.py
var storeScript string

// start has the ranks' own Python serve the store, since its protocol is private to each version of PyTorch.
// It ends with the agent's other descendants. Where that Python has no PyTorch, rank 0 is left to serve one, and
// pid is 0.
func (s Store) start(python string, ranks []Rank) (pid int, err error) {
	path, err := Find(python)
	if err != nil {
		return 0, err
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
		return 0, fmt.Errorf("cannot start PyTorch's store: %w", err)
	}
	defer listening.Close()
	if said, _ := io.ReadAll(listening); bytes.HasSuffix(said, []byte("listening\n")) {
		pid = cmd.Process.Pid
	} else {
		for i := range ranks {
			ranks[i].Env = append(ranks[i].Env, NoStore, "TUTTI_STORE_PORT")
		}
	}
	return pid, cmd.Process.Release()
}

// clients counts the open connections to the store, its own included.
func (s Store) clients() (n int) {
	const established = "01"
	port := fmt.Sprintf(":%04X", s.Port)
	for _, table := range []string{"/proc/net/tcp", "/proc/net/tcp6"} {
		text, _ := os.ReadFile(table)
		for line := range strings.Lines(string(text)) {
			if fields := strings.Fields(line); len(fields) > 3 && strings.HasSuffix(fields[1], port) && fields[3] == established {
				n++
			}
		}
	}
	return n
}

// awaitClients keeps the store for as long as ranks of other launchers use it, unless the job is asked to end.
func (t *processTree) awaitClients(s Store) {
	deadline := time.Now().Add(storeLinger)
	for s.clients() > 1 && !t.stopping.Load() && t.conn.ctx.Err() == nil && time.Now().Before(deadline) {
		time.Sleep(orphanPoll)
	}
}
