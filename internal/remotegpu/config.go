package remotegpu

import (
	"cmp"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/job/handshake"
	"github.com/tutti/tutti/internal/job/launcher"
	"github.com/tutti/tutti/internal/remotegpu/protocol"
)

// Config says how to reach a server.
type Config struct {
	Addr    string // HOST:PORT
	Token   string
	TLS     bool
	Timeout time.Duration // how long either end may give no sign of life; 0 is for ever
	Job     string        // clients that give the same share a worker, and so their memory
	Devices int           // if the server has fewer GPUs, they are repeated up to this number
}

func variable(name string) string { return strings.TrimSpace(os.Getenv(name)) }

// Wanted reports whether this process is to use a server's GPUs in place of its host's.
func Wanted() bool { return variable("TUTTI_GPU") != "" }

// FromEnv returns the Config for the server at addr or, if that is empty, at TUTTI_GPU.
func FromEnv(addr string) (Config, error) {
	settings, err := job.FromEnv(func(c *job.Config) { c.Log = slog.New(slog.DiscardHandler) })
	if err != nil {
		return Config{}, err
	}
	c := Config{TLS: settings.TLS, Timeout: settings.Timeout, Job: jobName()}
	c.Devices, _ = strconv.Atoi(variable("LOCAL_WORLD_SIZE")) // one for each rank of the host
	if c.Addr, err = ParseAddr(cmp.Or(addr, variable("TUTTI_GPU"))); err != nil {
		return c, err
	}
	c.Token, err = protocol.Token()
	return c, err
}

// ParseAddr completes a server's address, which may lack its port.
func ParseAddr(addr string) (string, error) {
	host, port, err := net.SplitHostPort(addr)
	if err != nil {
		host, port = strings.TrimSuffix(strings.TrimPrefix(addr, "["), "]"), protocol.DefaultPort
	}
	_, badIP := netip.ParseAddr(host)
	if n, err := strconv.ParseUint(port, 10, 16); err != nil || n == 0 || host == "" || badIP != nil && strings.ContainsAny(host, ":/, []") {
		return "", fmt.Errorf("%.80q is not a GPU server's address; write HOST:PORT, or HOST for port %s", addr, protocol.DefaultPort)
	}
	return net.JoinHostPort(host, port), nil
}

// jobName returns what all ranks of this process's job work out alike, and no others.
func jobName() string {
	name := []string{variable("TUTTI_GPU_JOB")}
	place, err := launcher.Detect()
	addr := variable("TUTTI_ADDR")
	if err != nil || place.Launcher == "" || place.JobID == "" && addr == "" {
		return cmp.Or(name[0], rand.Text())
	}
	name = append(append(name, variable("TUTTI_TOKEN"), variable("TUTTI_RESTART"), addr, place.JobID), place.Hosts...)
	first := addr
	if first == "" && len(place.Hosts) > 0 {
		first = place.Hosts[0]
	}
	if place.OneHost || isLoopback(first) { // other hosts, and other users, may have jobs that look the same
		host, _ := os.Hostname()
		private, _ := handshake.UserToken()
		name = append(name, host, private)
	}
	if name[0] == "" && variable("TUTTI_TOKEN") == "" { // all else can be guessed
		private, _ := handshake.UserToken()
		name = append(name, cmp.Or(private, rand.Text()))
	}
	return strings.Join(name, "\x00")
}

func isLoopback(addr string) bool {
	if host, _, err := net.SplitHostPort(addr); err == nil {
		addr = host
	}
	ip, _ := netip.ParseAddr(addr)
	return addr == "localhost" || ip.IsLoopback()
}

func (c *Config) job() []byte {
	sum := sha256.Sum256([]byte(c.Job))
	return sum[:]
}

// explain says why the server could not be used, and what to do.
func (c *Config) explain(err error) error {
	text := err.Error()
	switch {
	case errors.Is(err, handshake.ErrToken):
		text = "it has a different token; set TUTTI_GPU_TOKEN to the server's"
	case errors.Is(err, handshake.ErrEncryption) && c.TLS:
		text = "TUTTI_TLS is on, but the server does not encrypt; start it with --tls"
	case errors.Is(err, handshake.ErrEncryption):
		text = "it takes only encrypted connections; set TUTTI_TLS=1"
	case errors.Is(err, handshake.ErrStranger), errors.Is(err, handshake.ErrOtherJob):
		text = "what listens there is not tutti gpu serve"
	case errors.Is(err, os.ErrDeadlineExceeded):
		text = fmt.Sprintf("no answer within %v", c.Timeout)
	case errors.As(err, new(*net.OpError)):
		text += "; see that tutti gpu serve runs there, and that its --listen names this address"
	}
	return protocol.Errorf(protocol.Unavailable, "cannot use the GPU server at %s: %s", c.Addr, text)
}
