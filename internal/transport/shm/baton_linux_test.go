package shm

import (
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/tutti/tutti/internal/transport"
)

// next consumes a short message in one of the two ways, and returns its number and the length of its body.
func next(l *link, express bool) (number uint64, length int, ok bool) {
	if express {
		head, body := l.Await(0)
		if head == nil {
			return 0, 0, false
		}
		defer l.Skip()
		return head[0], len(body), true
	}
	got, _ := l.Peek(headSize, headSize)
	if len(got) == 0 {
		return 0, 0, false
	}
	defer l.Release(len(got))
	return binary.NativeEndian.Uint64(got), len(got) - headSize, true
}

func TestTheBatonKeepsItsPlaceAmongTheCells(t *testing.T) {
	a, b := open(t, Transport{})
	defer a.Close()
	defer b.Close()
	r, body := rand.New(rand.NewPCG(5, 6)), make([]byte, 13)
	var sent, read [2]uint64 // by the end that wrote them
	passes := 0
	for range 50_000 {
		from := r.IntN(2)
		sender, receiver := [2]*link{a, b}[from], [2]*link{b, a}[from]
		send, held := sender.Pass, sender.baton.held
		if r.IntN(3) == 0 {
			send = sender.Post
		}
		if send(&transport.Head{sent[from]}, body[:sent[from]%13]) {
			sent[from]++
		}
		if held && !sender.baton.held {
			passes++
		}
		for r.IntN(3) > 0 {
			ready, due := receiver.reader.ready(), read[from] < sent[from]
			number, length, ok := next(receiver, r.IntN(2) == 0)
			if ok != due || ready != due || ok && (number != read[from] || length != int(number%13)) {
				t.Fatalf("with %d of %d read, the link is ready: %t, and gives message %d of %d bytes: %t", read[from], sent[from], ready, number, length, ok)
			}
			if ok {
				read[from]++
			}
		}
	}
	if passes < 2000 || slices.Min(read[:]) < 20_000 {
		t.Errorf("the baton was passed %d times, and %v messages were read", passes, read)
	}
}

func TestTheBatonWakesASleeper(t *testing.T) {
	a, b := open(t, Transport{})
	defer a.Close()
	defer b.Close()
	if _, ready := b.Arm(false); ready || !a.Pass(new(transport.Head), nil) || a.baton.held {
		t.Fatal("the baton was not passed to a sleeper")
	}
	if n, _, errno := b.socket.receive(); errno != 0 || n.kind != noteWake {
		t.Errorf("the sleeper's socket has %+v and the error %v", n, errno)
	}
}
