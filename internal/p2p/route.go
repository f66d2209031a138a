package p2p

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/tutti/tutti/internal/shared"
	"github.com/tutti/tutti/internal/transport"
)

// A route is the way that the bytes of a rendezvous take.
type route uint8

const (
	routeAny      route = iota
	routeStaged         // both ends copy, through the link
	routeReceiver       // the receiver, or its network card, reads the sender's memory
	routeSender         // the sender writes the receiver's memory
)

var routeNames = []string{routeAny: "auto", routeStaged: "staged", routeReceiver: "receiver", routeSender: "sender"}

const (
	// minDirect is the size from which a single copy repays the frames that arrange it.
	minDirect = 16 << 10

	// maxCached is the size below which a message of two ranks goes through their ring all the same. A direct copy leaves
	// the program's own lines in the other core's cache, and its next write or read waits for them. In a loop shaped like
	// training that takes up to three times as long between two chiplets of an EPYC, and saves a third within one.
	maxCached = 2 << 20

	// minRegistered is the size from which a network card reads ordinary memory, which both ends then pin for the one
	// message. It is reasoned from some 50 µs for that; no card has been measured.
	minRegistered = 512 << 10

	// minReadOperand is the size from which a network card reads an operand in Alloc memory. Copying that many bytes takes
	// about as long as the round trip that the reading adds.
	minReadOperand = 64 << 10
)

// copying is what TUTTI_COPY asks for. A route that the memory does not allow is not taken.
type copying struct {
	route          route
	cached, stream bool
	minDirect      int // the bytes from which a message may be copied directly
}

func parseCopying(text string) (copying, error) {
	c := copying{minDirect: minDirect}
	if text == "" {
		return c, nil
	}
	name, stores, hasStores := strings.Cut(strings.ToLower(text), "-")
	c.cached, c.stream = stores == "cached", stores == "stream"
	i := slices.Index(routeNames, name)
	if i < 0 || hasStores && !c.cached && !c.stream {
		return c, fmt.Errorf("%q is not one of %s, which may end in -cached or -stream", text, strings.Join(routeNames, ", "))
	}
	if c.route = route(i); c.route != routeAny {
		c.minDirect = 1
	}
	return c, nil
}

// Forced reports whether TUTTI_COPY names a route, which every message should then take.
func (w *Worker) Forced() bool { return w.copying.route != routeAny }

// Outgrows reports whether a call whose buffers have so many bytes should store past the cache. That saves reading each
// line before it is written, and loses while the data would have stayed.
func (w *Worker) Outgrows(bytes int) bool {
	return w.copying.stream || bytes >= w.load.CacheShare && !w.copying.cached
}

// prefersRing reports whether a message of shared memory is better copied twice. The more peers share a rank's cache,
// the less of each message stays there.
func (ep *endpoint) prefersRing(size int) bool {
	w := ep.worker
	return ep.mapper != nil && !w.Forced() && !w.load.Oversubscribed && size*(w.load.Ranks-1) < maxCached
}

// sourceWindow exposes a message if its receiver should read it, and reports whether it had better be eager.
func (ep *endpoint) sourceWindow(src []byte, use Use) (w transport.Window, eager bool) {
	forced, mapped := ep.worker.copying.route, shared.Find(src) != nil
	switch {
	case ep.direct == nil || forced == routeStaged || ep.prefersRing(len(src)):
		return w, true
	case mapped && (ep.mapper != nil || len(src) >= minReadOperand):
	case use&Operand != 0: // it is reduced where it lies, in the link or in mapped memory; a copy would be one more pass
		return w, true
	case forced == routeAny && (ep.mapper != nil || !mapped && len(src) < minRegistered):
		return w, true
	}
	w = ep.direct.Expose(src, false)
	return w, w == (transport.Window{}) && forced == routeAny
}

// chooseRoute picks the route for an RTS that has been matched.
func (ep *endpoint) chooseRoute(t *Transfer) route {
	readable := t.remote != (transport.Window{}) && ep.direct != nil
	mapped := readable && ep.mapper != nil
	writable := ep.direct != nil && (ep.mapper == nil || shared.Find(t.buf) != nil)
	switch forced := ep.worker.copying.route; {
	case t.use&Operand != 0 && readable && ep.mapper == nil:
		if t.buf = ep.worker.bounce.get(int(t.head.size)); t.buf == nil {
			return routeStaged
		}
		t.bounced = true
		return routeReceiver
	case t.use&Operand != 0 && !mapped:
		return routeStaged
	case t.use&Operand != 0:
		return routeReceiver
	case forced == routeStaged, forced == routeSender && writable:
		return forced
	case readable:
		return routeReceiver
	case writable && !ep.prefersRing(len(t.buf)):
		return routeSender
	}
	return routeStaged
}

// copyDirectly goes on with the oldest copy, starts the next ones if the link can, and reports whether it moved anything.
func (ep *endpoint) copyDirectly() bool {
	if ep.direct == nil {
		return false
	}
	t := ep.copies.First()
	var n int
	var err error
	if stream := t.use&Large != 0; t.state == sending {
		n, err = ep.direct.Put(t.remote, t.pos, t.buf[t.pos:], stream)
	} else {
		n, err = ep.direct.Get(t.buf[t.pos:], t.remote, t.pos, stream)
	}
	if t.pos += n; t.pos < len(t.buf) && err == nil {
		for next := range ep.copies.All {
			if ep.prefetcher == nil || next != t && !ep.prefetcher.Prefetch(next.buf[next.pos:], next.remote, next.pos) {
				break
			}
		}
		return n > 0
	}
	ep.copies.Remove(&t.copying)
	switch refused := errors.Is(err, transport.ErrRefused); {
	case refused && t.state == sending:
		t.pos = 0
		t.streamNext()
	case refused:
		t.unbounce()
		t.clear(false)
	case err != nil:
		t.channel.directFailed(err)
	case t.state == sending:
		t.finish(frameWritten)
	case t.bounced:
		t.request.Wake()
	default:
		t.finish(frameFIN)
	}
	return true
}
