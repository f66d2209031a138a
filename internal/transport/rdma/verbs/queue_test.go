package verbs

import (
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"
)

func TestTheLastTryFollowsTheOutage(t *testing.T) {
	for outage := time.Second; outage < 10*time.Hour; outage += outage / 7 {
		timeout, retries := retrySettings(outage)
		last := time.Duration(retries) * 4096 << timeout
		if last <= outage || retries > mostRetries || last > max(outage*4/3, 7*time.Second) {
			t.Errorf("for an outage of %v, the last of %d retries comes after %v", outage, retries, last)
		}
	}
}

func TestOnlyTimeoutsAreTriedAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, c := range []struct {
			err      unix.Errno
			failures int
			calls    int
		}{{unix.ETIMEDOUT, 2, 3}, {unix.ETIMEDOUT, 99, modifyTries}, {unix.EINVAL, 99, 1}} {
			calls := 0
			err := retry(func() error {
				if calls++; calls > c.failures {
					return nil
				}
				return failure("ibv_modify_qp", uintptr(c.err))
			})
			if calls != c.calls || (err == nil) != (calls > c.failures) {
				t.Errorf("%+v: %d calls, and the error %v", c, calls, err)
			}
		}
	})
}
