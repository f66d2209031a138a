package comm

import (
	"cmp"
	"fmt"
	"slices"
	"sync"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
)

// A span is a buffer that is not empty, and the argument that it came from.
type span struct {
	buffer.View
	list    string
	index   int
	written bool
}

func (s span) String() string { return fmt.Sprintf("%s[%d]", s.list, s.index) }

// spans are those of one call. They are pooled, so that a call with a list allocates nothing either.
type spans []span

var spanPool = sync.Pool{New: func() any { return new(spans) }}

func (l *spans) recycle() {
	clear(*l)
	*l = (*l)[:0]
	spanPool.Put(l)
}

func (l *spans) add(list string, index int, v buffer.View, written bool) {
	if v.Len() > 0 {
		*l = append(*l, span{v, list, index, written})
	}
}

// checkMany checks the arguments of AllReduceMany, and returns their type.
func checkMany(dsts, srcs []buffer.View, op elem.Op) (t elem.Type, err error) {
	l := spanPool.Get().(*spans)
	defer l.recycle()
	if len(dsts) != len(srcs) {
		return 0, fmt.Errorf("dst has %d buffers, but src has %d", len(dsts), len(srcs))
	}
	for i, dst := range dsts {
		own, err := checkPair(dst, srcs[i])
		inPlace := false
		if err == nil {
			inPlace, err = checkAlike(dst, srcs[i])
		}
		if t = cmp.Or(t, own); err == nil && own != t && own != 0 {
			err = fmt.Errorf("dst and src have type %v, but the buffers before them have %v", own, t)
		}
		if err != nil {
			return 0, fmt.Errorf("at index %d: %w", i, err)
		}
		if l.add("dst", i, dst, true); !inPlace {
			l.add("src", i, srcs[i], false)
		}
	}
	return t, cmp.Or(checkOp(op, t), l.check())
}

// CheckExchange refuses bad messages, and buffers that they cannot share.
func (c *Comm) CheckExchange(recvs, sends []Message) error {
	for side, messages := range [2][]Message{recvs, sends} {
		for i := range messages {
			if err := c.CheckMessage(&messages[i], "Peer"); err != nil {
				return callError("Exchange", 0, fmt.Errorf("%s[%d]: %w", sideNames[side], i, err))
			}
		}
	}
	if len(recvs)+len(sends) < 2 || len(recvs) == 1 && len(sends) == 1 && coexist(recvs[0].Buf, sends[0].Buf) {
		return nil
	}
	l := spanPool.Get().(*spans)
	defer l.recycle()
	for side, messages := range [2][]Message{recvs, sends} {
		for i := range messages {
			l.add(sideNames[side], i, messages[i].Buf, side == 0)
		}
	}
	if err := l.check(); err != nil {
		return callError("Exchange", 0, err)
	}
	return nil
}

var sideNames = [2]string{"recvs", "sends"}

func coexist(a, b buffer.View) bool { return a.OnHost() == b.OnHost() && !a.Overlaps(b) }

// check refuses buffers in different places, and one that is written and overlaps another.
func (l spans) check() error {
	slices.SortFunc(l, func(a, b span) int { return cmp.Compare(a.Addr(), b.Addr()) })
	var read, written span // of those so far, the ones that end last
	for _, s := range l {
		if first := l[0]; s.OnHost() != first.OnHost() {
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
