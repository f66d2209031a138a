// Package status finds a user's running jobs on this host, asks what their ranks are doing, and shows
// which of them holds the others up.
package status

import (
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"
)

// Timeout is how long a rank has to answer.
const Timeout = time.Second

// noticeable is the shortest wait that makes a straggler. In a busy job somebody always waits a little.
const noticeable = 100 * time.Millisecond

// A Job is what one of its ranks says about it.
type Job struct {
	ID      string `json:"job"`
	Program string `json:"program"`
	Size    int    `json:"size"`
	Joining bool   `json:"joining,omitempty"` // then Ranks has only those of this host
	Apart   bool   `json:"apart,omitempty"`   // the rank that spoke is no longer in touch with the others
	Census
	Ranks []Rank `json:"ranks"` // of the latest epoch
}

// A Census counts who has come and gone.
type Census struct {
	Epoch   int `json:"epoch"`   // how often the job has grown
	Members int `json:"members"` // those that live
	Joins   int `json:"joins"`   // newcomers that were admitted
	Losses  int `json:"losses"`  // members that have died, been excluded or left
}

// A Rank is one row of the status.
type Rank struct {
	Rank  int      `json:"rank"`
	ID    int      `json:"id"` // outlasts the rank
	Host  string   `json:"host"`
	Pid   int      `json:"pid"`
	Addrs []string `json:"addrs,omitempty"` // of its host, in a job that uses the network
	Activity
	Gone      string `json:"gone,omitempty"`   // why
	Silent    bool   `json:"silent,omitempty"` // it gave no answer
	Straggler bool   `json:"straggler"`
	Note      string `json:"note,omitempty"`
}

// An Activity is what the engine of a rank says.
type Activity struct {
	Call       string        `json:"call"`  // empty between calls
	Calls      uint64        `json:"calls"` // how many it has begun
	Waited     time.Duration `json:"waited_ns"`
	WaitingFor []int         `json:"waiting_for,omitempty"`
}

// markStragglers marks the ranks that give no answer, and those that are in no call although others wait
// for them, or in a call that they have not reached. A rank that waits is only passing a delay on.
func (j *Job) markStragglers() {
	awaited := map[int]bool{}
	var reached uint64
	for _, r := range j.Ranks {
		if r.Call != "" && r.Waited >= noticeable {
			reached = max(reached, r.Calls)
			for _, rank := range r.WaitingFor {
				awaited[rank] = true
			}
		}
	}
	for i, r := range j.Ranks {
		j.Ranks[i].Straggler = r.Silent || r.Gone == "" && r.Call == "" && (awaited[r.Rank] || r.Calls < reached)
	}
}

// Print writes j as a table.
func (j *Job) Print(w io.Writer) error {
	table := new(strings.Builder)
	columns := tabwriter.NewWriter(table, 0, 0, 2, ' ', 0)
	fmt.Fprintf(columns, "job %s: %s, %d ranks", j.ID, j.Program, j.Size)
	if j.Joins+j.Losses > 0 {
		fmt.Fprintf(columns, "; %d live, %d lost, %d joined", j.Members, j.Losses, j.Joins)
	}
	fmt.Fprintln(columns)
	fmt.Fprintln(columns, "rank\thost\tpid\tcall\twaited\t")
	for _, r := range j.Ranks {
		call, waited := r.describe()
		fmt.Fprintf(columns, "%d\t%s\t%d\t%s\t%s\t%s\n", r.Rank, r.Host, r.Pid, call, waited, r.remark())
	}
	columns.Flush()
	for line := range strings.Lines(table.String()) {
		if _, err := fmt.Fprintln(w, strings.TrimRight(line, " \n")); err != nil {
			return err
		}
	}
	return nil
}

func (r Rank) describe() (call, waited string) {
	switch {
	case r.Gone != "" || r.Silent:
		return "-", "-"
	case r.Call == "":
		return fmt.Sprintf("none, after #%d", r.Calls), "-"
	case r.Waited < time.Second:
		return r.Call, r.Waited.Round(time.Millisecond).String()
	}
	return r.Call, r.Waited.Round(100 * time.Millisecond).String()
}

func (r Rank) remark() string {
	switch {
	case r.Gone != "":
		return r.Gone
	case r.Silent:
		return "<- straggler: no answer; it is stopped or cut off"
	case r.Straggler:
		return "<- straggler"
	case len(r.WaitingFor) > 0 && r.Call != "":
		const most = 8
		text := strings.Trim(fmt.Sprint(r.WaitingFor[:min(len(r.WaitingFor), most)]), "[]")
		if len(r.WaitingFor) > most {
			text += " ..."
		}
		return "waits for " + text
	}
	return r.Note
}
