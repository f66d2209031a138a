package engine

import (
	"encoding/json"
	"time"

	"github.com/tutti/tutti/internal/job/status"
	"github.com/tutti/tutti/internal/observe"
)

func (e *Engine) openRecorder(world *group) (err error) {
	config := e.job.Config()
	e.recorder, err = observe.Open(observe.Config{
		Trace: config.Trace, Metrics: config.Metrics,
		Rank: world.rank, LocalRank: world.localRank, Host: e.job.Member(world.rank).Host,
		Waiting: func() time.Duration { return e.activity().Waited },
	})
	return err
}

// recordCollective records the call that is ending.
func (c *Comm) recordCollective(failed bool) {
	sig := c.history.latest().sig
	call := observe.Call{
		Name: sig.name(), Comm: c.id, Number: c.history.calls, Bytes: max(c.bytes, int(sig.count)*sig.typ.Size()),
		Began: c.began, Took: time.Since(c.began), Failed: failed,
	}
	if sig.flags&flagDevice == 0 {
		call.Algorithm = string(c.algorithm)
	}
	c.engine.recorder.Record(call)
}

func (c *Comm) recordExchange(recvs, sends []Message, began time.Time, failed bool) {
	call := observe.Call{Name: "Exchange", Comm: c.id, Began: began, Took: time.Since(began), Failed: failed}
	if len(recvs)+len(sends) == 1 {
		call.Name = [2]string{"Send", "Recv"}[len(recvs)]
	}
	for _, list := range [2][]Message{recvs, sends} {
		for _, m := range list {
			call.Bytes += m.Buf.Size()
		}
	}
	c.engine.recorder.Record(call)
}

// activity describes the request that has waited longest. Its ranks count in the job.
func (e *Engine) activity() (s status.Activity) {
	e.lock()
	defer e.unlock()
	var oldest *request
	for _, r := range e.requests {
		if !r.comm.group.quiet && (oldest == nil || r.ticks > oldest.ticks) {
			oldest = r
		}
	}
	for _, g := range e.groups {
		if !g.quiet {
			s.Calls += g.lanes[0].history.calls
		}
	}
	if oldest != nil {
		s.Call, s.Waited = oldest.describe(), time.Duration(oldest.ticks)*tick
		for _, rank := range oldest.awaited() {
			s.WaitingFor = append(s.WaitingFor, oldest.comm.group.members[rank])
		}
	}
	return s
}

// Status answers tutti status.
func (e handler) Status() []byte {
	text, _ := json.Marshal(e.activity()) // it has nothing that could fail
	return text
}
