package job

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/tutti/tutti/internal/job/wire"
)

// These are rank 0's three steps in Join. Each follows when all ranks have answered the one before.

// fanOut is how many ranks get the table from one. Rank r has it from rank (r-1)/fanOut.
const fanOut = 32

// sendListen names each host after its lowest rank, and has all ranks listen.
func (r *rendezvous) sendListen() {
	if !slices.ContainsFunc(r.clients, func(a *clientConn) bool { return !a.spent }) {
		r.abort(errAllLost)
		return
	}
	machines, nodes := map[int]int{}, map[int]int{}
	lowest := func(seen map[int]int, id, rank int) int {
		if _, ok := seen[id]; !ok {
			seen[id] = rank
		}
		return seen[id]
	}
	for rank, a := range r.clients {
		a.machine, a.Node = lowest(machines, a.machine, rank), lowest(nodes, a.Node, rank)
		if a.Node != 0 && slices.Equal(r.cfg.Transports, []string{"shm"}) {
			r.abort(fmt.Errorf("TUTTI_TRANSPORT allows only shm, but rank 0 (host %s) and rank %d (host %s) cannot share memory; allow tcp too", hostname(), rank, a.Host))
			return
		}
	}
	// The ranks of this host learn from the others which of its addresses is of use.
	var seenAt []netip.AddrPort
	if i := slices.IndexFunc(r.clients, func(a *clientConn) bool { return a.machine != 0 }); i >= 0 && r.clients[i].seenAt.IsValid() {
		seenAt = append(seenAt, r.clients[i].seenAt)
	}
	for _, a := range r.clients {
		m := wire.Message{msgListen}.Bool(len(machines) == 1)
		if a.machine == 0 {
			a.frames.Send(appendAddrs(m, seenAt))
		} else {
			a.frames.Send(appendAddrs(m, nil))
		}
	}
}

func (r *rendezvous) sendTable() {
	var t table
	for _, a := range r.clients {
		t.entries = append(t.entries, a.entry)
		if t.shortest == 0 || a.timeout != 0 && a.timeout < t.shortest {
			t.shortest = a.timeout
		}
	}
	r.tableMessage = t.encode()
	for rank, a := range r.clients {
		if rank <= fanOut {
			a.frames.Send(r.tableMessage)
		} else {
			a.frames.Send(appendEntry(appendEntry(wire.Message{msgParent}, t.entries[(rank-1)/fanOut]), a.entry))
		}
	}
}

// sendGo closes the listener first, so that a rank that joins again at once cannot find this rendezvous.
func (r *rendezvous) sendGo() {
	r.listener.Close()
	r.broadcast([]byte{msgGo})
}
