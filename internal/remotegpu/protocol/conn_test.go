package protocol

import (
	"net"
	"testing"
	"time"
)

// No call of a burst stays behind, wherever the goroutine that sends them is when the burst ends.
func TestBurstsArriveWithoutAWait(t *testing.T) {
	polling = true // for good, since the goroutine outlasts Close
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	far, err := net.Dial("tcp", listener.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	defer far.Close()
	near, err := listener.Accept()
	if err != nil {
		t.Fatal(err)
	}
	socket, err := NewSocket(near)
	if err != nil {
		t.Fatal(err)
	}
	c := NewConn(socket, socket)
	defer c.Close()
	far.SetDeadline(time.Now().Add(time.Minute))
	for round := range 60 {
		calls := 1 + round%3*burst
		for i := range calls {
			c.Add(0, &Destroy{ID: ID(i)}, nil)
			c.Pace()
		}
		for i := range calls {
			if m, err := Read[*Destroy](far); err != nil || m.ID != ID(i) {
				t.Fatalf("call %d of round %d is %v (%v)", i, round, m, err)
			}
		}
		if time.Sleep(time.Duration(round) * 30 * time.Microsecond); round%7 == 0 {
			c.Expect(0)
		}
	}
}
