package tutti

import (
	"sync"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/comm"
)

// A listPool has room for the arguments of calls that take lists, so that those allocate nothing either.
type listPool[T any] struct{ pool sync.Pool }

var (
	viewLists    listPool[buffer.View]
	messageLists listPool[comm.Message]
)

func (p *listPool[T]) get() *[]T {
	if l, ok := p.pool.Get().(*[]T); ok {
		return l
	}
	return new([]T)
}

func (p *listPool[T]) put(l *[]T) {
	clear(*l)
	*l = (*l)[:0]
	p.pool.Put(l)
}
