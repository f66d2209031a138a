package launch

import (
	"maps"
	"slices"
	"time"

	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/job/address"
	"github.com/tutti/tutti/internal/job/status"
	"github.com/tutti/tutti/internal/launch/agent"
)

// A host is asked for a report every pollTime while something is about to change, and otherwise every idlePollTime.
const (
	pollTime     = 50 * time.Millisecond
	idlePollTime = 500 * time.Millisecond
)

// membership is what a replacer has learnt from its ranks about who is in the job. Other launchers may have members
// too, but it sees those only for as long as it has one of its own.
type membership struct {
	formed      bool // one of this launcher's ranks has been a member
	view        *agent.View
	rows        map[identity]status.Rank // of view
	ended       map[identity]bool        // this launcher's processes that a view may yet list: whether they ended well
	added       int                      // how many members of other launchers the user was last told of
	shared      bool                     // it has had any
	unreachable bool                     // the other launchers' members in view do not answer
}

// identity names a process as a view does.
type identity struct {
	host string
	pid  int
}

func (s *slot) identity() identity { return identity{s.host.ready.Host, s.Pid} }

// poll asks the hosts for the reports that are due. Each has at most one question to answer.
func (e *replacer) poll() {
	for _, h := range e.hosts {
		interval := idlePollTime
		if !e.noMembers.IsZero() || slices.ContainsFunc(h.slots, func(s *slot) bool { return !s.rank.ended && s.admitted.IsZero() }) {
			interval = pollTime / 2 // less than the ticks', which are not exact
		}
		if !h.down && !h.polled && (h.stale || time.Since(h.polledAt) >= interval) {
			h.polled, h.stale, h.polledAt = true, false, time.Now()
			h.conn.Send(agent.Poll{})
		}
	}
}

// note takes a host's report in.
func (e *replacer) note(h *host, report agent.Report) {
	h.polled, h.view = false, report.View
	for _, state := range report.Ranks {
		if s := h.slots[slices.Index(h.ranks, state.Rank)]; state.Restart == s.restarts {
			if state.State != agent.Member {
				state.Epoch = s.Epoch
			}
			if s.MemberState, s.seen = state, h.polledAt; s.rank.ended {
				e.ended[s.identity()] = s.due.IsZero() && s.loss == nil
			}
		}
	}
	e.chooseView()
	if e.view != nil && !e.formed {
		e.form()
	}
	for _, s := range h.slots {
		if _, listed := e.rows[s.identity()]; !s.rank.ended && s.admitted.IsZero() && (listed || s.State == agent.Member) {
			s.admitted, s.loss, e.finishedAt = time.Now(), nil, time.Time{}
			if listed {
				s.Epoch = e.view.Epoch
			}
			if s.restarts > 0 || e.joins() {
				e.console.say("rank %d (host %s, pid %d) has joined the job", s.number, h.host.Name, s.Pid)
			}
		}
	}
	if !slices.ContainsFunc(e.slots, func(s *slot) bool { return s.rank.ended || s.admitted.IsZero() }) {
		e.latest = nil
	}
	e.announceOthers()
}

// announceOthers says when other launchers have added ranks, or lost them.
func (e *replacer) announceOthers() {
	// Until each of this launcher's processes has spoken as a member, it could be taken for another's.
	unknown := slices.ContainsFunc(e.slots, func(s *slot) bool { return !s.rank.ended && s.State != agent.Member })
	if added := len(e.otherMembers()); added != e.added && e.founds() && !unknown && e.finishedAt.IsZero() {
		e.added, e.shared = added, true
		e.console.say("the job has %d members, %d of them started elsewhere", e.view.Members, added)
	}
}

// chooseView believes the best of the hosts' views, unless it has known a later epoch.
func (e *replacer) chooseView() {
	var best *agent.View
	for _, h := range e.hosts {
		if h.view.Beats(best) {
			best = h.view
		}
	}
	if best == nil || best == e.view || e.view != nil && best.Epoch < e.view.Epoch {
		return
	}
	grown := e.view != nil && best.Epoch > e.view.Epoch
	e.view, e.rows, e.unreachable = best, map[identity]status.Rank{}, false
	for _, row := range best.Ranks {
		e.rows[identity{row.Host, row.Pid}] = row
	}
	if grown {
		maps.DeleteFunc(e.ended, func(id identity, _ bool) bool { _, listed := e.rows[id]; return !listed })
	}
}

// form notes that the job has formed.
func (e *replacer) form() {
	if e.formed = true; e.founds() {
		e.console.say("%s", e.joinHint(e.hosts[0].meeting))
	}
	for _, s := range e.slots {
		if e.founds() && s.restarts == 0 && !s.rank.ended { // it could not have without them
			s.admitted = time.Now()
		} else if !e.joins() && s.rank.ended && !s.due.IsZero() {
			e.console.say("%s; starting it again", s.loss.what)
		}
	}
}

// noteExit notes that a slot's process has ended.
func (e *replacer) noteExit(s *slot, well bool) {
	s.rank.ended, s.frozen, e.ended[s.identity()] = true, false, well
	s.host.stale = true
}

// member reports whether a slot's process is in the job. One that goes from an epoch to the next may seem to be joining.
func (s *slot) member() bool {
	return !s.rank.ended && !s.killed && !s.admitted.IsZero() && (s.State >= agent.Joining || s.seen.IsZero())
}

// members counts this launcher's.
func (e *replacer) members() (n int) {
	for _, s := range e.slots {
		if s.member() {
			n++
		}
	}
	return n
}

// others returns the rows of the view that are not this launcher's.
func (e *replacer) others() []status.Rank {
	rows := maps.Clone(e.rows)
	for _, s := range e.slots {
		delete(rows, s.identity())
	}
	for id := range e.ended {
		delete(rows, id)
	}
	return slices.Collect(maps.Values(rows))
}

func (e *replacer) otherMembers() []status.Rank {
	return slices.DeleteFunc(e.others(), func(row status.Rank) bool { return !lives(row) })
}

func lives(row status.Rank) bool { return row.Gone == "" }

// hasLeft reports whether a rank has closed its communicators, as all do when their work is done.
func hasLeft(row status.Rank) bool { return row.Gone == job.ErrLeft.Error() }

// open reports whether the job has a member to admit a newcomer, as far as can be known.
func (e *replacer) open() bool {
	return e.members() > 0 || e.finishedAt.IsZero() && !e.unreachable && len(e.otherMembers()) > 0
}

// count returns how many ranks the job has not lost. It includes those that have left it but are still at work, since one
// member may take long over the end of a job.
func (e *replacer) count() (n int) {
	for _, row := range e.others() {
		if lives(row) || hasLeft(row) {
			n++
		}
	}
	for _, s := range e.slots {
		row, listed := e.rows[s.identity()]
		if !s.rank.ended && !s.killed && (listed && (lives(row) || s.State <= agent.Apart) || !listed && s.member() && s.Epoch >= e.view.Epoch) {
			n++
		}
	}
	return n
}

// exclusion says why the job goes on without a slot's process, if it does, and whether it has grown since.
func (e *replacer) exclusion(s *slot) (why string, overtaken bool) {
	switch row, listed := e.rows[s.identity()]; {
	case s.admitted.IsZero() || s.seen.IsZero():
	case !listed && e.view.Epoch > s.Epoch:
		return "is no longer in the job", true
	case listed && !lives(row) && !hasLeft(row) && s.State != agent.Absent:
		return "was excluded by the others (" + row.Gone + ")", false
	}
	return "", false
}

// contacts returns the TUTTI_JOIN of a process on the given host. Those who are members now may be gone when it calls
// Join, so it names as many hosts as fit, each with its best address first.
func (e *replacer) contacts(home *host) string {
	var likely, rest [][]string
	for _, h := range e.hosts {
		addresses := h.ready.Endpoint.Addresses
		if loopback := len(addresses) - 1; h == home {
			addresses = addresses[loopback:]
		} else {
			addresses = addresses[:max(loopback, 1)]
		}
		if slices.ContainsFunc(h.slots, (*slot).member) {
			likely = append(likely, addresses)
		} else if !h.down {
			rest = append(rest, addresses)
		}
	}
	for _, row := range e.otherMembers() {
		likely = append(likely, append(slices.Clip(row.Addrs), row.Host))
	}
	if !e.founds() {
		rest = append(rest, home.meeting.hosts())
	}
	var hosts []string
	for i := range address.MaxHosts {
		for _, addresses := range slices.Concat(likely, rest) {
			if i < len(addresses) {
				hosts = append(hosts, addresses[i])
			}
		}
	}
	return address.JoinList(hosts, home.meeting.port)
}
