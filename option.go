package tutti

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/tutti/tutti/internal/job"
)

// An Option is a setting for [Join] or [Local]. It wins over the environment.
type Option struct {
	apply func(*job.Config) error
}

// WithRank gives this process's rank and the number of ranks, in place of a launcher.
func WithRank(rank, size int) Option {
	return Option{func(c *job.Config) error {
		if rank < 0 || rank >= size {
			return fmt.Errorf("WithRank: there is no rank %d in a job of %d", rank, size)
		}
		c.Rank, c.Size = rank, size
		return nil
	}}
}

// WithAddr gives the HOST:PORT at which rank 0 meets the others, as TUTTI_ADDR does.
func WithAddr(addr string) Option {
	return Option{func(c *job.Config) error {
		c.Addr = addr
		return nil
	}}
}

// WithJoin makes this process a newcomer to a running job, as TUTTI_JOIN does. addr is the host of any live member, with
// the job's port. It does not go with WithRank.
func WithJoin(addr string) Option {
	return Option{func(c *job.Config) error {
		c.Join = addr
		return nil
	}}
}

// WithToken gives the job's secret, as TUTTI_TOKEN does.
func WithToken(token string) Option {
	return Option{func(c *job.Config) error {
		c.Token = token
		return nil
	}}
}

// WithTimeout sets how long a rank may give no sign of life, as TUTTI_TIMEOUT does. It does not limit
// how long a rank may compute.
func WithTimeout(d time.Duration) Option {
	return Option{func(c *job.Config) error {
		if d <= 0 {
			return fmt.Errorf("WithTimeout: %v is not positive", d)
		}
		c.Timeout = d
		return nil
	}}
}

// WithTransport allows only some of "shm,rdma,tcp", as TUTTI_TRANSPORT does.
func WithTransport(list string) Option {
	return Option{func(c *job.Config) (err error) {
		c.Transports, err = job.ParseTransports(list)
		return err
	}}
}

// WithLogger sends the log to l, and not to standard error.
func WithLogger(l *slog.Logger) Option {
	return Option{func(c *job.Config) error {
		if l == nil {
			return errors.New("WithLogger: the logger is nil")
		}
		c.Log = l
		return nil
	}}
}

func configure(ctx context.Context, opts []Option) (job.Config, error) {
	if ctx == nil {
		return job.Config{}, errNilContext
	}
	var refused error
	config, err := job.FromEnv(func(c *job.Config) {
		for _, o := range opts {
			if o.apply != nil {
				refused = errors.Join(refused, o.apply(c))
			}
		}
	})
	if refused != nil {
		return config, refused
	}
	return config, err
}
