package shm

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/tutti/tutti/internal/transport"
)

// Both ends write at random, in both ways, and read a part of what has come. No body may spoil another.
func TestShuttlesChangeHands(t *testing.T) {
	data, r := make([]byte, 2*maxShuttle), rand.New(rand.NewPCG(3, 4))
	for i := range data {
		data[i] = byte(r.Uint32())
	}
	a, b := open(t, Transport{})
	defer a.Close()
	defer b.Close()
	var unread [2][]byte // by the end that wrote it
	var head transport.Head
	shuttled := 0
	for range 20_000 {
		from := r.IntN(2)
		sender, receiver := [2]*link{a, b}[from], [2]*link{b, a}[from]
		body, held := data[r.IntN(1000):][:1+r.IntN(maxShuttle+1000)>>r.IntN(12)], sender.shuttles.count
		whole, taken := append(make([]byte, headSize), body...), 0
		switch way := r.IntN(3); {
		case way == 0 && len(body) <= 64<<10 && sender.Post(&head, body), way == 1 && sender.Pass(&head, body):
			taken = len(whole)
		case way == 2:
			taken, _ = sender.Send(whole[:headSize], body)
		}
		unread[from] = append(unread[from], whole[:taken]...)
		shuttled += held - sender.shuttles.count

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
	if shuttled < 2000 {
		t.Errorf("only %d bodies went by shuttle", shuttled)
	}
}

// The stamp is set back, to what a reader sees of a writer that has not finished.
func TestAShuttleIsReadAsItFills(t *testing.T) {
	a, b := open(t, Transport{})
	defer a.Close()
	defer b.Close()
	body := make([]byte, 40_000)
	rand.NewChaCha8([32]byte{}).Read(body)
	if !a.Pass(new(transport.Head), body) || !a.Pass(&transport.Head{7}, nil) {
		t.Fatal("the link took no shuttle and baton")
	}
	stamp := &a.writer.cell(0).stamp
	final := stamp.Load()
	show := func(n int) { stamp.Store(final&^uint64(len(body)<<8) | uint64(n)<<8 | growing) }

	show(100)
	if _, got := b.Await(0); !bytes.Equal(got, body[:100]) {
		t.Fatalf("%d bytes came with the head", len(got))
	}
	b.Skip()
	for _, step := range [][2]int{{100, 9000}, {9000, len(body)}} {
		if got, err := b.Peek(1, 1); len(got) > 0 || err != nil || b.reader.ready() || b.shuttles.count != 1 {
			t.Fatalf("after %d bytes the link has %d more, %d shuttles, and the error %v", step[0], len(got), b.shuttles.count, err)
		}
		show(step[0] - 1)
		if _, err := b.Peek(1, 1); err != transport.ErrCorrupt {
			t.Errorf("a shuttle that shrinks gives the error %v", err)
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
	if number, _, _ := next(b, true); number != 7 || b.shuttles.count != 2 {
		t.Errorf("the next message is %d, and the reader has %d shuttles", number, b.shuttles.count)
	}
}
