package shm

import "github.com/tutti/tutti/internal/reduce"

// A link has two bounce buffers besides its rings. Each carries one body, and then belongs to the end that has read
// it. That end has the lines in its cache, so it writes its next body there without the wait that a ring's lines
// would cost it. Traffic in one direction soon runs out of them, and takes the ring.
//
// That takes about a fifth off an exchange of 4 to 128 KiB, on an Ice Lake Xeon and on a Zen 4 EPYC.
const maxBounce = 256 << 10

// A writer with no lines to wait for outruns the reader, so a bounce buffer's chunks double. Measured by round trips
// of 64 KiB on an EPYC.
const (
	minBounceChunk = 4 << 10
	maxBounceChunk = 16 << 10
)

func bounceSize(ringSize int) int { return min(ringSize/2, maxBounce) }

// bounceBuffers is one end's view of them.
type bounceBuffers struct {
	mem   [2][]byte
	held  [2]uint32 // the numbers of those that this end may write, the latest last
	count int
}

func (b *bounceBuffers) takes(body int) bool { return b.count > 0 && body <= len(b.mem[0]) }

// arrive notes that a buffer's body has been consumed.
func (b *bounceBuffers) arrive(number uint32) {
	if b.count < len(b.held) { // or else the peer has broken the rules, and garbles only its own messages
		b.held[b.count] = number
		b.count++
	}
}

func bounceOf(stamp uint32) uint32 { return stamp / secondBounce % 2 }

// writeBounced sends a head and a body, which is not empty. All its chunks have one cell, so a reader that has fallen
// behind learns of several with one cache miss, and copies them in one go.
func (w *writer) writeBounced(head, body []byte) {
	w.bounce.count--
	number, c := w.bounce.held[w.bounce.count], w.cell(w.at.cells)
	w.at.advance(0) // it takes none of the ring
	to, stamp := w.bounce.mem[number], uint64(w.at.cells)<<32|uint64(bounced|number*secondBounce)|uint64(len(head))
	chunk := minBounceChunk
	n := min(len(body), chunk)
	reduce.Copy(to, body[:n], false)
	c.setHead(head)
	for n < len(body) {
		storeRelease(&c.stamp, stamp|uint64(n)<<8|growing)
		chunk = min(2*chunk, maxBounceChunk, len(body)-n)
		reduce.Copy(to[n:], body[n:][:chunk], false)
		n += chunk
	}
	storeRelease(&c.stamp, stamp|uint64(n)<<8)
}

// grow looks for more of a bounce buffer's body, and reports whether the writer has kept the rules.
func (r *reader) grow() (sane bool) {
	stamp := uint32(r.current.stamp.Load())
	from, to := bodyBytes(r.stamp), bodyBytes(stamp)
	if stamp != r.stamp && (to <= from || to > len(r.body) || inlineBytes(stamp) != inlineBytes(r.stamp)) {
		return false
	}
	r.stamp, r.size = stamp, r.size+to-from
	return true
}
