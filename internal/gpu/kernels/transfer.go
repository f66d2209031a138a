package kernels

import (
	_ "embed"
	"unsafe"

	"github.com/tutti/tutti/internal/gpu/driver"
)

//go:generate ../../../scripts/ptx transfer.cu
//go:embed transfer.ptx
var transferPTX []byte

// TransferName is the kernel of transfer.cu.
const TransferName = "transfer"

// A Flag is a value that a word is to reach, or is given. The zero Flag is none.
type Flag struct {
	Addr  driver.Ptr
	Value uint64
}

// A Transfer waits for a flag, copies, and then writes some flags in their order.
type Transfer struct {
	Wait     Flag
	Dst, Src driver.Ptr
	Bytes    int
	Writes   [2]Flag
}

const (
	// MaxTransfers is how many the parameters of one launch hold.
	MaxTransfers = 48
	// CounterBytes is the size of Transfers.Counters.
	CounterBytes = 4 * MaxTransfers
)

// Transfers is the parameter of the kernel, as transfer.cu declares it. The transfers run in any order.
type Transfers struct {
	AbortFlag AbortFlag
	Counters  driver.Ptr // zeroed GPU memory, which one launch uses at a time
	Ending    Ending
	Count     int
	List      [MaxTransfers]Transfer
}

// LoadTransfer loads the kernel of [Set.Transfer], which needs a GPU that reaches the host's memory.
func (s *Set) LoadTransfer() error {
	module, err := s.driver.Load(transferPTX)
	if err == nil {
		s.transfer, err = s.driver.Function(module, TransferName)
	}
	return err
}

// Transfer launches w on at most so many blocks.
func (s *Set) Transfer(stream driver.Stream, w *Transfers, blocks int) error {
	const threads, bytesPerThread = 512, 64
	longest := 0
	for _, t := range w.List[:w.Count] {
		longest = max(longest, t.Bytes)
	}
	grid := driver.Grid{Blocks: [3]int{min(longest/(threads*bytesPerThread)+1, blocks)}, Threads: [3]int{threads}}
	return s.driver.Launch(stream, s.transfer, grid, unsafe.Slice((*byte)(unsafe.Pointer(w)), unsafe.Sizeof(*w)))
}
