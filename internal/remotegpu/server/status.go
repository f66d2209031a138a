package server

import (
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
)

// Status describes a server. It is at most a quarter of a second old.
type Status struct {
	GPUs    []string `json:"gpus"`
	MaxJobs int      `json:"max_jobs"`
	Quota   int      `json:"quota_bytes"` // 0 is no limit
	Jobs    []Job    `json:"jobs"`
}

// A Job is the clients of one worker.
type Job struct {
	Number  int      `json:"job"`
	Pid     int      `json:"worker_pid"`
	Program string   `json:"program"` // as its first client says
	Hosts   []string `json:"hosts"`   // as its clients say; the first few
	Seconds int      `json:"seconds"`
	Usage
}

// Usage is what a job holds, and has done.
type Usage struct {
	Clients  int    `json:"clients"`
	Memory   int    `json:"memory_bytes"`
	Kernels  uint64 `json:"kernels"`      // the program's own
	Passes   uint64 `json:"fused_passes"` // collectives and messages that stayed on the server
	Received uint64 `json:"received_bytes"`
	Sent     uint64 `json:"sent_bytes"`
	Fault    string `json:"fault,omitempty"`
}

// Print writes s for people. What clients have said of themselves is quoted unless it is plain.
func (s *Status) Print(out io.Writer) error {
	mib := func(bytes uint64) string { return fmt.Sprintf("%.1f MiB", float64(bytes)/(1<<20)) }
	w, quota := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0), "no memory quota"
	for i, name := range s.GPUs {
		fmt.Fprintf(w, "GPU %d: %s\n", i, plain(name))
	}
	if s.Quota > 0 {
		quota = mib(uint64(s.Quota)) + " for each"
	}
	if fmt.Fprintf(w, "%d of at most %d jobs, with %s\n", len(s.Jobs), s.MaxJobs, quota); len(s.Jobs) > 0 {
		fmt.Fprintln(w, "\nJOB\tWORKER\tPROGRAM\tHOSTS\tCLIENTS\tAGE\tMEMORY\tKERNELS\tPASSES\tRECEIVED\tSENT")
	}
	for _, j := range s.Jobs {
		fmt.Fprintf(w, "%d\t%d\t%s\t%s\t%d\t%v\t%s\t%d\t%d\t%s\t%s\n", j.Number, j.Pid, plain(j.Program), plain(strings.Join(j.Hosts, ",")),
			j.Clients, time.Duration(j.Seconds)*time.Second, mib(uint64(j.Memory)), j.Kernels, j.Passes, mib(j.Received), mib(j.Sent))
	}
	for _, j := range s.Jobs {
		if j.Fault != "" {
			fmt.Fprintf(w, "job %d has faulted: %s\n", j.Number, plain(j.Fault))
		}
	}
	return w.Flush()
}

func plain(text string) string {
	if quoted := strconv.Quote(text); quoted[1:len(quoted)-1] != text {
		return quoted
	}
	return text
}

func (p *process) noteHost(host string) {
	const most = 16
	if len(p.about.Hosts) < most && !slices.Contains(p.about.Hosts, host) {
		p.about.Hosts = append(p.about.Hosts, host)
	}
}

func (s *Server) status() []byte {
	s.mu.Lock()
	defer s.mu.Unlock()
	status := Status{GPUs: s.config.GPUs, MaxJobs: s.config.MaxJobs, Quota: s.config.Quota, Jobs: []Job{}}
	for _, p := range s.jobs {
		job := p.about
		job.Seconds, job.Usage = int(time.Since(p.started).Seconds()), p.report.Usage
		status.Jobs = append(status.Jobs, job)
	}
	slices.SortFunc(status.Jobs, func(a, b Job) int { return a.Number - b.Number })
	text, _ := json.Marshal(status) // it has only numbers and text
	return text
}
