package gpu

import (
	"context"
	"slices"
	"sync/atomic"
)

// A recording is a task of a captured call, which the host does at each replay.
//
// The stream lowers the queue's done flag, and then writes to the lane's asked flag the recording's number and how
// many triggers it has pushed. The host clears that before it declares the last trigger done, which the call waits for.
type recording struct {
	task
	pushed []trigger
}

const recordingShift = 32

func (l *lane) record(t task) {
	g := l.graph
	g.mu.Lock()
	g.tasks = append(g.tasks, &recording{task: t})
	g.mu.Unlock()
	l.write(l.queue.done, 0)
	if s := l.session; !s.replaying.Swap(true) {
		s.running.Go(s.serveReplays)
	}
}

func (l *lane) pushRecorded(t trigger) uint64 {
	g := l.graph
	g.mu.Lock()
	number := len(g.tasks) - 1
	r := g.tasks[number]
	r.pushed = append(r.pushed, t)
	g.mu.Unlock()
	l.write(l.asked, uint64(number<<recordingShift|len(r.pushed)))
	return uint64(len(r.pushed))
}

func (g *graph) isServing() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.serving
}

// serveReplays polls for the graphs that have reached a recording, since nothing else tells the host of a launch.
func (s *session) serveReplays() {
	var ended atomic.Bool
	for wait := (poller{}); !isClosed(s.quit) && !isClosed(s.comm.Failed()); wait.pause() {
		if ended.Swap(false) {
			wait = poller{}
		}
		s.mu.Lock()
		if !slices.ContainsFunc(s.lanes, (*lane).isCaptured) {
			s.replaying.Store(false)
			s.mu.Unlock()
			return
		}
		for _, l := range s.lanes {
			if l.graph == nil || l.asked.Load() == 0 {
				continue
			}
			if r := l.graph.claim(l.asked); r != nil {
				s.running.Go(func() {
					if err := l.replay(r); err != nil {
						s.explain(err)
					}
					l.graph.mu.Lock()
					defer l.graph.mu.Unlock()
					l.graph.serving = false
					ended.Store(true)
				})
			}
		}
		s.mu.Unlock()
	}
}

// claim returns the recording that the stream asks for, unless one is being served.
func (g *graph) claim(asked flag) *recording {
	g.mu.Lock()
	defer g.mu.Unlock()
	word := asked.Load()
	if g.serving || word == 0 {
		return nil
	}
	g.serving = true
	return g.tasks[word>>recordingShift]
}

func (l *lane) replay(r *recording) error {
	s, ctx := l.session, context.Background()
	if r.collective { // the signatures then find graphs that ranks launch in different orders
		s.replayTurn.Lock()
		defer s.replayTurn.Unlock()
	}
	for i, t := range r.pushed {
		if err := s.await(ctx, func() bool { return int(uint32(l.asked.Load())) > i }); err != nil {
			return err
		} else if err := r.handle(ctx, t); err != nil {
			return err
		}
		if i+1 == len(r.pushed) {
			l.asked.Store(0)
		}
		l.queue.done.Store(uint64(i + 1))
	}
	return nil
}
