package comm

import (
	"cmp"
	"fmt"
	"slices"
	"sync"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
)

// A span is the memory of a buffer that is not empty, and the argument that it came from. It has no pointer, so that a
// long list is quick to sort.
type span struct {
	from, to uintptr
	index    int
	written  bool
}

// spans are those of one call. They are pooled, so that a call with a list allocates nothing either.
type spans struct {
	all   []span
	names [2]string // of the list that is read, and of the one that is written
	first buffer.View
	err   error
}

var spanPool = sync.Pool{New: func() any { return new(spans) }}

// newSpans returns room for so many buffers. recycle must follow.
func newSpans(read, written string, buffers int) *spans {
	l := spanPool.Get().(*spans)
	l.all, l.names = slices.Grow(l.all, buffers), [2]string{read, written}
	return l
}

func (l *spans) recycle() {
	*l = spans{all: l.all[:0]}
	spanPool.Put(l)
}

func (l *spans) name(s span) string {
	if s.written {
		return fmt.Sprintf("%s[%d]", l.names[1], s.index)
	}
	return fmt.Sprintf("%s[%d]", l.names[0], s.index)
}

func (l *spans) add(index int, v buffer.View, written bool) {
	if v.Len() == 0 {
		return
	}
	s := span{v.Addr(), v.Addr() + uintptr(v.Size()), index, written}
	if l.all = append(l.all, s); len(l.all) == 1 {
		l.first = v
	} else if apart(l.first, v) && l.err == nil {
		l.err = fmt.Errorf("%s is on %s, but %s is on %s", l.name(l.all[0]), place(l.first), l.name(s), place(v))
	}
}

// checkMany checks the arguments of AllReduceMany, and returns their type.
func checkMany(dsts, srcs []buffer.View, op elem.Op) (t elem.Type, err error) {
	l := newSpans("src", "dst", len(dsts)+len(srcs))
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
		if l.add(i, dst, true); !inPlace {
			l.add(i, srcs[i], false)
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
	l := newSpans(sideNames[1], sideNames[0], len(recvs)+len(sends))
	defer l.recycle()
	for side, messages := range [2][]Message{recvs, sends} {
		for i := range messages {
			l.add(i, messages[i].Buf, side == 0)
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
func (l *spans) check() error {
	if l.err != nil || !slices.ContainsFunc(l.all, func(s span) bool { return s.written }) {
		return l.err
	}
	slices.SortFunc(l.all, func(a, b span) int { return cmp.Compare(a.from, b.from) })
	var read, written span // of those so far, the ones that end last
	for _, s := range l.all {
		switch {
		case s.from < written.to:
			return fmt.Errorf("%s and %s overlap", l.name(written), l.name(s))
		case s.written && s.from < read.to:
			return fmt.Errorf("%s and %s overlap", l.name(read), l.name(s))
		case s.written:
			written = s
		case s.to > read.to:
			read = s
		}
	}
	return nil
}
