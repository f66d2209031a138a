package shm

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/tutti/tutti/internal/transport"
)

const headSize = 48

// Both ends write at random, and read a part of what has come. No body may spoil another.
func TestBounceBuffersChangeHands(t *testing.T) {
	data, r := make([]byte, 2*maxBounce), rand.New(rand.NewPCG(3, 4))
	for i := range data {
		data[i] = byte(r.Uint32())
	}
	a, b := open(t, Transport{})
	defer a.Close()
	defer b.Close()
	var unread [2][]byte // by the end that wrote it
	carried := 0
	for range 20_000 {
		from := r.IntN(2)
		sender, receiver := [2]*link{a, b}[from], [2]*link{b, a}[from]
		body, held := data[r.IntN(1000):][:1+r.IntN(maxBounce+1000)>>r.IntN(12)], sender.bounce.count
		whole := append(make([]byte, headSize), body...)
		taken, _ := sender.Send(whole[:headSize], body)
		unread[from] = append(unread[from], whole[:taken]...)
		carried += held - sender.bounce.count

		for len(unread[from]) > 0 && r.IntN(12) > 0 {
			got, err := receiver.Peek(1, 1)
			if len(got) == 0 || !bytes.HasPrefix(unread[from], got) {
				t.Fatalf("%d bytes have come, which are not the next of %d; the error is %v", len(got), len(unread[from]), err)
			}
			n := max(1, len(got)>>(r.IntN(8)/7))
			receiver.Release(n)
			unread[from] = unread[from][n:]
		}
	}
	if carried < 2000 {
		t.Errorf("only %d bodies went through a bounce buffer", carried)
	}
}

// The stamp is set back, to what a reader sees of a writer that has not finished.
func TestABounceBufferIsReadAsItFills(t *testing.T) {
	a, b := open(t, Transport{})
	defer a.Close()
	defer b.Close()
	body := make([]byte, 40_000)
	rand.NewChaCha8([32]byte{}).Read(body)
	for _, body := range [][]byte{body, nil} {
		if n, err := a.Send([]byte{7}, body); n != 1+len(body) {
			t.Fatalf("the link took %d bytes, with the error %v", n, err)
		}
	}
	stamp := &a.writer.cell(0).stamp
	final := stamp.Load()
	show := func(n int) { stamp.Store(final&^uint64(len(body)<<8) | uint64(n)<<8 | growing) }

	show(100)
	for _, want := range [][]byte{{7}, body[:100]} {
		if got, err := b.Peek(1, 1); !bytes.Equal(got, want) {
			t.Fatalf("%d bytes have come for %d, with the error %v", len(got), len(want), err)
		}
		b.Release(len(want))
	}
	for _, step := range [][2]int{{100, 9000}, {9000, len(body)}} {
		if got, err := b.Peek(1, 1); len(got) > 0 || err != nil || b.reader.ready() || b.bounce.count != 1 {
			t.Fatalf("after %d bytes the link has %d more, %d bounce buffers, and the error %v", step[0], len(got), b.bounce.count, err)
		}
		show(step[0] - 1)
		if _, err := b.Peek(1, 1); err != transport.ErrCorrupt {
			t.Errorf("a body that shrinks gives the error %v", err)
		}
		if show(step[1]); step[1] == len(body) {
			stamp.Store(final)
		}
		ready := b.reader.ready()
		got, err := b.Peek(1, 1)
		if !ready || !bytes.Equal(got, body[step[0]:step[1]]) {
			t.Fatalf("for the bytes %v the link is ready: %t, and has %d, and the error %v", step, ready, len(got), err)
		}
		b.Release(len(got))
	}
	if got, _ := b.Peek(1, 1); !bytes.Equal(got, []byte{7}) || b.bounce.count != 2 {
		t.Errorf("the next message is %v, and the reader has %d bounce buffers", got, b.bounce.count)
	}
}
