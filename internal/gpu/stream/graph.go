package stream

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/mem"
	"github.com/tutti/tutti/internal/progress"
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
//   - The stream's finished flag is replaying from the start of a call, and zero from its end. The watchdog turns it to
//     stalled, and so knows by the next tick whether the stream has moved.
type graph struct {
	capture uint64
	gone    func() bool
	shared  bool         // the process has other ranks, which launch their own at any time
	forget  func()       // from mem.NoteGraph, or nil
	own     []*mem.Pages // of flags; the last has some left
	used    int
	peers   map[mem.PagesName]*mem.Pages

	marking sync.Mutex    // held across calls of the driver, which mu never is
	marks   []driver.Mark // after each call that may wait for a later one

	mu      sync.Mutex
	awaited []*mem.Cell
	tasks   []*recording
	serving bool // a goroutine is in one of the tasks
}

// The values of flags in a graph.
const (
	Raised             = 2 // see Nudged
	replaying, stalled = 1, 2
)

// A FlagsRef names some consecutive flags to a peer.
type FlagsRef struct {
	pages mem.PagesName
	first int
}

// Capture returns the capture that s is in, if any.
func (s *Stream) Capture() (driver.Capture, error) {
	capturing, err := s.Device.Driver.Capturing(s.Handle)
	if !capturing || err != nil {
		return driver.Capture{}, err
	} else if s.Device.graphs == nil {
		return driver.Capture{}, ErrCapturing
	}
	c, err := s.Device.graphs.Capture(s.Handle)
	if c.ID == 0 {
		return c, errors.Join(errSpoiltCapture, err)
	}
	return c, nil
}

var errSpoiltCapture = errors.New("the stream's capture into a CUDA graph has failed, or it is the default stream, which cannot be captured")

// NewFlags returns so many flags that are lowered.
func (st *State) NewFlags(n int) FlagsRef {
	const chunk = 256
	g := st.graph
	if len(g.own) == 0 || (g.used+n)*mem.SizeOf[mem.Cell]() > len(g.own[len(g.own)-1].Mem) {
		p, err := mem.CreatePages(max(n, chunk)*mem.SizeOf[mem.Cell](), false)
		if !st.Check(err) {
			return FlagsRef{}
		} else if g.own, g.used = append(g.own, p), 0; !st.Check(p.Pin(st.driver, len(p.Mem))) {
			return FlagsRef{}
		}
	}
	g.used += n
	return FlagsRef{g.own[len(g.own)-1].Name, g.used - n}
}

// Flag returns one of the flags that this stream state, or a peer's, has made.
func (st *State) Flag(r FlagsRef, i int) mem.Flag {
	g := st.graph
	p := g.peers[r.pages]
	if own := slices.IndexFunc(g.own, func(p *mem.Pages) bool { return p.Name == r.pages }); own >= 0 {
		p = g.own[own]
	} else if p == nil && st.err == nil {
		var err error
		if p, err = mem.OpenPages(r.pages); err != nil {
			st.Check(fmt.Errorf("a peer has destroyed its CUDA graph before this rank had captured the same call: %w", err))
		} else {
			g.peers[r.pages] = p
			st.Check(p.Pin(st.driver, len(p.Mem)))
		}
	}
	if st.err != nil {
		return mem.Flag{Cell: new(mem.Cell)}
	}
	return p.Flag(&buffer.As[mem.Cell](p.Mem)[r.first+i])
}

// Consume holds the stream until a flag of the graph is raised, and lowers it.
func (st *State) Consume(f mem.Flag) {
	st.ReleaseLater(f.Cell)
	st.Wait(f, Raised)
	st.Write(f, 0)
}

// ReleaseLater notes a flag of the graph that the stream waits for, and a failure has to raise.
func (st *State) ReleaseLater(c *mem.Cell) {
	g := st.graph
	g.mu.Lock()
	defer g.mu.Unlock()
	g.awaited = append(g.awaited, c)
}

// AwaitLaterCalls notes that a replay of the call may wait for what this process has yet to queue.
func (st *State) AwaitLaterCalls() { st.awaitsLater = true }

// markLaunches ends such a call.
func (st *State) markLaunches() {
	g := st.graph
	m, err := st.session.Device.graphs.NewMark()
	if !st.Check(err) {
		return
	}
	st.Check(m.Record(st.Stream.Handle))
	g.marking.Lock()
	g.marks = append(g.marks, m)
	g.marking.Unlock()
	if g.forget == nil {
		g.forget = mem.NoteGraph(g)
	}
}

// launched reports whether a launch has yet to pass the last of those calls. It asks the driver.
func (g *graph) launched() bool {
	g.marking.Lock()
	defer g.marking.Unlock()
	return len(g.marks) > 0 && g.marks[len(g.marks)-1].Pending()
}

// MayRun is part of mem.Graph.
func (g *graph) MayRun() bool { return g.shared || g.launched() }

func (g *graph) release() {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, c := range g.awaited {
		c.Store(mem.Released)
	}
}

func (g *graph) close() (err error) {
	if g.forget != nil {
		g.forget()
		defer mem.CatchUp(false)
	}
	g.marking.Lock()
	for _, m := range g.marks {
		err = errors.Join(err, m.Close())
	}
	g.marks = nil
	g.marking.Unlock()
	for _, p := range g.peers {
		err = errors.Join(err, p.Close())
	}
	for _, p := range g.own {
		err = errors.Join(err, p.Close())
	}
	return err
}

// hasGraphs reports whether any stream may run calls of s.
func (s *Session) hasGraphs() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(s.states, (*State).IsCaptured)
}

// IsCaptured reports whether the calls go into a graph.
func (st *State) IsCaptured() bool { return st.graph != nil }

// inReplay reports whether a graph is in a call, whose waits package mem knows nothing of.
func (s *Session) inReplay() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(s.states, func(st *State) bool { return st.graph != nil && st.busy() })
}

// hasLaunched reports whether a graph of s has been launched, and has yet to pass a call that is marked.
func (s *Session) hasLaunched() bool {
	s.mu.Lock()
	states := slices.Clone(s.states)
	s.mu.Unlock()
	return slices.ContainsFunc(states, func(st *State) bool { return st.graph != nil && st.graph.launched() })
}

// dropGraphs frees the stream states of the graphs that are gone.
func (s *Session) dropGraphs() {
	var gone []*State
	s.mu.Lock()
	s.states = slices.DeleteFunc(s.states, func(st *State) bool {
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

// outlastGraphs waits until no graph can use the memory of a closed session.
func (s *Session) outlastGraphs() {
	var before uint64
	for moved := time.Now(); s.hasGraphs(); s.dropGraphs() {
		time.Sleep(progress.Tick)
		if passed, busy := s.progress(); !busy || passed != before {
			moved, before = time.Now(), passed
		} else if limit := s.Comm.Config().Timeout; limit > 0 && time.Since(moved) > limit {
			s.endProcess(fmt.Sprintf("a CUDA graph has stood still for %v", limit), errors.New("it replays a call of a closed communicator"))
		}
	}
}
