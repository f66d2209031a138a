package comm

import (
	"encoding/json"
	"time"

	"github.com/tutti/tutti/internal/job/status"
	"github.com/tutti/tutti/internal/observe"
	"github.com/tutti/tutti/internal/progress"
)

func (in *instance) openRecorder(world *group) (err error) {
	config := in.job.Config()
	in.recorder, err = observe.Open(observe.Config{
		Trace: config.Trace, Metrics: config.Metrics,
		Job: in.job.ID(), Rank: world.rank, LocalRank: world.localRank, Host: in.job.Member(world.rank).Host,
		Copied:  in.copied,
		Waiting: func() time.Duration { return in.activity().Waited },
	})
	return err
}

// Copied returns how many bytes the processor has copied into and out of the links to other hosts.
func (c *Comm) Copied() uint64 { return c.instance.copied() }

func (in *instance) copied() uint64 {
	in.engine.Lock()
	defer in.engine.Unlock()
	return in.worker.Copied()
}

func (in *instance) flushRecorder() {
	if in.recorder != nil {
		if err := in.recorder.Flush(); err != nil {
			in.log.Warn("tutti: " + err.Error())
		}
	}
}

// recordCollective records the call that is ending.
func (c *Comm) recordCollective(failed bool) {
	sig := c.history.latest().sig
	call := observe.Call{
		Name: sig.name(), Comm: c.id, Number: c.history.calls, Bytes: max(c.bytes, int(sig.count)*sig.typ().Size()),
		Began: c.began, Took: time.Since(c.began), Failed: failed,
	}
	if !sig.has(flagDevice) {
		call.Algorithm = string(c.algorithm())
	}
	c.instance.recorder.Record(call)
}

func (c *Comm) recordExchange(x *exchange, failed bool) {
	c.instance.recorder.Record(observe.Call{Name: x.name(), Comm: c.id, Bytes: x.bytes, Began: x.began, Took: time.Since(x.began), Failed: failed})
}

// activity describes the request that has waited longest. Its ranks count in the job.
func (in *instance) activity() (s status.Activity) {
	in.engine.Lock()
	defer in.engine.Unlock()
	var oldest *progress.Request
	for _, g := range in.groups {
		if g.quiet {
			continue
		}
		s.Calls += g.contexts[0].history.calls
		if r := g.scope.Oldest(); r != nil && (oldest == nil || r.Ticks() > oldest.Ticks()) {
			oldest = r
		}
	}
	if oldest != nil {
		t := oldest.Task().(task)
		s.Call, s.Waited = t.String(), time.Duration(oldest.Ticks())*progress.Tick
		for _, rank := range oldest.Awaited() {
			s.WaitingFor = append(s.WaitingFor, t.communicator().group.members[rank])
		}
	}
	return s
}

// Status answers tutti status.
func (in jobEvents) Status() []byte {
	text, _ := json.Marshal(in.activity()) // it has nothing that could fail
	return text
}
