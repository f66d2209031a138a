package job

import (
	"io"
	"net"

	"github.com/tutti/tutti/internal/after"
	"github.com/tutti/tutti/internal/job/wire"
)

// A lifeline is a connection to a rank of another host on which nothing is ever sent. The sockets of a process that
// dies are reset if they hold unread bytes, which is also what a firewall does to those of one that lives. A lifeline
// holds none, so its orderly end is an exit, and no reset ever has to be taken for one.

// needsLifeline reports whether p should have one, and has none.
func (j *Job) needsLifeline(p *peer) bool { return p.lifelines == 0 && !j.sameMachine(p.rank) }

// dialLifeline keeps a lifeline to p, until p is gone.
func (j *Job) dialLifeline(p *peer) {
	if !j.needsLifeline(p) || !j.active() {
		return
	}
	p.lifelines++
	j.spawn(func() {
		j.mu.Lock()
		defer j.mu.Unlock()
		for j.active() && j.states[p.rank] == nil {
			d := j.newDial(j.ctx, p, forLifeline)
			d.spare = true
			found, err := j.connect(d)
			if err != nil {
				return
			}
			_, _ = wire.Write(found.Conn, confirmation) // a failure shows as its end
			j.holdLifeline(p, found.Socket)
		}
	})
}

// holdLifeline waits for the end of a lifeline. The caller holds mu, which it gives up meanwhile.
func (j *Job) holdLifeline(p *peer, socket net.Conn) {
	p.lifelines++
	p.secured = true
	j.signal()
	j.mu.Unlock()
	j.keepAlive(socket)
	stop := after.Done(j.ctx, func() { reset(socket) })
	_, err := socket.Read(make([]byte, 1))
	stop()
	reset(socket)
	j.mu.Lock()
	if p.lifelines--; err == io.EOF && j.active() {
		j.suspectExit(p)
		j.settle()
	}
}
