package job

import (
	"cmp"
	"sync"
	"time"
)

// firstWaitLog is how long a rank waits before it says so. The pauses then double, up to longestWaitLog.
const (
	firstWaitLog   = 10 * time.Second
	longestWaitLog = 5 * time.Minute
)

// LogWait logs, until stop is called, that this rank waits in call, and for whom.
func (c *Config) LogWait(call string, whom func() string, details ...any) (stop func()) {
	done, start := make(chan struct{}), time.Now()
	var running sync.WaitGroup
	running.Go(func() {
		for pause := cmp.Or(c.firstWaitLog, firstWaitLog); ; pause = min(2*pause, longestWaitLog) {
			select {
			case <-done:
				return
			case <-time.After(pause):
				c.Log.Warn("tutti: "+call+" is waiting for "+whom(),
					append([]any{"rank", c.Rank, "waited", time.Since(start).Round(time.Second)}, details...)...)
			}
		}
	})
	return func() { close(done); running.Wait() }
}

// waitInJoin is LogWait for Join, and also shows the wait in the status.
func (j *Job) waitInJoin(whom func() string) (stop func()) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.joinAwaits = whom
	if j.launcher == "" {
		return j.cfg.LogWait("Join", whom)
	}
	return j.cfg.LogWait("Join", whom, "size", j.Size(), "launcher", j.launcher)
}
