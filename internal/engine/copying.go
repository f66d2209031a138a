package engine

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/tutti/tutti/internal/machine"
	"github.com/tutti/tutti/internal/shared"
	"github.com/tutti/tutti/internal/transport"
)

// A route is the way that the bytes of a large message take between two ranks' own memory.
type route uint8

const (
	routeAny      route = iota
	routeStaged         // both copy, through the link
	routeKernel         // the receiver has the kernel read the sender's ordinary memory
	routeReceiver       // the receiver reads the sender's memory
	routeSender         // the sender writes the receiver's memory
	routeBoth           // each copies half
)

var routeNames = []string{routeAny: "auto", routeStaged: "staged", routeKernel: "kernel", routeReceiver: "receiver", routeSender: "sender", routeBoth: "both"}

// Sizes from which a single copy repays the frames that arrange it. Measured with tutti bench copy on
// two cores of an AMD EPYC.
const (
	minMapped   = 16 << 10 // from memory that the peer maps
	minShared   = 32 << 10 // by both ends
	minOrdinary = 64 << 10 // from other memory
)

// minRegistered is the size from which a network card reads ordinary memory, which both ends then pin for
// the one message. It is reasoned from some 50 µs for that; no card has been measured.
const minRegistered = 512 << 10

// thresholds are the sizes that depend on the processor.
type thresholds struct {
	largeCall    int // the bytes of both buffers from which a collective stores past the cache
	largeMessage int // the same for one message
	minKernel    int // from which the kernel's copy costs less than both halves of staging, and so suits a busy sender
}

// thresholdsFor was measured on an Ice Lake Xeon. On its mesh the last cache is hardly quicker than memory, so only a
// core's own counts: a call of 1 MiB takes a sixth less time past the cache. A sendrecv of 256 KiB and more is a fifth
// quicker by the kernel. On an EPYC the kernel's copy costs more.
func thresholdsFor(info machine.Info, c crowding) thresholds {
	share := c.cacheShare
	if !info.Mesh {
		return thresholds{largeCall: share, largeMessage: share, minKernel: math.MaxInt}
	}
	own := info.CoreCache * 3 / 2
	if c.here {
		own = own * min(len(info.CPUs), c.ranks) / c.ranks
	}
	share = min(share, own)
	return thresholds{largeCall: share, largeMessage: share / 2, minKernel: 256 << 10}
}

// copying is what TUTTI_COPY asks for. A route that the memory does not allow is not taken.
type copying struct {
	route          route
	cached, stream bool
}

func parseCopying(text string) (c copying, err error) {
	if text == "" {
		return c, nil
	}
	name, stores, hasStores := strings.Cut(strings.ToLower(text), "-")
	c.cached, c.stream = stores == "cached", stores == "stream"
	i := slices.Index(routeNames, name)
	if i < 0 || hasStores && !c.cached && !c.stream {
		return c, fmt.Errorf("%q is not one of %s, which may end in -cached or -stream", text, strings.Join(routeNames, ", "))
	}
	c.route = route(i)
	return c, nil
}

// outgrowsCache reports whether so many bytes, which have a threshold, should be stored past the cache. That
// saves reading each line before it is written, and loses while the data would have stayed.
func (e *Engine) outgrowsCache(bytes, threshold int) bool {
	if e.copying.cached || e.copying.stream {
		return e.copying.stream
	}
	return bytes >= threshold
}

// sourceWindow decides whether to offer a message that could be sent at once, and exposes it if so.
func (p *peer) sourceWindow(src []byte, use usage) (w transport.Window, offer bool) {
	forced := p.engine.copying.route
	if p.direct == nil || forced == routeStaged || len(src) == 0 || len(src) < minMapped && forced == routeAny {
		return w, false
	}
	if p.mapper == nil && len(src) < minRegistered && forced == routeAny && shared.Find(src) == nil {
		return w, false
	}
	// An operand is reduced where it lies, in the link or in mapped memory. A copy would be one more pass.
	if p.mapper == nil || shared.Find(src) == nil {
		if use.reducing || forced == routeAny && !p.repaysOffer(len(src), use) {
			return w, false
		}
	}
	w = p.direct.Expose(src, false)
	return w, w != (transport.Window{}) || forced != routeAny // the kernel may refuse
}

// repaysOffer reports whether a message from ordinary memory may be quicker if its receiver reads it there.
func (p *peer) repaysOffer(size int, use usage) bool {
	if p.mapper != nil && use.busy {
		return size >= p.engine.thresholds.minKernel && !use.large
	}
	staged := p.stagedOut&classOf(size) != 0 && cost(size) <= p.window/2 // a longer one is offered in any case
	return size >= minOrdinary && !staged && (p.mapper == nil || !p.engine.crowding.here)
}

// writable reports whether the peer may be allowed to write to dst.
func (p *peer) writable(dst []byte) bool {
	return p.direct != nil && (p.mapper == nil || shared.Find(dst) != nil)
}

// chooseRoute picks the route for an offer that has been posted. Where one end has other work, the
// other copies; where neither has, both do.
func (p *peer) chooseRoute(in *inbound) route {
	e := p.engine
	readable := in.window != (transport.Window{}) && p.direct != nil
	mapped := readable && p.mapper != nil && in.window.Mappable()
	writable := p.writable(in.dst)
	switch forced := e.copying.route; {
	case in.use.fold && mapped:
		return routeReceiver
	case in.use.fold || forced == routeStaged || len(in.dst) == 0:
		return routeStaged
	case forced == routeKernel && readable, forced == routeReceiver && mapped,
		forced == routeSender && writable, forced == routeBoth && mapped && writable:
		return forced
	case p.mapper == nil && readable: // a network card does the work
		return routeReceiver
	case mapped && (!writable || in.head.busy || e.crowding.here || !in.use.busy && len(in.dst) < minShared):
		return routeReceiver
	case mapped && !in.use.busy:
		return routeBoth
	case writable:
		return routeSender
	case readable && !in.use.large && in.head.busy: // the clock would time other work too
		return routeKernel
	case readable && !in.use.large:
		h := p.habit(len(in.dst))
		in.timing = h.time(h.route())
		return h.route()
	}
	return routeStaged
}

// answer starts to fetch an offer that has been posted.
func (p *peer) answer(in *inbound) {
	size := int(in.head.size)
	mine := size // the receiver copies the bytes before this, and the sender the rest
	switch p.chooseRoute(in) {
	case routeStaged:
		p.accept(in, 0)
		return
	case routeSender:
		mine = 0
	case routeBoth:
		mine = p.habit(size).receiverPart(size)
	}
	if mine < size {
		if in.exposed = p.direct.Expose(in.dst, true); in.exposed == (transport.Window{}) || mine == 0 {
			p.accept(in, 0)
			return
		}
		in.parts++
		p.accept(in, mine)
	}
	if !in.use.fold {
		p.copyPart(in, mine)
	}
}

// copyPart starts to read the first bytes of an offer.
func (p *peer) copyPart(in *inbound, bytes int) {
	in.copy = copyJob{in: in, window: in.window, end: bytes, stream: in.use.large}
	p.copies.push(&in.copy)
}

// accept asks the sender for the bytes of an offer from some point on.
func (p *peer) accept(in *inbound, from int) {
	if from == 0 {
		in.window = transport.Window{}
	}
	if in.exposed != (transport.Window{}) {
		in.pin, in.from = shared.PinOf(in.dst), from
	}
	p.accepted.push(in)
	p.outgoing.set(in.exposed, uint64(from))
	p.signal(&header{kind: frameAccept, comm: in.head.comm, key: in.id, busy: in.use.large}, nil)
}

// A copyJob is the part of a message that this rank copies directly.
type copyJob struct {
	_        links[copyJob]
	in       *inbound // one of these two
	out      *outbound
	window   transport.Window // the peer's
	pos, end int
	stream   bool
}

func (job *copyJob) head() *header {
	if job.in != nil {
		return &job.in.head
	}
	return &job.out.head
}

// copyDirectly goes on with the oldest copy, and reports whether it moved anything.
func (p *peer) copyDirectly() bool {
	if p.direct == nil {
		return false
	}
	job := p.copies.first
	var n int
	var err error
	if job.in != nil {
		n, err = p.direct.Get(job.in.dst[job.pos:job.end], job.window, job.pos, job.stream)
	} else {
		n, err = p.direct.Put(job.window, job.pos, job.out.src[job.pos:job.end], job.stream)
	}
	if job.pos += n; job.pos < job.end && err == nil {
		return n > 0
	}
	p.copies.remove(job)
	switch comm := job.head().comm; {
	case errors.Is(err, transport.ErrRefused) && job.in != nil && job.end == len(job.in.dst):
		p.accept(job.in, 0)
	case err != nil:
		p.directFailed(p.engine.find(comm), err)
	case job.in != nil:
		if size := len(job.in.dst); job.end < size {
			p.habit(size).balance(job.in.parts > 1 && p.quiet())
		}
		p.signal(&header{kind: frameTaken, comm: comm, key: job.in.id}, &job.in.parts)
	default:
		p.signal(&header{kind: frameWritten, comm: comm, key: job.out.id}, &job.out.parts)
	}
	return true
}

// directFailed handles an error in reaching the peer's memory.
func (p *peer) directFailed(c *Comm, err error) {
	if errors.Is(err, transport.ErrWithdrawn) {
		c.group.failSoon(c.group.peerError(p.rank, errors.New("gave up the call"))) // its own reason is on the way
	} else if ownFault(err) {
		c.group.abort(err)
	} else {
		p.broken(linkError(err))
	}
}
