// Package replica ends a data-parallel training: it checks and reports the result.
package replica

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"io"

	"github.com/tutti/tutti"
)

// Report prints the accuracy, given how many of total test images this rank's share got right.
// It then compares the weights of all ranks, bit for bit, and fails unless they are identical.
func Report(ctx context.Context, comm *tutti.Comm, out io.Writer, weights []float32, correct, total int) error {
	sum := []int{correct}
	if err := comm.AllReduce(ctx, tutti.Of(sum), tutti.Of(sum), tutti.Sum); err != nil {
		return err
	}

	raw, err := binary.Append(nil, binary.LittleEndian, weights)
	if err != nil {
		return err
	}
	own, all := sha256.Sum256(raw), make([]byte, comm.Size()*sha256.Size)
	if err := comm.AllGather(ctx, tutti.Of(all), tutti.Of(own[:])); err != nil {
		return err
	}
	for rank := range comm.Size() {
		if [sha256.Size]byte(all[rank*sha256.Size:]) != own {
			return fmt.Errorf("the weights of rank %d differ from those of rank %d", comm.Rank(), rank)
		}
	}

	if comm.Rank() == 0 {
		fmt.Fprintf(out, "test accuracy %.4f\n", float64(sum[0])/float64(total))
		fmt.Fprintf(out, "all ranks hold identical weights (%d compared, SHA-256 %x)\n", comm.Size(), own[:8])
	}
	return nil
}
