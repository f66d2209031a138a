package job

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tutti/tutti/internal/fault"
	"github.com/tutti/tutti/internal/job/address"
)

// Limits on a job.
const (
	MaxSize     = 1 << 18  // ranks
	MaxMetadata = 1 << 10  // bytes of Config.Metadata
	MaxStreams  = 16       // TCP connections of one link
	MaxMessage  = 64 << 10 // bytes given to Send or Broadcast

	maxGPUBlocks   = 1024
	defaultTimeout = 30 * time.Second
	minTimeout     = 100 * time.Millisecond
)

// Config says how to join a job.
type Config struct {
	Rank, Size int          // with Size 0, Join asks the launcher
	Addr       string       // the rendezvous: HOST:PORT, or several with commas between them
	Token      string       // the job's secret
	Join       string       // with Size 0: members of a running job to enter, in Addr's form
	Elastic    int          // the fewest members with which the job goes on, or 0
	Listener   net.Listener // optional: rank 0 serves the rendezvous on it, and Join closes it

	Timeout      time.Duration // how long a peer may give no sign of life; 0 is for ever
	Transports   []string      // those allowed; nil is all
	Streams      int           // TCP connections of a busy link; 0 is one
	TLS          bool
	Reproducible bool
	NoPeerAccess bool // between GPUs
	GPUBlocks    int  // the most that one of tutti's kernels has; 0 is the default

	Algorithm, Copy, Trace, Metrics string // as the user wrote them; the engine checks them

	Log      *slog.Logger
	Metadata []byte // what the engine tells all ranks about this one

	iface        address.Filter
	ports        address.Ports
	remoteGPU    bool
	spent        bool          // this process stands in a place that has used up its restarts
	firstWaitLog time.Duration // 0 is the default
}

// A variable is a name that tutti knows, with the way to read it if it belongs in a Config.
type variable struct {
	name string
	read func(c *Config, value string) error
}

var variables = []variable{
	{"TUTTI_ADDR", func(c *Config, v string) error { c.Addr = v; return nil }},
	{"TUTTI_TOKEN", func(c *Config, v string) error { c.Token = v; return nil }},
	{"TUTTI_JOIN", func(c *Config, v string) error { c.Join = v; _, err := parseJoin(v); return errors.Unwrap(err) }},
	{"TUTTI_ELASTIC", func(c *Config, v string) (err error) { c.Elastic, err = parseCount(v, MaxSize); return }},
	{"TUTTI_TRANSPORT", func(c *Config, v string) (err error) { c.Transports, err = ParseTransports(v); return }},
	{"TUTTI_TIMEOUT", func(c *Config, v string) (err error) { c.Timeout, err = parseTimeout(v); return }},
	{"TUTTI_IFACE", func(c *Config, v string) (err error) { c.iface, err = address.ParseFilter(v); return }},
	{"TUTTI_PORTS", func(c *Config, v string) (err error) { c.ports, err = address.ParsePorts(v); return }},
	{"TUTTI_STREAMS", func(c *Config, v string) (err error) { c.Streams, err = parseCount(v, MaxStreams); return }},
	{"TUTTI_TLS", func(c *Config, v string) (err error) { c.TLS, err = parseSwitch(v); return }},
	{"TUTTI_REPRODUCIBLE", func(c *Config, v string) (err error) { c.Reproducible, err = parseSwitch(v); return }},
	{"TUTTI_ALGORITHM", func(c *Config, v string) error { c.Algorithm = v; return nil }},
	{"TUTTI_COPY", func(c *Config, v string) error { c.Copy = v; return nil }},
	{"TUTTI_TRACE", func(c *Config, v string) error { c.Trace = v; return nil }},
	{"TUTTI_METRICS", func(c *Config, v string) error { c.Metrics = v; return nil }},
	{"TUTTI_LOG", func(c *Config, v string) (err error) { c.Log, err = parseLog(v); return }},
	{"TUTTI_GPU", func(c *Config, _ string) error { c.remoteGPU = true; return nil }},
	{"TUTTI_GLOO", nil},
	{"TUTTI_GPU_BLOCKS", func(c *Config, v string) (err error) { c.GPUBlocks, err = parseCount(v, maxGPUBlocks); return }},
	{"TUTTI_GPU_JOB", nil},
	{"TUTTI_GPU_P2P", func(c *Config, v string) error {
		on, err := parseSwitch(v)
		c.NoPeerAccess = !on
		return err
	}},
	{"TUTTI_GPU_TOKEN", nil},
	{"TUTTI_RDMA_DEVICE", nil},
	{"TUTTI_RDMA_CLASS", nil},
	{"TUTTI_RDMA_PKEY", nil},
	{"TUTTI_RDMA_SL", nil},
	{"TUTTI_REPLACED", func(c *Config, v string) (err error) { c.spent, err = parseReplaced(v); return }},
	{"TUTTI_REPLICAS", nil},
	{"TUTTI_RESTART", nil},
	{"TUTTI_STORE_PORT", nil},
	{"TUTTI_SERVERS", nil},
}

// FromEnv reads the TUTTI_ variables, and then applies the overrides. An empty variable is unset.
func FromEnv(override ...func(*Config)) (Config, error) {
	c := Config{Timeout: defaultTimeout}
	for _, v := range variables {
		if value := strings.TrimSpace(os.Getenv(v.name)); value != "" && v.read != nil {
			if err := v.read(&c, value); err != nil {
				return Config{}, fmt.Errorf("%s=%.80q: %w", v.name, value, err)
			}
		}
	}
	for _, apply := range override {
		apply(&c)
	}
	if err := c.complete(); err != nil {
		return Config{}, err
	}
	for _, entry := range os.Environ() {
		name, _, _ := strings.Cut(entry, "=")
		if strings.HasPrefix(name, "TUTTI_") && !slices.ContainsFunc(variables, func(v variable) bool { return v.name == name }) {
			c.Log.Warn("tutti: ignoring an unknown variable", "name", name, "nearest", nearestVariable(name))
		}
	}
	return c, nil
}

// nearestVariable returns the known name that shares the most pairs of letters with name.
func nearestVariable(name string) string {
	shared := func(v variable) (n int) {
		for i := range len(v.name) - 1 {
			if strings.Contains(name, v.name[i:i+2]) {
				n++
			}
		}
		return n
	}
	return slices.MaxFunc(variables, func(a, b variable) int { return shared(a) - shared(b) }).name
}

// complete checks c, and gives it a log if it has none.
func (c *Config) complete() error {
	if c.Log == nil {
		c.Log = newLog(slog.LevelWarn)
	}
	switch {
	case c.Size < 0 || c.Size > MaxSize:
		return fmt.Errorf("a job has 1 to %d ranks, not %d", MaxSize, c.Size)
	case c.Rank < 0 || c.Rank >= max(c.Size, 1):
		return fmt.Errorf("rank %d is not in a job of size %d", c.Rank, c.Size)
	case c.Timeout != 0 && c.Timeout < minTimeout:
		return fmt.Errorf("a timeout of %v is too short; the least is %v", c.Timeout, minTimeout)
	case len(c.Metadata) > MaxMetadata:
		return fmt.Errorf("metadata of %d bytes is over the limit of %d", len(c.Metadata), MaxMetadata)
	case c.Join != "":
		_, err := parseJoin(c.Join)
		return err
	case c.Addr != "":
		_, err := parseAddr(c.Addr)
		return err
	}
	return nil
}

// entering reports whether the process is to enter a running job, and never to form one.
func (c *Config) entering() bool { return c.Join != "" && c.Size == 0 }

func (c *Config) allows(transport string) bool {
	return c.Transports == nil || slices.Contains(c.Transports, transport)
}

var transports = []string{"shm", "rdma", "tcp"}

// ParseTransports reads a list such as "shm,tcp". The result has each once, the fastest first.
func ParseTransports(list string) ([]string, error) {
	named := strings.FieldsFunc(strings.ToLower(list), func(r rune) bool { return r == ',' || r == ' ' })
	for _, name := range named {
		if !slices.Contains(transports, name) {
			return nil, fmt.Errorf("unknown transport %.40q; choose from shm, rdma and tcp, with commas between them", name)
		}
	}
	if len(named) == 0 {
		return nil, errors.New("no transport is named; choose from shm, rdma and tcp, with commas between them")
	}
	return slices.DeleteFunc(slices.Clone(transports), func(t string) bool { return !slices.Contains(named, t) }), nil
}

func parseTimeout(value string) (time.Duration, error) {
	if strings.EqualFold(value, "off") {
		return 0, nil
	}
	d, err := time.ParseDuration(value)
	if err != nil || d < minTimeout {
		return 0, fmt.Errorf("write a duration of at least %v with its unit, such as 30s or 5m, or off", minTimeout)
	}
	return d, nil
}

func parseCount(value string, most int) (int, error) {
	n, err := strconv.Atoi(value)
	if err != nil || n < 1 || n > most {
		return 0, fmt.Errorf("write a number from 1 to %d", most)
	}
	return n, nil
}

// parseReplaced reads how often a pod has been replaced, and reports whether that is more than the job's restarts.
func parseReplaced(value string) (bool, error) {
	var failed, evicted, restarts int
	// Kubernetes leaves out a count that is zero.
	if _, err := fmt.Sscanf("0"+strings.Replace(value, "+", "+0", 1), "%d+%d/%d", &failed, &evicted, &restarts); err != nil {
		return false, errors.New("it is for tutti kube to set, as FAILURES+EVICTIONS/RESTARTS")
	}
	return failed+evicted > restarts, nil
}

func parseSwitch(value string) (bool, error) {
	switch strings.ToLower(value) {
	case "1", "true", "on", "yes":
		return true, nil
	case "0", "false", "off", "no":
		return false, nil
	}
	return false, errors.New("write 1 for on or 0 for off")
}

func parseLog(value string) (*slog.Logger, error) {
	switch strings.ToLower(value) {
	case "debug":
		return newLog(slog.LevelDebug), nil
	case "info":
		return newLog(slog.LevelInfo), nil
	case "warn", "warning", "warnings":
		return newLog(slog.LevelWarn), nil
	case "error":
		return newLog(slog.LevelError), nil
	case "off":
		return slog.New(slog.DiscardHandler), nil
	}
	return nil, errors.New("choose from debug, info, warn, error and off")
}

func newLog(level slog.Level) *slog.Logger {
	return slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: level}))
}

// A setting is something on which all ranks must agree.
type setting struct{ name, value string }

func (c *Config) settings() []setting {
	allowed := slices.DeleteFunc(slices.Clone(transports), func(t string) bool { return !c.allows(t) })
	return []setting{
		{"the job's size", fmt.Sprint(c.Size)},
		{"TUTTI_TRANSPORT", strings.Join(allowed, ",")},
		{"TUTTI_REPRODUCIBLE", onOff(c.Reproducible)},
		{"TUTTI_ALGORITHM", choice(c.Algorithm)},
		{"TUTTI_COPY", choice(c.Copy)},
	}
}

// compareSettings returns the first difference between those of two ranks.
func compareSettings(rank int, own []setting, other int, theirs []string) error {
	for i, s := range own {
		if s.value = s.value[:min(len(s.value), maxName)]; theirs[i] != s.value {
			return fault.Mismatch(s.name, rank, s.value, other, theirs[i])
		}
	}
	return nil
}

func onOff(on bool) string {
	if on {
		return "1"
	}
	return "0"
}

func choice(value string) string {
	if value == "" {
		return "the default"
	}
	return strings.ToLower(value)
}
