// Package p2p moves messages between the ranks of a job. It knows no collective.
//
// A rank has one [Worker], with an endpoint for each peer, which all communicators share. Each of those talks through
// a [Channel] of its own. All of it is guarded by the lock of the worker's progress.Engine.
//
//   - A message is eager, or goes by rendezvous. An eager one goes at once, on credit. For a rendezvous only a header
//     goes (RTS), and the receiver reads the bytes (then FIN) or asks for them (CTS).
//   - Messages are matched by peer, context and tag, in order, through hash tables.
//   - A link never stays blocked. A message that nobody is ready for is set aside, and the peer's credit bounds how
//     much that can be. A message that has no credit when its turn comes uses the rendezvous.
//   - No goroutine, channel or allocation is spent on a message.
package p2p

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"

	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/list"
	"github.com/tutti/tutti/internal/machine"
	"github.com/tutti/tutti/internal/progress"
	"github.com/tutti/tutti/internal/shared"
)

// A Handler is told what concerns no transfer. It is called with the lock, in the middle of a turn, so it must
// leave the purging of channels to progress.Engine.Defer.
type Handler interface {
	// Channel returns the one for a message that no receive has asked for, or nil if the message is to be dropped.
	Channel(context uint64, rank int) *Channel

	// Control takes what a rank gave to [Channel.Control].
	Control(context uint64, rank int, code uint8, env Envelope)

	// Exhausted says that the link to a rank is lost, since this process has run out of something.
	Exhausted(rank int, err error)

	// SendReset passes r to a rank's [Worker.ReceiveReset], by way of the job.
	SendReset(rank int, r Reset)

	// LinkLost says that messages to and from a living rank may have been lost. It is not called in a turn, and must
	// purge all channels to that rank before it returns. The culprit is that rank, or this one.
	LinkLost(rank, culprit int, cause error)
}

// A Worker is one rank's end of all its links. Ranks are those of the job.
type Worker struct {
	Settings
	engine  *progress.Engine
	job     *job.Job
	log     *slog.Logger
	handler Handler
	load    machine.Load
	network *network

	endpoints []*endpoint // by rank; nil until needed
	known     []*endpoint // those that are not nil

	frames    list.Pool[frame]
	transfers list.Pool[Transfer]
	buffers   bufferPool
	bounce    bouncePool

	life       context.Context
	stop       context.CancelFunc
	connecting sync.WaitGroup
}

// Settings are the parts of a job.Config that a worker interprets.
type Settings struct {
	copying copying
	reach   networkSettings
}

// Prepare checks config before the job is joined, and adds what the other ranks must learn of this one.
func Prepare(config *job.Config) (s Settings, err error) {
	if s.copying, err = parseCopying(config.Copy); err != nil {
		return s, fmt.Errorf("TUTTI_COPY: %w", err)
	}
	if s.reach, err = prepareNetwork(config); err != nil {
		return s, err
	}
	config.Metadata = encodeMetadata(s.reach.noRDMA == nil, machine.OwnProfile())
	return s, nil
}

// A rank's metadata is whether it can use RDMA, in one byte, and then its profile.
func encodeMetadata(rdma bool, profile machine.Profile) []byte {
	b := []byte{0}
	if rdma {
		b[0] = 1
	}
	return append(b, profile.Encode()...)
}

func hasRDMA(m job.Member) bool { return len(m.Metadata) > 0 && m.Metadata[0] != 0 }

// Profile returns what a member has told of its machine.
func Profile(m job.Member) machine.Profile {
	return machine.DecodeProfile(m.Metadata[min(1, len(m.Metadata)):])
}

// NewWorker fails if the job needs a network that it cannot have. Close must follow.
func NewWorker(e *progress.Engine, j *job.Job, s Settings, load machine.Load, h Handler) (*Worker, error) {
	w := &Worker{Settings: s, engine: e, job: j, log: j.Config().Log, handler: h, load: load, endpoints: make([]*endpoint, j.Size())}
	var err error
	if w.network, err = newNetwork(j, s.reach, w.log); err != nil {
		return nil, err
	}
	w.life, w.stop = context.WithCancel(context.Background())
	shared.AddUser(w)
	return w, nil
}

// Life returns a context that ends with Stop.
func (w *Worker) Life() context.Context { return w.life }

// Stop gives up the links that are being opened, and refuses new ones.
func (w *Worker) Stop() { w.stop() }

// Close frees all links. It is called without the lock, after Stop, once the job accepts no connection any more.
func (w *Worker) Close() error {
	shared.RemoveUser(w)
	w.connecting.Wait()
	w.engine.Lock()
	defer w.engine.Unlock()
	for _, ep := range w.known {
		ep.hangUp()
	}
	return errors.Join(w.network.transport.Close(), w.bounce.close())
}

// Inspect is for each tick of the watchdog. It drains the links that nobody reads.
func (w *Worker) Inspect() {
	for _, ep := range w.known {
		ep.drain()
		ep.considerStriping()
	}
	w.frames.Trim()
	w.transfers.Trim()
}

// Drain takes all that has arrived from a rank.
func (w *Worker) Drain(rank int) {
	if ep := w.endpoints[rank]; ep != nil {
		ep.drain()
	}
}

// HangUp closes the link to a rank for good. If the rank has ended by itself, all that it sent is taken first.
func (w *Worker) HangUp(rank int, ended bool) {
	ep := w.endpoint(rank)
	for ended && ep.link != nil && ep.pump(true) {
	}
	ep.hangUp()
	ep.gone = true
}

// Transport names the transports of the links that have been opened, such as "shm+tcp", or "none".
func (w *Worker) Transport() string {
	var names []string
	for _, ep := range w.known {
		if ep.transport != "" && !slices.Contains(names, ep.transport) {
			names = append(names, ep.transport)
		}
	}
	if names == nil {
		return "none"
	}
	slices.Sort(names)
	return strings.Join(names, "+")
}

// Copied returns how many bytes the processor has copied into and out of the links to other hosts.
func (w *Worker) Copied() (bytes uint64) {
	for _, ep := range w.known {
		if !w.near(ep.rank) {
			bytes += ep.copied
		}
	}
	return bytes
}

// TransportTo names the transport of the link to a rank, or is empty if none has been opened.
func (w *Worker) TransportTo(rank int) string {
	if ep := w.endpoints[rank]; ep != nil {
		return ep.transport
	}
	return ""
}

// near reports whether this rank shares memory with another.
func (w *Worker) near(rank int) bool {
	return w.job.Member(rank).Node == w.job.Member(w.job.Rank()).Node
}

// Pause is part of shared.User.
func (w *Worker) Pause(s *shared.Segment) {
	w.engine.Lock()
	for _, ep := range w.known {
		// A network card writes to the pages that it was given. The copy goes on from the bytes that have been counted.
		for t := range ep.copies.All {
			if t.state == receiving && ep.direct != nil && shared.Find(t.buf) == s {
				ep.direct.Abandon()
				ep.source.Activate()
			}
		}
	}
}

// Resume is part of shared.User.
func (w *Worker) Resume() { w.engine.Unlock() }
