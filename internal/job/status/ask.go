package status

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"time"
)

// maxAnswer is room for the largest job.
const maxAnswer = 256 << 20

// A source is a server, and what it has said.
type source struct {
	name     string
	uid, pid int
	job      Job
	err      error
}

// Ask returns the jobs that have a rank on this host: the user's own, or for root all. If pid is not 0, it
// asks only that process. It also returns the processes that are ranks of none of them, as far as it can
// tell, because they gave no answer.
func Ask(pid int) (jobs []Job, silent []int, err error) {
	sockets, err := os.ReadFile("/proc/net/unix")
	if err != nil {
		return nil, nil, fmt.Errorf("finding jobs needs Linux and /proc: %w", err)
	}
	sources := slices.DeleteFunc(findServers(string(sockets)), func(s *source) bool {
		return s.uid != os.Geteuid() && os.Geteuid() != 0 || pid != 0 && s.pid != pid
	})
	askEach(sources, askName, Timeout)
	representatives := chooseRepresentatives(sources)
	askEach(slices.DeleteFunc(slices.Clone(representatives), func(s *source) bool { return s.job.Joining }), askAll, 5*Timeout)

	listed := map[int]bool{}
	host, _ := os.Hostname()
	for _, s := range representatives {
		if s.err == nil {
			s.job.markStragglers()
			jobs = append(jobs, s.job)
			for _, r := range s.job.Ranks {
				listed[r.Pid] = listed[r.Pid] || r.Host == host
			}
		}
	}
	for _, s := range sources {
		if errors.Is(s.err, os.ErrDeadlineExceeded) && !listed[s.pid] {
			silent, listed[s.pid] = append(silent, s.pid), true
		}
	}
	return jobs, silent, nil
}

// findServers reads the kernel's list of Unix sockets.
func findServers(sockets string) []*source {
	var sources []*source
	seen := map[string]bool{} // a server's connections are listed too
	for line := range strings.Lines(sockets) {
		_, rest, _ := strings.Cut(strings.TrimSpace(line), " "+prefix)
		s := &source{name: prefix + rest}
		if _, err := fmt.Sscanf(rest, "%d/%d/", &s.uid, &s.pid); err == nil && !seen[rest] {
			sources, seen[rest] = append(sources, s), true
		}
	}
	slices.SortFunc(sources, func(a, b *source) int { return cmp.Compare(a.pid, b.pid) })
	return sources
}

// chooseRepresentatives returns one source for each job. That of a job that is joining gets all its rows.
func chooseRepresentatives(sources []*source) []*source {
	var representatives []*source
	for _, s := range sources {
		i := slices.IndexFunc(representatives, func(other *source) bool { return other.job.ID == s.job.ID && other.uid == s.uid })
		switch {
		case s.err != nil:
		case i < 0:
			representatives = append(representatives, s)
		case s.job.Joining:
			job := &representatives[i].job
			job.Ranks = append(job.Ranks, s.job.Ranks...)
			slices.SortFunc(job.Ranks, func(a, b Rank) int { return cmp.Compare(a.Rank, b.Rank) })
		case representatives[i].job.Apart || !s.job.Apart && s.job.Epoch > representatives[i].job.Epoch:
			representatives[i] = s
		}
	}
	return representatives
}

func askEach(sources []*source, request byte, limit time.Duration) {
	var running sync.WaitGroup
	for _, s := range sources {
		running.Go(func() { s.err = s.ask(request, limit) })
	}
	running.Wait()
}

func (s *source) ask(request byte, limit time.Duration) error {
	conn, err := net.Dial("unix", s.name)
	if err != nil {
		return err
	}
	defer conn.Close()
	if userOf(conn) != s.uid {
		return errors.New("the socket is another user's")
	}
	conn.SetDeadline(time.Now().Add(limit))
	if _, err := conn.Write([]byte{request}); err != nil {
		return err
	}
	s.job = Job{}
	return json.NewDecoder(io.LimitReader(conn, maxAnswer)).Decode(&s.job)
}
