package rdma

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/transport"
	"github.com/tutti/tutti/internal/transport/rdma/verbs"
)

// A ring carries a link's stream of bytes, in pieces that are written into the peer's memory.
//
//   - A piece fills whole cells and never wraps. It is built at the same place in this end's copy.
//   - A piece is a write with immediate data. The receiver looks at it only after the completion of that
//     write, which is the one promise that the bytes are in place; it never polls the memory itself.
//   - A cell is used again when the peer has given it back as credit, and a completion covers its write.
//   - Each piece takes at least one cell, so credit also guards the peer's receive queue. Writes that
//     only carry credit are rare enough for spareRequests.
//   - Success is reported for about four writes in a round of the ring. One covers all before it.
type ring struct {
	ringMemory
	qp       *verbs.QP
	cells    int
	maxPiece int // bytes
	peer     ringPlace
	request  verbs.Request

	// Sending. These count cells, from the link's start.
	sent, credited, completed         int
	writes                            int // in the send queue
	unsignaledCells, unsignaledWrites int // since the last write that reports success

	// Receiving.
	pieces            []piece // by their first cell
	arrived, released int     // cells
	owed              int     // cells to give back
	spent             int     // receives to post again
}

// ringPlace is what the peer needs to write into a ring.
type ringPlace struct {
	Addr uint64
	Key  uint32
}

// A piece is the unconsumed part of one write.
type piece struct{ from, to, cells int }

// A ring holds what its link carries in ringTime: a round trip on a busy fabric, and the time that the peer takes to
// look. It is reasoned; no card has been measured.
const (
	ringTime      = 40e-6     // seconds
	ringBudget    = 256 << 20 // for the rings to all peers
	cellSize      = 1 << 10
	usualCells    = 256
	maxCells      = 4096
	minCells      = 16
	maxInline     = 256 // a head and a small body; larger requests slow every post
	repostAfter   = 16  // receives are posted in batches
	spareRequests = repostAfter + 8
)

// ringCells returns the length of a ring for a link of so many Gb/s. More than the usual must fit the budget, and half
// of what may be pinned.
func ringCells(rate float64, peers int, memlock uint64) int {
	affordable := int(min(ringBudget, memlock/2)) / max(peers, 1) / (2 * cellSize)
	return max(usualCells, min(int(rate*1e9/8*ringTime)/cellSize, affordable, maxCells))
}

// The immediate data of a write is credit<<creditShift | how far into its first cell the piece begins.
const creditShift = 8

// The ID of a request is its kind and two numbers: the writes and the cells that it covers, or the
// generation of its connection and its place among the reads in flight.
const (
	kindReceive = iota
	kindWrite
	kindRead
)

func requestID(kind, high, low int) uint64 { return uint64(kind)<<62 | uint64(high)<<32 | uint64(low) }

func splitID(id uint64) (kind, high, low int) {
	return int(id >> 62), int(id << 2 >> 34), int(uint32(id))
}

// ringMemory is the registered memory of one end. The peer can write in, and cannot reach out.
type ringMemory struct {
	mapping             []byte
	in, out             []byte
	inRegion, outRegion *verbs.Region
}

func newRingMemory(c *card, cells int) (m ringMemory, err error) {
	size := cells * cellSize
	if m.mapping, err = unix.Mmap(-1, 0, 2*size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON); err != nil {
		return m, err
	}
	m.in, m.out = m.mapping[:size], m.mapping[size:]
	if err = unix.Madvise(m.mapping, unix.MADV_DONTFORK); err == nil {
		m.inRegion, err = c.Register(m.in, verbs.LocalWrite|verbs.RemoteWrite)
	}
	if err == nil {
		m.outRegion, err = c.Register(m.out, 0)
	}
	if err != nil {
		return ringMemory{}, errors.Join(explain(err), m.close())
	}
	return m, nil
}

func (m *ringMemory) place() ringPlace {
	return ringPlace{uint64(buffer.Address(m.in)), m.inRegion.RemoteKey}
}

func (m *ringMemory) close() error {
	if m.mapping == nil {
		return nil
	}
	return errors.Join(m.inRegion.Close(), m.outRegion.Close(), unix.Munmap(m.mapping))
}

func (r *ring) depth() int { return r.cells + spareRequests }

// room returns the cells that can be written now.
func (r *ring) room() int {
	if r.writes == r.depth() {
		return 0
	}
	return r.cells - (r.sent - min(r.credited, r.completed))
}

// write sends one piece, with all of head, and returns how much of body fitted. There must be room.
func (r *ring) write(head, body []byte) (int, error) {
	first := r.sent % r.cells
	space := min(min(r.room(), r.cells-first)*cellSize, r.maxPiece)
	skip := -len(head) & (transport.Grain - 1) // so that the body is aligned
	cells := r.out[first*cellSize:][:space]
	end := skip + copy(cells[skip:], head)
	n := copy(cells[end:], body)
	return n, r.post(first*cellSize+skip, end+n-skip)
}

// post writes size bytes from an offset in this end's ring to the same in the peer's, with the credit
// that is owed.
func (r *ring) post(offset, size int) error {
	skip := offset % cellSize
	cells := cellsOf(skip, size)
	r.sent += cells
	r.writes++
	r.unsignaledCells += cells
	r.unsignaledWrites++
	r.request = verbs.Request{
		ID: requestID(kindWrite, r.unsignaledWrites, r.unsignaledCells), Opcode: verbs.WriteWithImmediate,
		Local: r.out[offset:][:size], LocalKey: r.outRegion.LocalKey, Remote: r.peer.Addr + uint64(offset), RemoteKey: r.peer.Key,
		Immediate: uint32(r.owed<<creditShift | skip), Signaled: size == 0 || r.unsignaledCells >= r.cells/4,
	}
	if r.owed = 0; r.request.Signaled {
		r.unsignaledCells, r.unsignaledWrites = 0, 0
	}
	return r.qp.Post(&r.request)
}

// probe writes size bytes that the peer takes no notice of, before any piece.
func (r *ring) probe(size int) error {
	r.writes++
	r.request = verbs.Request{
		ID: requestID(kindWrite, 1, 0), Opcode: verbs.Write, Signaled: true,
		Local: r.out[:min(size, r.maxPiece)], LocalKey: r.outRegion.LocalKey, Remote: r.peer.Addr, RemoteKey: r.peer.Key,
	}
	return r.qp.Post(&r.request)
}

func cellsOf(skip, size int) int { return (skip + size + cellSize - 1) / cellSize }

func (r *ring) onWritten(writes, cells int) {
	r.writes -= writes
	r.completed += cells
}

func (r *ring) onReceived(c *verbs.Completion) error {
	skip, size := int(c.Immediate%(1<<creditShift)), int(c.Bytes)
	first, cells := r.arrived%r.cells, cellsOf(skip, size)
	r.credited += int(c.Immediate >> creditShift)
	if r.credited > r.sent || first+cells > r.cells || r.arrived+cells-r.released > r.cells {
		return transport.ErrCorrupt
	}
	if size > 0 {
		r.pieces[first] = piece{first*cellSize + skip, first*cellSize + skip + size, cells}
		r.arrived += cells
	}
	if r.spent++; r.spent < repostAfter {
		return nil
	}
	r.spent = 0
	return r.qp.PostReceives(repostAfter)
}

// peek returns what is left of the oldest piece.
func (r *ring) peek() []byte {
	if r.released == r.arrived {
		return nil
	}
	p := &r.pieces[r.released%r.cells]
	return r.in[p.from:p.to]
}

func (r *ring) release(n int) {
	p := &r.pieces[r.released%r.cells]
	if p.from += n; n > 0 && p.from == p.to {
		r.released += p.cells
		r.owed += p.cells
	}
}

// returnCredit sends credit by itself, if much is owed and no piece has taken it along.
func (r *ring) returnCredit() error {
	if r.owed < r.cells/4 || r.writes == r.depth() {
		return nil
	}
	return r.post(0, 0)
}
