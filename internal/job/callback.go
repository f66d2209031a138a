package job

import (
	"context"
	"net"
	"slices"
	"time"

	"github.com/tutti/tutti/internal/job/address"
	"github.com/tutti/tutti/internal/job/wire"
)

// A rank behind NAT or a one-way firewall can dial, but cannot be dialled. So a dial that does not get through also asks
// its target to call back. The request goes round the ring of control connections, in at most log n steps.
const (
	callBackDelay    = 250 * time.Millisecond // after which it is first sent, unless that host has had to call back before
	callBackInterval = time.Second
	callBackTime     = 5 * time.Second // for which the target tries
)

// askForCallBack repeats the request until d ends.
func (j *Job) askForCallBack(d *dial) {
	machine := j.entries[d.peer.rank].machine
	pause := callBackDelay
	if j.callsBack[machine] {
		pause = 0
	}
	j.spawn(func() {
		for ; ; pause = callBackInterval {
			select {
			case <-d.ctx.Done():
				return
			case <-time.After(pause):
			}
			if !d.search.Met(address.ErrSilent) { // that one is slow, and not out of reach
				j.mu.Lock()
				j.routeCallBack(j.Rank(), d.peer.rank, d.purpose == forData)
				j.mu.Unlock()
			}
		}
	})
}

// routeCallBack sends a request to the linked rank that comes nearest to its target without passing it.
func (j *Job) routeCallBack(from, to int, data bool) {
	remaining := func(rank int) int { return (to - rank + j.Size()) % j.Size() }
	var next *link
	nearest := remaining(j.Rank())
	j.eachLink(func(p *peer, l *link) {
		if remaining(p.rank) < nearest {
			next, nearest = l, remaining(p.rank)
		}
	})
	if next != nil {
		next.Send(wire.Message{msgCallBack}.Int(from).Int(to).Bool(data))
	}
}

func (j *Job) receiveCallBack(msg []byte) error {
	r := wire.NewReader(msg[1:])
	from, to, data := r.Int(j.Size()-1), r.Int(j.Size()-1), r.Bool()
	switch err := r.End(); {
	case err != nil:
		return err
	case to != j.Rank():
		j.routeCallBack(from, to, data)
	case from == j.Rank() || j.states[from] != nil:
	case !data:
		j.watch(from)
	case !slices.ContainsFunc(j.peer(from).dials, func(d *dial) bool { return d.purpose == forReturn }):
		ctx, cancel := context.WithTimeout(j.ctx, callBackTime)
		d := j.newDial(ctx, j.peer(from), forReturn)
		d.spare = true
		j.spawn(func() { defer cancel(); j.callBack(d) })
	}
	return nil
}

// callBack makes a data connection that the peer takes as dialled by itself.
func (j *Job) callBack(d *dial) {
	j.mu.Lock()
	found, err := j.connect(d)
	j.mu.Unlock()
	if err == nil {
		_, _ = wire.Write(found.Conn, confirmation) // a failure shows in the engine's first use
		j.handOver(d.peer.rank, found.Socket, found.Conn)
	}
}

// acceptReturn gives a connection to the dial that has asked for it.
func (j *Job) acceptReturn(rank int, raw, conn net.Conn) {
	ok := j.confirmed(conn, j.haveTable)
	j.mu.Lock()
	defer j.mu.Unlock()
	dials := j.peer(rank).dials
	i := slices.IndexFunc(dials, func(d *dial) bool { return d.purpose == forData && d.ctx.Err() == nil })
	if !ok || i < 0 {
		raw.Close()
		return
	}
	j.callsBack[j.entries[rank].machine] = true
	dials[i].returned = &address.Found{Conn: conn, Socket: raw}
	dials[i].stop(nil)
}
