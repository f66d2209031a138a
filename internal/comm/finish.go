package comm

import "github.com/tutti/tutti/internal/job"

// A finish is the wait of an elastic job's members for each other in Close. Such a job has no fixed set of processes
// whose ends a scheduler could count. So the first that ends well has to mean that all are done.
type finish struct {
	closing map[int]bool // by rank in the job
	changed chan struct{}
}

func (f *finish) wake() {
	select {
	case f.changed <- struct{}{}:
	default:
	}
}

func (g *group) noteFinished(jobRank int) {
	if g.finish.closing == nil {
		g.finish.closing = map[int]bool{}
	}
	g.finish.closing[jobRank] = true
	g.finish.wake()
}

// finishTogether waits until all members are closing g, or g fails, as it does if one of them makes another call. It
// gives the lock up meanwhile.
func (g *group) finishTogether() {
	in := g.instance
	if g.err() != nil {
		return
	}
	g.finish.changed = make(chan struct{}, 1)
	g.noteFinished(in.job.Rank())
	in.job.Broadcast(control{Comm: g.id, Finished: true}.encode())
	for _, member := range g.members {
		for !g.finish.closing[member] && in.gone[member] != job.ErrLeft {
			if g.need(member); g.err() != nil {
				return
			}
			in.engine.Unlock()
			select {
			case <-g.finish.changed:
			case <-g.failed:
			}
			in.engine.Lock()
		}
	}
}
