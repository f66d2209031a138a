package tutti

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/engine"
)

// lists holds the arguments of a call that takes several buffers. They are pooled, so that such a call
// allocates nothing either.
type lists struct {
	dst, src     []buffer.View
	recvs, sends []engine.Message
	spans        []span
}

// A span is a buffer that is not empty, and the argument that it came from.
type span struct {
	buffer.View
	list    string
	index   int
	written bool
}

func (s span) String() string { return fmt.Sprintf("%s[%d]", s.list, s.index) }

var listPool = sync.Pool{New: func() any { return new(lists) }}

func getLists() *lists { return listPool.Get().(*lists) }

func (l *lists) put() {
	*l = lists{emptied(l.dst), emptied(l.src), emptied(l.recvs), emptied(l.sends), emptied(l.spans)}
	listPool.Put(l)
}

func emptied[T any](s []T) []T {
	clear(s)
	return s[:0]
}

func (l *lists) add(list string, index int, v buffer.View, written bool) {
	if v.Len() > 0 {
		l.spans = append(l.spans, span{v, list, index, written})
	}
}

// checkMany checks the arguments of AllReduceMany, and returns their type.
func (l *lists) checkMany(op elem.Op) (t elem.Type, err error) {
	if len(l.dst) != len(l.src) {
		return 0, fmt.Errorf("dst has %d buffers, but src has %d", len(l.dst), len(l.src))
	}
	for i, dst := range l.dst {
		own, err := checkPair(dst, l.src[i])
		inPlace := false
		if err == nil {
			inPlace, err = checkAlike(dst, l.src[i])
		}
		if t = cmp.Or(t, own); err == nil && own != t && own != 0 {
			err = fmt.Errorf("dst and src have type %v, but the buffers before them have %v", own, t)
		}
		if err != nil {
			return 0, fmt.Errorf("at index %d: %w", i, err)
		}
		if l.add("dst", i, dst, true); !inPlace {
			l.add("src", i, l.src[i], false)
		}
	}
	return t, cmp.Or(checkOp(op, t), l.checkSpans())
}

func (l *lists) checkExchange(ctx context.Context, c *Comm) error {
	if err := c.checkCall(ctx); err != nil {
		return err
	}
	for side, messages := range [2][]engine.Message{l.recvs, l.sends} {
		name := [2]string{"recvs", "sends"}[side]
		for i := range messages {
			if err := c.checkMessage(ctx, &messages[i], "Peer"); err != nil {
				return fmt.Errorf("%s[%d]: %w", name, i, err)
			}
			l.add(name, i, messages[i].Buf, side == 0)
		}
	}
	return l.checkSpans()
}

// checkSpans refuses buffers in different places, and one that is written and overlaps another.
func (l *lists) checkSpans() error {
	slices.SortFunc(l.spans, func(a, b span) int { return cmp.Compare(a.Addr(), b.Addr()) })
	var read, written span // of those so far, the ones that end last
	for _, s := range l.spans {
		if first := l.spans[0]; s.OnHost() != first.OnHost() {
			return fmt.Errorf("%v is on %s, but %v is on %s", first, place(first.View), s, place(s.View))
		}
		switch {
		case s.Overlaps(written.View):
			return fmt.Errorf("%v and %v overlap", written, s)
		case s.written && s.Overlaps(read.View):
			return fmt.Errorf("%v and %v overlap", read, s)
		case s.written:
			written = s
		case s.Addr()+uintptr(s.Size()) > read.Addr()+uintptr(read.Size()):
			read = s
		}
	}
	return nil
}
