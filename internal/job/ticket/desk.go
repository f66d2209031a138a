package ticket

import (
	"encoding/binary"
	"net"
	"sync"

	"github.com/tutti/tutti/internal/job/handshake"
)

// A visit is a rank's greeting at the desk. The answer is the rendezvous, or nothing before rank 0 has come.
type visit struct {
	Rank, Size int32
	Rendezvous place // from rank 0
}

// A desk passes the place of the rendezvous from the first rank 0 to the other ranks.
type desk struct {
	mu     sync.Mutex
	gate   *handshake.Gate
	first  *visit
	served map[int32]bool
}

func openDesk(listener net.Listener, key *handshake.Key) {
	d := &desk{served: map[int32]bool{}}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.gate = handshake.NewGate(listener, key, d.serve)
}

func (d *desk) serve(visitor *handshake.Visitor) {
	var v visit
	var answer []byte
	conn, err := visitor.Shake(func(greeting []byte) []byte {
		if _, err := binary.Decode(greeting, binary.LittleEndian, &v); err == nil {
			answer = d.answer(&v)
		}
		return answer
	})
	if err != nil {
		return
	}
	conn.Close()
	if answer == nil {
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.served[v.Rank] = true; len(d.served) >= int(d.first.Size) {
		d.gate.Close()
	}
}

func (d *desk) answer(v *visit) []byte {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.first == nil && v.Rank == 0 {
		d.first = v
	}
	if d.first == nil {
		return nil
	}
	return d.first.Rendezvous[:]
}
