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

// Pieces are Count parts of a copy, each of Length bytes until Bytes have run out. A side that has slots is a staging
// buffer, which holds so many pieces in turn.
type Pieces struct {
	Dst, Src           driver.Ptr
	Bytes, Length      int
	Count              uint32
	DstSlots, SrcSlots uint16
}

// Whole returns a copy of one piece.
func Whole(dst, src driver.Ptr, bytes int) Pieces {
	return Pieces{Dst: dst, Src: src, Bytes: bytes, Length: bytes, Count: 1}
}

// At returns one of the pieces.
func (p *Pieces) At(k int) (dst, src driver.Ptr, bytes int) {
	at := min(k*p.Length, p.Bytes)
	offset := func(slots uint16) driver.Ptr {
		if slots == 0 {
			return driver.Ptr(at)
		}
		return driver.Ptr(k % int(slots) * p.Length)
	}
	return p.Dst + offset(p.DstSlots), p.Src + offset(p.SrcSlots), min(p.Bytes-at, p.Length)
}

// A Transfer waits before each piece, and signals after each but the last, with values that rise by one. After the last
// it writes some flags in their order.
type Transfer struct {
	Wait Flag
	Pieces
	Signal Flag
	Writes [3]Flag
}

const (
	// MaxTransfers is how many one launch runs.
	MaxTransfers = 4096
	// CounterBytes is the size of Transfers.Counters.
	CounterBytes = 8 * MaxTransfers

	listLength    = 32 // that fits the parameters
	transferBytes = int(unsafe.Sizeof(Transfer{}))
)

// Transfers is the parameter of the kernel, as transfer.cu declares it. A launch runs Count transfers in any order: those
// of Table, or else of List. With a Count of zero it only writes List to Table.
type Transfers struct {
	AbortFlag     AbortFlag
	Counters      driver.Ptr // zeroed GPU memory, which one launch uses at a time
	Ending        Ending
	Table         driver.Ptr
	Listed, Count uint32
	List          [listLength]Transfer
}

// TableBytes returns the size of the Table for so many transfers.
func TableBytes(count int) int {
	if count <= listLength {
		return 0
	}
	return count * transferBytes
}

// LoadTransfer loads the kernel of [Set.Transfer], which needs a GPU that reaches the host's memory.
func (s *Set) LoadTransfer() error {
	module, err := s.driver.Load(transferPTX)
	if err == nil {
		s.transfer, err = s.driver.Function(module, TransferName)
	}
	return err
}

// Transfer runs a list on at most so many blocks. It fills in what follows Table in w.
func (s *Set) Transfer(stream driver.Stream, w *Transfers, list []Transfer, blocks int) error {
	const threads, bytesPerThread = 512, 64
	params, table := unsafe.Slice((*byte)(unsafe.Pointer(w)), unsafe.Sizeof(*w)), w.Table
	for i := 0; i < len(list); i += listLength {
		if w.Listed = uint32(copy(w.List[:], list[i:])); table != 0 {
			w.Table = table + driver.Ptr(i*transferBytes)
			if err := s.driver.Launch(stream, s.transfer, driver.Grid{Threads: [3]int{listLength}}, params); err != nil {
				return err
			}
		}
	}
	longest := 0
	for _, t := range list {
		if longest = max(longest, min(t.Length, t.Bytes)); t.Count > 1 { // blocks then wait for each other
			blocks = min(blocks, s.driver.Info().Multiprocessors)
		}
	}
	w.Table, w.Count = table, uint32(len(list))
	blocks = min(longest/(threads*bytesPerThread)+1, blocks)
	return s.driver.Launch(stream, s.transfer, driver.Grid{Blocks: [3]int{blocks}, Threads: [3]int{threads}, SharedBytes: 4 * len(list)}, params)
}
