package server

import (
	"encoding/json"
	"slices"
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
