package observe

import (
	"bytes"
	"fmt"
	"maps"
	"net"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"time"
)

// A server serves the metrics at one address. A process that has joined several jobs shares it among them.
type server struct {
	address   string
	http      http.Server
	recorders []*Recorder
}

var (
	serversMu sync.Mutex
	servers   = map[string]*server{}
)

// metricsAddress returns where a rank listens: the ranks of a host take consecutive ports.
func metricsAddress(config Config) (string, error) {
	host, portText, err := net.SplitHostPort(config.Metrics)
	port, portErr := strconv.Atoi(portText)
	if err != nil || portErr != nil || port < 1 || port+config.LocalRank > 65535 {
		return "", fmt.Errorf("%q is not HOST:PORT or :PORT, with room for one port for each rank of a host", config.Metrics)
	}
	return net.JoinHostPort(host, strconv.Itoa(port+config.LocalRank)), nil
}

func serve(r *Recorder) (*server, error) {
	config := r.config
	if config.Newcomer { // the members keep the ports that they began with
		for config.LocalRank = 0; config.LocalRank < r.config.LocalRank; config.LocalRank++ {
			if s, err := serveAt(r, config); err == nil {
				return s, nil
			}
		}
	}
	return serveAt(r, config)
}

func serveAt(r *Recorder, config Config) (*server, error) {
	address, err := metricsAddress(config)
	if err != nil {
		return nil, err
	}
	serversMu.Lock()
	defer serversMu.Unlock()
	s := servers[address]
	if s == nil {
		listener, err := net.Listen("tcp", address)
		if err != nil {
			return nil, err
		}
		s = &server{address: address}
		s.http = http.Server{Handler: s, ReadTimeout: 10 * time.Second, WriteTimeout: 10 * time.Second, MaxHeaderBytes: 16 << 10}
		servers[address] = s
		go s.http.Serve(listener)
	}
	s.recorders = append(s.recorders, r)
	return s, nil
}

func (s *server) leave(r *Recorder) error {
	serversMu.Lock()
	defer serversMu.Unlock()
	if s.recorders = slices.DeleteFunc(s.recorders, func(other *Recorder) bool { return other == r }); len(s.recorders) > 0 {
		return nil
	}
	delete(servers, s.address)
	return s.http.Close()
}

var counters = []struct {
	name, help string
	value      func(total) any
}{
	{"tutti_calls_total", "Calls that have returned.", func(t total) any { return t.calls }},
	{"tutti_call_failures_total", "Calls that have returned an error.", func(t total) any { return t.failures }},
	{"tutti_call_bytes_total", "Bytes in the buffers of those calls.", func(t total) any { return t.bytes }},
	{"tutti_call_seconds_total", "Time spent in those calls.", func(t total) any { return t.time.Seconds() }},
}

// ServeHTTP answers in Prometheus's text format. The rank is that of the first job that the process joined.
func (s *server) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	serversMu.Lock()
	recorders := slices.Clone(s.recorders)
	serversMu.Unlock()
	if len(recorders) == 0 {
		http.Error(w, "the job has ended", http.StatusServiceUnavailable)
		return
	}
	totals := map[string]total{}
	var waiting time.Duration
	var copied uint64
	for _, r := range recorders {
		g := r.config.Gauges()
		waiting, copied = max(waiting, g.Waiting), copied+g.Copied
		r.mu.Lock()
		for name, t := range r.totals {
			sum := totals[name]
			totals[name] = total{sum.calls + t.calls, sum.failures + t.failures, sum.bytes + t.bytes, sum.time + t.time}
		}
		r.mu.Unlock()
	}

	var text bytes.Buffer
	rank := recorders[0].config.Rank
	for _, c := range counters {
		fmt.Fprintf(&text, "# HELP %s %s\n# TYPE %[1]s counter\n", c.name, c.help)
		for _, name := range slices.Sorted(maps.Keys(totals)) {
			fmt.Fprintf(&text, "%s{rank=\"%d\",call=%q} %v\n", c.name, rank, name, c.value(totals[name]))
		}
	}
	job := recorders[0].config.Gauges()
	for _, m := range []struct {
		name, kind, help string
		value            any
	}{
		{"tutti_waiting_seconds", "gauge", "How long the oldest unfinished call has waited.", waiting.Seconds()},
		{"tutti_copied_bytes_total", "counter", "Bytes that the processor has copied for links to other hosts.", copied},
		{"tutti_members", "gauge", "Members of the job that live.", job.Members},
		{"tutti_joins_total", "counter", "Newcomers that the job has admitted.", job.Joins},
		{"tutti_losses_total", "counter", "Members that have died, been excluded or left.", job.Losses},
	} {
		fmt.Fprintf(&text, "# HELP %s %s\n# TYPE %[1]s %[3]s\n%[1]s{rank=\"%[4]d\"} %[5]v\n", m.name, m.help, m.kind, rank, m.value)
	}
	w.Header().Set("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
	_, _ = w.Write(text.Bytes()) // the client has gone
}
