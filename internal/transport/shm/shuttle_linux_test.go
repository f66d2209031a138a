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
