package gpu

import "github.com/tutti/tutti/internal/gpu/driver"

// A copyBack brings a result from scratch memory to where the caller wants it.
type copyBack struct{ dst, src region }

// lend returns a ref through which peers read r, or write it. It stages memory that they cannot reach, which is
// only that of another GPU if they all use this very context.
func (l *lane) lend(r region, written, sameContext bool) ref {
	if r.bytes == 0 {
		return ref{}
	} else if sameContext && !r.in.Foreign {
		return ref{addr: r.addr}
	}
	d := l.session.device
	if lent, err := d.export(r); err == nil {
		return lent
	}
	lent, err := d.export(l.stage(r, written))
	l.check(err)
	return lent
}

// stage returns scratch memory that stands for r: a copy of it, or what will be copied to it.
func (l *lane) stage(r region, written bool) region {
	stand := l.takeScratch(r.bytes)
	if written {
		l.returns = append(l.returns, copyBack{r, stand})
	} else {
		l.copy(stand.addr, r.addr, r.bytes)
	}
	return stand
}

func (l *lane) copyBack() {
	for _, c := range l.returns {
		l.copy(c.dst.addr, c.src.addr, c.dst.bytes)
	}
	l.returns = l.returns[:0]
}

func (l *lane) takeScratch(bytes int) region {
	if bytes == 0 || l.err != nil {
		return region{}
	}
	block, offset, err := l.scratch.take(bytes, l.session.device.alloc)
	if !l.check(err) {
		return region{}
	}
	return block.slice(offset, bytes)
}

// takePinned returns host memory, and its address on the GPU.
func (l *lane) takePinned(bytes int) ([]byte, driver.Ptr) {
	if bytes == 0 || l.err != nil {
		return nil, 0
	}
	block, offset, err := l.pinned.take(bytes, func(n int) (*pages, error) { return pinnedPages(l.driver, n) })
	if !l.check(err) {
		return nil, 0
	}
	return block.mem[offset:][:bytes], block.addr + driver.Ptr(offset)
}

// An arena hands out parts of its newest block. It keeps the older ones, because freeing one would wait for every
// stream; they are smaller, all together, than the newest.
type arena[Block any] struct {
	blocks     []Block
	size, used int
}

func (a *arena[Block]) take(bytes int, alloc func(int) (Block, error)) (block Block, offset int, err error) {
	const alignment, smallest = 256, 1 << 20
	if a.used+bytes > a.size {
		size := max(a.used+bytes, 2*a.size, smallest) // so that the next such call fits
		if block, err = alloc(size); err != nil {
			return block, 0, err
		}
		a.blocks, a.size = append(a.blocks, block), size
	}
	offset = a.used
	a.used += (bytes + alignment - 1) / alignment * alignment
	return a.blocks[len(a.blocks)-1], offset, nil
}
