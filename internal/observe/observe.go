// Package observe records a rank's calls, as a trace for Perfetto and as metrics for Prometheus.
package observe

import (
	"errors"
	"fmt"
	"sync"
	"time"
)

// A Call is one finished call.
type Call struct {
	Name      string
	Comm      uint64 // tells communicators apart
	Number    uint64 // of a collective
	Bytes     int
	Algorithm string
	Began     time.Time
	Took      time.Duration
	Failed    bool
}

// Config says what to record for a rank.
type Config struct {
	Trace   string // a file, or nothing
	Metrics string // HOST:PORT, or nothing

	Job       string // tells the job from any other
	Rank      int
	LocalRank int // is added to the port
	Host      string
	Newcomer  bool // to a running job: it takes the first of its host's ports that is free
	Gauges    func() Gauges
}

// Gauges are what a rank is asked for whenever its metrics are read.
type Gauges struct {
	Waiting                time.Duration // of the oldest call
	Copied                 uint64        // bytes, into and out of the links to other hosts
	Members, Joins, Losses int
}

// A Recorder takes the calls of one rank, from any goroutine.
type Recorder struct {
	config Config
	trace  *traceFile
	server *server

	mu        sync.Mutex
	totals    map[string]*total
	unwritten []Call
}

type total struct {
	calls, failures, bytes int
	time                   time.Duration
}

// Open returns a Recorder, or nil if config asks for nothing.
func Open(config Config) (*Recorder, error) {
	if config.Trace == "" && config.Metrics == "" {
		return nil, nil
	}
	r := &Recorder{config: config, totals: map[string]*total{}}
	var err error
	if config.Trace != "" {
		if r.trace, err = openTrace(config); err != nil {
			return nil, fmt.Errorf("TUTTI_TRACE: %w", err)
		}
	}
	if config.Metrics != "" {
		if r.server, err = serve(r); err != nil {
			return nil, errors.Join(fmt.Errorf("TUTTI_METRICS: %w", err), r.Close())
		}
	}
	return r, nil
}

// Record notes a call. It does no I/O.
func (r *Recorder) Record(c Call) {
	r.mu.Lock()
	defer r.mu.Unlock()
	t := r.totals[c.Name]
	if t == nil {
		t = new(total)
		r.totals[c.Name] = t
	}
	t.calls++
	t.bytes += c.Bytes
	t.time += c.Took
	if c.Failed {
		t.failures++
	}
	if r.trace != nil {
		r.unwritten = append(r.unwritten, c)
	}
}

// Flush writes the calls that have been recorded to the trace. After an error, the trace ends there.
func (r *Recorder) Flush() error { return r.flush(false) }

func (r *Recorder) flush(last bool) error {
	r.mu.Lock()
	calls, trace := r.unwritten, r.trace
	r.unwritten = nil
	r.mu.Unlock()
	if trace == nil {
		return nil
	}
	err := trace.add(calls, last)
	if err != nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.trace, r.unwritten = nil, nil
		err = fmt.Errorf("writing the trace: %w", errors.Join(err, trace.file.Close()))
	}
	return err
}

// Close flushes the trace and stops serving the metrics. It must not run beside Flush.
func (r *Recorder) Close() error {
	err := r.flush(true)
	if r.trace != nil {
		err = errors.Join(err, r.trace.file.Close())
	}
	if r.server != nil {
		err = errors.Join(err, r.server.leave(r))
	}
	return err
}
