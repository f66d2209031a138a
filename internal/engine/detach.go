package engine

import (
	"slices"

	"github.com/tutti/tutti/internal/transport"
)

// A Recv whose context ends must lose nothing. If its message is coming through the link, the message is detached: it
// goes on into a stash, where it stays until it is whole however many receives come and go, so polling copies each
// byte at most twice more. A direct copy cannot be redirected, and is finished.

// giveUp is for an exchange whose context has ended. It reports whether it has to be finished all the same.
func (e *Engine) giveUp(r *request, cause error) (finish bool) {
	x, ok := r.task.(*exchange)
	if !ok || x.begun || len(x.ins) != 1 || len(x.outs) > 0 || !x.ins[0].arrived || r.comm.group.err() != nil {
		e.cancel(r, cause)
		return false
	}
	in := x.ins[0]
	if in.parts == 0 || in.window != (transport.Window{}) || in.exposed != (transport.Window{}) {
		return true
	}
	x.ins = x.ins[:0]
	e.cancel(r, cause) // with nothing left to withdraw
	in.peer.detach(in)
	return false
}

// detach parts a message from its receive, and leaves it to the next.
func (p *peer) detach(in *inbound) {
	e := p.engine
	if !in.detached && len(in.dst) > 0 {
		in.stash = e.stashes.get(len(in.dst))
		copy(in.stash, in.dst[:in.got])
	}
	in.detached, in.comm, in.dst, in.use, in.timing = true, nil, nil, usage{}, timing{}

	next := p.posted.first
	for next != nil && !next.head.sameChannel(&in.head) {
		next = next.next
	}
	for _, r := range e.requests {
		if x, ok := r.task.(*exchange); ok && next != nil {
			if i := slices.Index(x.ins, next); i >= 0 {
				p.posted.remove(next)
				x.ins[i] = in
				p.attach(in, next.comm, &next.head, next.dst)
				return
			}
		}
	}

	// The message may be in the list of accepted ones, so a proxy takes its place among the early ones.
	proxy := &inbound{peer: p, head: in.head, order: in.order, proxyFor: in}
	p.early.push(proxy)
	for other := p.early.first; other != proxy; {
		following := other.next
		if other.order > proxy.order {
			p.early.remove(other)
			p.early.push(other)
		}
		other = following
	}
}

// attach gives a detached message to a receive.
func (p *peer) attach(in *inbound, c *Comm, want *header, dst []byte) {
	in.comm, in.dst = c, dst
	if in.head.sig != want.sig || in.head.size != want.size {
		c.reject(p, &in.head, want)
		in.comm, in.dst = nil, nil // purge drops it
	} else if len(dst) > 0 && in.got == len(dst) {
		p.deliver(in)
	}
	p.activate()
}

// deliver completes a message whose last byte has come through the link.
func (p *peer) deliver(in *inbound) {
	if in.detached {
		copy(in.dst, in.stash)
	}
	p.complete(in)
}
