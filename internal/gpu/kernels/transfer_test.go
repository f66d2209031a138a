package kernels

import (
	"testing"

	"github.com/tutti/tutti/internal/gpu/driver"
)

// A recorder is a GPU that notes the blocks of its latest launch.
type recorder struct {
	driver.Driver
	blocks int
}

func (r *recorder) Launch(_ driver.Stream, _ driver.Function, grid driver.Grid, _ []byte) error {
	r.blocks = grid.Blocks[0]
	return nil
}

// Each block of a kernel that waits holds a place on the GPU, which the call that it waits for may need.
func TestATransfersBlocksFollowItsBytes(t *testing.T) {
	for bytes, want := range map[int]int{4: 1, 100 << 10: 4, 2 << 20: 32} {
		gpu := new(recorder)
		list := []Transfer{{Pieces: Pieces{Bytes: bytes, Length: 2 << 20, Count: 1}}}
		if err := (&Set{driver: gpu}).Transfer(0, new(Transfers), list, 32); err != nil || gpu.blocks != want {
			t.Errorf("%d bytes took %d blocks, want %d (%v)", bytes, gpu.blocks, want, err)
		}
	}
}
