package p2p

import "math/bits"

// A bufferPool keeps the buffers of unexpected messages, by powers of two.
type bufferPool struct {
	free  [bits.UintSize][][]byte
	bytes int
}

// maxPooled is the most bytes that are kept while not in use.
const maxPooled = 16 << 20

// get returns size bytes, which is not 0.
func (p *bufferPool) get(size int) []byte {
	if size > maxPooled {
		return make([]byte, size)
	}
	class := bits.Len(uint(size - 1))
	n := len(p.free[class]) - 1
	if n < 0 {
		return make([]byte, size, 1<<class)
	}
	b := p.free[class][n]
	p.free[class][n] = nil
	p.free[class] = p.free[class][:n]
	p.bytes -= cap(b)
	return b[:size]
}

func (p *bufferPool) put(b []byte) {
	if p.bytes+cap(b) <= maxPooled {
		class := bits.Len(uint(cap(b) - 1))
		p.free[class] = append(p.free[class], b)
		p.bytes += cap(b)
	}
}
