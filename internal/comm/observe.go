package comm

import (
	"encoding/json"
	"slices"
	"sync"
	"time"

	"github.com/tutti/tutti/internal/job/status"
	"github.com/tutti/tutti/internal/observe"
	"github.com/tutti/tutti/internal/progress"
)

// A recorder serves a member in all its epochs, of which two overlap while the job grows.
type recorder struct {
	*observe.Recorder
	flushing sync.Mutex

	mu        sync.Mutex
	instances []*instance // the oldest first
	copied    uint64      // by those that have ended
}

func (in *instance) openRecorder(world *group, earlier *recorder) (err error) {
	if earlier != nil {
		earlier.mu.Lock()
		defer earlier.mu.Unlock()
		in.recorder, earlier.instances = earlier, append(earlier.instances, in)
		return nil
	}
	config, me, r := in.job.Config(), in.job.Member(world.rank), &recorder{instances: []*instance{in}}
	r.Recorder, err = observe.Open(observe.Config{
		Trace: config.Trace, Metrics: config.Metrics,
		Job: in.job.ID(), Rank: me.ID, LocalRank: world.localRank, Newcomer: in.job.Census().Epoch > 0, Host: me.Host, Gauges: r.gauges,
	})
	if r.Recorder != nil {
		in.recorder = r
	}
	return err
}

func (r *recorder) gauges() (g observe.Gauges) {
	r.mu.Lock()
	defer r.mu.Unlock()
	g.Copied = r.copied
	for _, in := range r.instances {
		census := in.job.Census()
		g.Waiting, g.Copied = max(g.Waiting, in.activity().Waited), g.Copied+in.copied()
		g.Members, g.Joins, g.Losses = census.Members, census.Joins, census.Losses
	}
	return g
}

// release ends an instance's use of r, which closes with the last.
func (r *recorder) release(in *instance) error {
	r.mu.Lock()
	r.instances, r.copied = slices.DeleteFunc(r.instances, func(other *instance) bool { return other == in }), r.copied+in.copied()
	last := len(r.instances) == 0
	if r.mu.Unlock(); last {
		return r.Close()
	}
	return nil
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
		in.recorder.flushing.Lock()
		defer in.recorder.flushing.Unlock()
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
