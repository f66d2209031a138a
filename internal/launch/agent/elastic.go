package agent

import (
	"encoding/gob"
	"fmt"
	"maps"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/job/status"
)

// The messages of an elastic job. Its agent decides nothing: it starts, kills and reports as it is told, and stays
// until Shutdown, or until it has been asked to end and its ranks have.
type (
	// Hold sets a port aside, before Start. With 0, the agent chooses one.
	Hold struct{ Port int }

	// Held answers it.
	Held struct {
		Port  int
		Error string // why it cannot be had
	}

	// Spawn starts another process for a rank that has ended.
	Spawn struct {
		Rank
		Local int // its index in Start.Ranks, which gives it its cores
	}

	// Kill kills a rank's process, and its process group.
	Kill struct{ Rank, Restart int }

	// Poll asks for a Report.
	Poll struct{}

	// Report says what the host's ranks know of their job.
	Report struct {
		Ranks []MemberState
		View  *View // the best of its members', if it has any
	}
)

func init() {
	for _, message := range []any{Hold{}, Held{}, Spawn{}, Kill{}, Poll{}, Report{}} {
		gob.Register(message)
	}
}

// MemberState is the place of a rank's process in the job.
type MemberState struct {
	Rank, Restart int
	Pid           int // of the process that has called Join, which may descend from the one that was started
	State         State
	Epoch         int // of a Member
}

// State says whether a process is in the job. Of several that it has at once, the highest counts.
type State uint8

const (
	Absent  State = iota // it has yet to call Join, or has left
	Apart                // it is leaving, or knows that it is excluded
	Joining              // it waits in Join
	Silent               // it gives no answer
	Member
)

// A View is one member's list of the job's ranks.
type View status.Job

// Beats reports whether v is to be believed over other: it is of a later epoch, or of the side of a partition that
// Shrink lets go on. Either may be nil.
func (v *View) Beats(other *View) bool {
	switch {
	case v == nil || other == nil:
		return v != nil
	case v.Epoch != other.Epoch:
		return v.Epoch > other.Epoch
	case v.Members != other.Members:
		return v.Members > other.Members
	}
	lives := func(r status.Rank) bool { return r.Gone == "" }
	return slices.IndexFunc(v.Ranks, lives) < slices.IndexFunc(other.Ranks, lives)
}

// respawn carries out a Spawn. A process that cannot start is reported as one that has failed.
func (t *processTree) respawn(order Spawn) {
	if t.stopping.Load() || t.killed.Load() {
		return
	}
	t.bind(order.Local)
	defer t.unbind()
	if err := t.start(order.Rank); err != nil {
		t.conn.Send(Exit{Rank: order.Rank.Rank, Restart: order.Restart, Status: failureOf(err).Status, Error: err.Error()})
	} else if t.stopping.Load() || t.killed.Load() { // it has missed the signal
		t.killRank(Kill{order.Rank.Rank, order.Restart})
	}
}

// killRank carries out a Kill.
func (t *processTree) killRank(order Kill) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for pid, c := range t.running {
		if c.rank == order.Rank && c.restart == order.Restart {
			t.killGroup(pid, c)
		}
	}
}

// killGroup kills all that belongs to a rank, and forgets its process group. The caller holds mu.
func (t *processTree) killGroup(pid int, c *child) {
	if t.signalGroup(pid, unix.SIGKILL); c.joiner != nil {
		_ = c.joiner.Kill() // a wrapper such as timeout(1) gives it a group of its own
	}
	delete(t.ranks, pid)
	t.gone.Delete(pid)
}

// report answers a Poll.
func (t *processTree) report() {
	t.mu.Lock()
	children := maps.Clone(t.running)
	t.mu.Unlock()

	states, owners := map[int]*MemberState{}, map[int]int{}
	for pid, c := range children {
		states[pid] = &MemberState{Rank: c.rank, Restart: c.restart}
	}
	var report Report
	for _, answer := range status.Poll(func(pid int) bool {
		owner := pid
		for owner > 1 && children[owner] == nil {
			owner = describeProcess(fmt.Sprint(owner)).parent
		}
		owners[pid] = owner
		return children[owner] != nil
	}) {
		s, state := states[owners[answer.Pid]], stateOf(answer)
		if state > s.State || state == s.State && answer.Job.Epoch > s.Epoch {
			s.Pid, s.State, s.Epoch = answer.Pid, state, answer.Job.Epoch
		}
		if view := View(answer.Job); state == Member && view.Beats(report.View) {
			report.View = &view
		}
	}

	t.mu.Lock()
	for pid, s := range states {
		c := children[pid]
		if s.Pid != 0 && s.Pid != pid && (c.joiner == nil || c.joiner.Pid != s.Pid) {
			c.joiner, _ = os.FindProcess(s.Pid) // which stays this process, even when its id is used again
		}
		if s.Pid = pid; c.joiner != nil {
			s.Pid = c.joiner.Pid
		}
		report.Ranks = append(report.Ranks, *s)
	}
	t.mu.Unlock()
	t.conn.Send(report)
}

func stateOf(answer status.Answer) State {
	switch {
	case answer.Silent:
		return Silent
	case answer.Job.Joining:
		return Joining
	case len(answer.Job.Ranks) == 0: // some other job of the same process
		return Absent
	case answer.Job.Apart:
		return Apart
	}
	return Member
}
