package remotegpu

import (
	"os"
	"sync"

	"github.com/tutti/tutti/internal/remotegpu/protocol"
)

// output holds what kernels have printed until a wait for the GPU ends, which is when CUDA prints it.
type output struct {
	writing sync.Mutex // taken before mu
	mu      sync.Mutex
	pieces  []*protocol.Printed
}

func (o *output) add(p *protocol.Printed) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.pieces = append(o.pieces, p)
}

func (o *output) print() {
	o.writing.Lock()
	defer o.writing.Unlock()
	o.mu.Lock()
	pieces := o.pieces
	o.pieces = nil
	o.mu.Unlock()
	for _, p := range pieces {
		file := os.Stdout
		if p.Error {
			file = os.Stderr
		}
		_, _ = file.Write(p.Text) // a kernel's printf has no way to fail
	}
}
