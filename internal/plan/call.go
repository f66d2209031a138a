package plan

import "github.com/tutti/tutti/internal/elem"

const (
	cacheLine = 64

	// Long messages are pipelined in pieces. Within a host, two of them fit into a shared-memory ring,
	// and into a core's second-level cache. Between hosts system calls count for more: two ranks on
	// the loopback of an AMD EPYC all-reduce a fifth faster with 512 KiB than with 128 KiB.
	nearPieceBytes = 128 << 10
	farPieceBytes  = 512 << 10

	// leastPieceBytes is the size below which cutting costs more than overlapping wins.
	leastPieceBytes = 16 << 10

	// MaxFold is the most bytes of a message that a Fold receives. The engine may have to hold it.
	MaxFold = 1 << 20

	// scratchLimit is the most bytes that an algorithm without pieces may keep on a rank.
	scratchLimit = 3 << 20
)

// A call is a request, and what follows from it and the layout.
type call struct {
	Request
	layout     *Layout
	n          int // ranks
	pieceBytes int

	size     int // bytes of an element
	wideSize int // bytes of an element of a partial result

	// blocks are the ranks' blocks in the longer buffer. An operation that has none has one block.
	blocks  blocks
	longest int // elements of the longest block

	sendStarts, recvStarts []int // room for the offsets of Counts and RecvCounts
}

// set makes c the call of r on l. It reuses c's lists.
func (c *call) set(r Request, l *Layout) {
	c.Request, c.layout, c.n, c.size = r, l, l.Ranks(), max(r.Type.Size(), 1)
	c.wideSize, c.pieceBytes = c.size, nearPieceBytes
	if l.Hosts() > 1 {
		c.pieceBytes = farPieceBytes
	}
	if r.Op != 0 {
		c.wideSize = max(r.Type.Partial(r.Op).Size(), 1)
	}
	switch {
	case r.Operation == Barrier:
		c.blocks = evenBlocks(span{}, c.n, 1)
	case r.Operation == Broadcast || r.Operation == AllReduce || r.Operation == Reduce:
		c.blocks = evenBlocks(span{0, r.Count}, 1, 1)
	case r.Uneven && len(r.Counts) > 0:
		c.blocks = listedBlocks(r.Counts, &c.sendStarts)
	default:
		c.blocks = evenBlocks(span{0, c.n * r.Count}, c.n, 1)
	}
	c.longest = c.blocks.longest()
}

// bytes and wideBytes return the size of the longer buffer, and of its partial results.
func (c *call) bytes() int     { return c.blocks.whole.len() * c.size }
func (c *call) wideBytes() int { return c.blocks.whole.len() * c.wideSize }

// orderMatters reports whether the order of the operands can change the bits of the result.
func (c *call) orderMatters() bool {
	return c.Type.Float() && (c.Op == elem.Sum || c.Op == elem.Prod || c.Op == elem.Avg)
}

// cut cuts s into n parts of whole cache lines.
func (c *call) cut(s span, n int) blocks { return evenBlocks(s, n, cacheLine/c.size) }

// pieces cuts the whole buffer into as few parts as keep each within bytes, also as a partial result.
func (c *call) pieces(bytes int) blocks {
	return c.cut(c.blocks.whole, max(ceilDiv(c.wideBytes(), bytes), 1))
}

// piecesPerBlock returns into how many parts all blocks must be cut to the same end.
func (c *call) piecesPerBlock(bytes int) int { return max(ceilDiv(c.longest*c.wideSize, bytes), 1) }
