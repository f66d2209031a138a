package job

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"time"

	"github.com/tutti/tutti/internal/job/status"
	"github.com/tutti/tutti/internal/job/wire"
)

// A Reporter is a Handler that can say what its rank is doing.
type Reporter interface {
	// Status returns a status.Activity as JSON.
	Status() []byte
}

// A status query asks all ranks what they are doing. It is broadcast, and each answer retraces the
// way by which the query first came. So it opens no connection, and passes by a frozen rank.
type statusQueries struct {
	statusServer *status.Server
	joinStart    time.Time
	joinAwaits   func() string

	asked   map[int]query  // by the rank that asked: its latest
	answers map[int][]byte // to this rank's query, by rank; nil between queries
}

type query struct {
	number uint64
	via    int // the rank that passed it on
}

// serveStatus lets the user's `tutti status` find this rank. The job works without it.
func (j *Job) serveStatus() {
	if !abstractSockets {
		return
	}
	j.joinStart = time.Now()
	var err error
	if j.statusServer, err = status.Open(j.report); err != nil {
		j.cfg.Log.Info("tutti: tutti status will not find this rank", "rank", j.Rank(), "cause", err)
	}
}

// report describes the job and, if asked for all or still in Join, its ranks.
func (j *Job) report(all bool) status.Job {
	j.mu.Lock()
	defer j.mu.Unlock()
	report := status.Job{Program: os.Args[0], Size: j.Size()}
	if j.handler == nil || j.entries == nil {
		own := status.Rank{Rank: j.Rank(), Host: hostname(), Pid: os.Getpid()}
		own.Call, own.Waited = "Join", time.Since(j.joinStart)
		if j.joinAwaits != nil {
			own.Note = "waits for " + j.joinAwaits()
		}
		report.ID, report.Joining, report.Ranks = fmt.Sprintf("%x", j.key.Derive("status")[:4]), true, []status.Rank{own}
		return report
	}
	report.ID, report.Apart, report.Census = fmt.Sprintf("%x", j.epoch.job[:4]), !j.active(), j.census()
	if all {
		report.Ranks = j.queryStatus()
	} else if j.cfg.Elastic > 0 {
		report.Ranks = j.listRanks()
	}
	return report
}

// listRanks returns what this rank knows of all, without asking.
func (j *Job) listRanks() []status.Rank {
	ranks := make([]status.Rank, j.Size())
	for rank, s := range j.entries {
		ranks[rank] = status.Rank{Rank: rank, ID: s.ID, Host: s.Host, Pid: s.Pid}
		for _, a := range s.addrs {
			ranks[rank].Addrs = append(ranks[rank].Addrs, a.Addr().String())
		}
		if j.states[rank] != nil {
			ranks[rank].Gone = j.states[rank].cause().Error()
		} else if rank == j.Rank() && j.excluded != nil {
			ranks[rank].Gone = "was excluded by the others"
		}
	}
	return ranks
}

func (j *Job) queryStatus() []status.Rank {
	j.await(j.ctx, func() bool { return j.answers == nil })
	j.answers = map[int][]byte{}
	defer func() { j.answers = nil; j.signal() }()
	j.forwardQuery(j.Rank(), query{j.asked[j.Rank()].number + 1, j.Rank()})
	ctx, cancel := context.WithTimeout(j.ctx, status.Timeout)
	defer cancel()
	accounted := 0 // all ranks below it have answered or are gone
	j.await(ctx, func() bool {
		for ; accounted < j.Size(); accounted++ {
			if _, ok := j.answers[accounted]; !ok && j.states[accounted] == nil {
				return false
			}
		}
		return true
	})

	ranks := j.listRanks()
	for rank := range ranks {
		r := &ranks[rank]
		answer, ok := j.answers[rank]
		if r.Silent = r.Gone == "" && !ok; r.Gone == "" && len(answer) > 0 && json.Unmarshal(answer, &r.Activity) != nil {
			r.Note = "gave an answer that cannot be read"
		}
	}
	return ranks
}

// forwardQuery passes origin's query on, and answers it.
func (j *Job) forwardQuery(origin int, q query) {
	j.asked[origin] = q
	frame := wire.Message{msgStatusQuery}.Int(origin).Uint64(q.number)
	j.eachLink(func(p *peer, l *link) {
		if p.rank != q.via {
			l.Send(frame)
		}
	})
	reporter, _ := j.handler.(Reporter)
	j.spawn(func() {
		var answer []byte
		if reporter != nil {
			answer = reporter.Status()
		}
		j.mu.Lock()
		defer j.mu.Unlock()
		j.forwardReply(origin, q.number, j.Rank(), answer[:min(len(answer), MaxMessage)])
	})
}

func (j *Job) forwardReply(origin int, number uint64, from int, answer []byte) {
	switch q, ok := j.asked[origin]; {
	case !ok || q.number != number:
	case origin != j.Rank():
		j.send(q.via, wire.Message{msgStatusReply}.Int(origin).Uint64(number).Int(from).Bytes(answer))
	case j.answers != nil:
		j.answers[from] = answer
		j.signal()
	}
}

func (j *Job) receiveStatusQuery(from *peer, msg []byte) error {
	r := wire.NewReader(msg[1:])
	origin, number := r.Int(j.Size()-1), r.Uint64()
	if r.End() == nil && number > j.asked[origin].number {
		j.forwardQuery(origin, query{number, from.rank})
	}
	return r.Err()
}

func (j *Job) receiveStatusReply(msg []byte) error {
	r := wire.NewReader(msg[1:])
	origin, number, from, answer := r.Int(j.Size()-1), r.Uint64(), r.Int(j.Size()-1), r.Bytes(MaxMessage)
	if r.End() == nil {
		j.forwardReply(origin, number, from, answer)
	}
	return r.Err()
}
