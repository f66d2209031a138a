package gpu

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/mem"
)

// A graph is what a stream state has in addition if its stream is being captured. It lasts as long as the CUDA graph
// does.
//
// A replay repeats the values that were captured, so flags cannot count. Each captured call has flags of its own
// instead, each with one writer, which raises it, and one waiter, which lowers it again.
//
// Invariants:
//   - Flags come in twos, one for each direction. A waiter lowers its flag before it answers, and a writer raises its
//     flag only after the last answer. So no raising is lost.
//   - The stream's finished flag is replaying from the start of a call, and zero from its end. The watcher turns it to
//     stalled, and so knows by the next tick whether the stream has moved.
type graph struct {
	capture uint64
	gone    func() bool
	noted   bool         // by noteGraphs
	own     []*mem.Pages // of flags; the last has some left
	used    int
	peers   map[mem.PagesName]*mem.Pages

	mu      sync.Mutex
	awaited []*mem.Cell
	ready   map[*mem.Cell]int // flags that are raised while a message waits, and its peer
	tasks   []*recording
	serving bool // a goroutine is in one of the tasks
}

// The values of flags in a graph.
const (
	raised             = 2 // see nudged
	replaying, stalled = 1, 2
)

// A flagsRef names some consecutive flags to a peer.
type flagsRef struct {
	pages mem.PagesName
	first int
}

// capture returns the capture that s is in, if any.
func (s *Stream) capture() (driver.Capture, error) {
	capturing, err := s.device.driver.Capturing(s.handle)
	if !capturing || err != nil {
		return driver.Capture{}, err
	} else if s.device.graphs == nil {
		return driver.Capture{}, errCapturing
	}
	c, err := s.device.graphs.Capture(s.handle)
	if c.ID == 0 {
		return c, errors.Join(errSpoiltCapture, err)
	}
	return c, nil
}

var errSpoiltCapture = errors.New("the stream's capture into a CUDA graph has failed, or it is the default stream, which cannot be captured")

// newFlags returns so many flags that are lowered.
func (st *streamState) newFlags(n int) flagsRef {
	const chunk = 256
	g := st.graph
	if len(g.own) == 0 || (g.used+n)*mem.SizeOf[mem.Cell]() > len(g.own[len(g.own)-1].Mem) {
		p, err := mem.CreatePages(max(n, chunk)*mem.SizeOf[mem.Cell](), false)
		if !st.check(err) {
			return flagsRef{}
		} else if g.own, g.used = append(g.own, p), 0; !st.check(p.Pin(st.driver, len(p.Mem))) {
			return flagsRef{}
		}
	}
	g.used += n
	return flagsRef{g.own[len(g.own)-1].Name, g.used - n}
}

// flag returns one of the flags that this stream state, or a peer's, has made.
func (st *streamState) flag(r flagsRef, i int) mem.Flag {
	g := st.graph
	p := g.peers[r.pages]
	if own := slices.IndexFunc(g.own, func(p *mem.Pages) bool { return p.Name == r.pages }); own >= 0 {
		p = g.own[own]
	} else if p == nil && st.err == nil {
		var err error
		if p, err = mem.OpenPages(r.pages); err != nil {
			st.check(fmt.Errorf("a peer has destroyed its CUDA graph before this rank had captured the same call: %w", err))
		} else {
			g.peers[r.pages] = p
			st.check(p.Pin(st.driver, len(p.Mem)))
		}
	}
	if st.err != nil {
		return mem.Flag{Cell: new(mem.Cell)}
	}
	return p.Flag(&buffer.As[mem.Cell](p.Mem)[r.first+i])
}

// consume holds the stream until a flag of the graph is raised, and lowers it.
func (st *streamState) consume(f mem.Flag) {
	st.graph.noteWait(f.Cell)
	st.wait(f, raised)
	st.write(f, 0)
}

func (g *graph) noteWait(c *mem.Cell) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.awaited = append(g.awaited, c)
}

func (g *graph) noteMessage(peer int, ready *mem.Cell) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.ready[ready] = peer
}

// stalledBy appends the peers of the messages that a replay has reached and not passed.
func (g *graph) stalledBy(peers []int) []int {
	g.mu.Lock()
	defer g.mu.Unlock()
	for ready, peer := range g.ready {
		if ready.Load() != 0 {
			peers = append(peers, peer)
		}
	}
	return peers
}

// awaitLaterCalls notes that a replay may wait for what this process has yet to queue.
func (g *graph) awaitLaterCalls() {
	if !g.noted {
		g.noted = true
		mem.NoteGraphs(1)
	}
}

func (g *graph) release() {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, c := range g.awaited {
		c.Store(mem.Released)
	}
}

func (g *graph) close() (err error) {
	if g.noted {
		mem.NoteGraphs(-1)
		defer mem.CatchUp()
	}
	for _, p := range g.peers {
		err = errors.Join(err, p.Close())
	}
	for _, p := range g.own {
		err = errors.Join(err, p.Close())
	}
	return err
}

// A capturedCall is the end of a collective in a graph.
type capturedCall struct {
	driver.Capture
	streamState *streamState
}

// followInGraph orders a captured collective after the one before it, if that is on another branch of the graph.
func (st *streamState) followInGraph(before capturedCall) {
	if before.ID == st.graph.capture && before.streamState != st && st.err == nil {
		st.check(st.session.device.graphs.Follow(st.stream.handle, before.Last))
	}
}

// hasGraphs reports whether any stream may run calls of s.
func (s *session) hasGraphs() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(s.streamStates, (*streamState).isCaptured)
}

func (st *streamState) isCaptured() bool { return st.graph != nil }

// inReplay reports whether a graph is in a call, whose waits package mem knows nothing of.
func (s *session) inReplay() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(s.streamStates, func(st *streamState) bool { return st.graph != nil && st.busy() })
}

// dropGraphs frees the stream states of the graphs that are gone.
func (s *session) dropGraphs() {
	var gone []*streamState
	s.mu.Lock()
	s.streamStates = slices.DeleteFunc(s.streamStates, func(st *streamState) bool {
		over := st.graph != nil && st.graph.gone() && !st.graph.isServing()
		if over {
			gone = append(gone, st)
		}
		return over
	})
	s.mu.Unlock()
	for _, st := range gone {
		_ = st.close() // it fails only after a fault, which the next call reports
	}
}

// outlastGraphs keeps the memory of a closed session until no graph can use it.
func (s *session) outlastGraphs() {
	var before uint64
	for moved := time.Now(); s.hasGraphs(); s.dropGraphs() {
		time.Sleep(watchPeriod)
		if passed, busy := s.progress(); !busy || passed != before {
			moved, before = time.Now(), passed
		} else if limit := s.comm.Config().Timeout; limit > 0 && time.Since(moved) > limit {
			s.endProcess(fmt.Sprintf("a CUDA graph has stood still for %v", limit), errors.New("it replays a call of a closed communicator"))
		}
	}
	_ = s.free() // nobody is left to tell
}
