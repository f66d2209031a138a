package uniqueid

import (
	"encoding/binary"
	"net"
	"sync"

	"github.com/tutti/tutti/internal/job/handshake"
)

// A hello is a rank's greeting at the root. The answer is the rendezvous, or nothing before rank 0 has come.
type hello struct {
	Rank, Size int32
	Rendezvous addrList // from rank 0
}

// A root passes the address of the rendezvous from the first rank 0 to the other ranks.
type root struct {
	mu       sync.Mutex
	listener *handshake.Listener
	first    *hello
	served   map[int32]bool
}

func startRoot(listener net.Listener, key *handshake.Key) {
	r := &root{served: map[int32]bool{}}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.listener = handshake.NewListener(listener, key, r.serve)
}

func (r *root) serve(in *handshake.Incoming) {
	var h hello
	var answer []byte
	conn, err := in.Shake(func(greeting []byte) []byte {
		if _, err := binary.Decode(greeting, binary.LittleEndian, &h); err == nil {
			answer = r.answer(&h)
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
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.served[h.Rank] = true; len(r.served) >= int(r.first.Size) {
		r.listener.Close()
	}
}

func (r *root) answer(h *hello) []byte {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.first == nil && h.Rank == 0 {
		r.first = h
	}
	if r.first == nil {
		return nil
	}
	return r.first.Rendezvous[:]
}
