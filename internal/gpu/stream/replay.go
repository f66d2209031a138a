package stream

import (
	"context"
	"slices"
	"sync/atomic"

	"github.com/tutti/tutti/internal/gpu/mem"
)

// A recording is a task of a captured call, which the host does at each replay.
//
// The stream lowers the queue's done flag, and then writes to the stream's asked flag the recording's number and how
// many triggers it has pushed. The host clears that before it declares the last trigger done, which the call waits for.
type recording struct {
	Task
	pushed []Trigger
}

const recordingShift = 32

func (st *State) record(t Task) {
	g := st.graph
	g.mu.Lock()
	g.tasks = append(g.tasks, &recording{Task: t})
	g.mu.Unlock()
	st.Write(st.queue.Done, 0)
	if s := st.session; !s.replaying.Swap(true) {
		s.running.Go(s.serveReplays)
	}
}

func (st *State) pushRecorded(t Trigger) uint64 {
	g := st.graph
	g.mu.Lock()
	number := len(g.tasks) - 1
	r := g.tasks[number]
	r.pushed = append(r.pushed, t)
	g.mu.Unlock()
	st.Write(st.asked, uint64(number<<recordingShift|len(r.pushed)))
	return uint64(len(r.pushed))
}

func (g *graph) isServing() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.serving
}

// serveReplays polls for the graphs that have reached a recording, since nothing else tells the host of a launch.
func (s *Session) serveReplays() {
	var ended atomic.Bool
	for wait := (mem.Poller{}); !IsClosed(s.quit) && !IsClosed(s.Comm.Failed()); wait.Pause() {
		if ended.Swap(false) {
			wait = mem.Poller{}
		}
		s.mu.Lock()
		if !slices.ContainsFunc(s.states, (*State).IsCaptured) {
			s.replaying.Store(false)
			s.mu.Unlock()
			return
		}
		for _, st := range s.states {
			if st.graph == nil || st.asked.Load() == 0 {
				continue
			}
			if r := st.graph.claim(st.asked); r != nil {
				s.running.Go(func() {
					if err := st.replay(r); err != nil {
						s.Explain(err)
					}
					st.graph.mu.Lock()
					defer st.graph.mu.Unlock()
					st.graph.serving = false
					ended.Store(true)
				})
			}
		}
		s.mu.Unlock()
	}
}

// claim returns the recording that the stream asks for, unless one is being served.
func (g *graph) claim(asked mem.Flag) *recording {
	g.mu.Lock()
	defer g.mu.Unlock()
	word := asked.Load()
	if g.serving || word == 0 {
		return nil
	}
	g.serving = true
	return g.tasks[word>>recordingShift]
}

func (st *State) replay(r *recording) error {
	s, ctx := st.session, context.Background()
	for i, t := range r.pushed {
		if err := s.Await(ctx, func() bool { return int(uint32(st.asked.Load())) > i }); err != nil {
			return err
		} else if err := r.Handle(ctx, t); err != nil {
			return err
		}
		if i+1 == len(r.pushed) {
			st.asked.Store(0)
		}
		st.queue.Done.Store(uint64(i + 1))
	}
	return nil
}
