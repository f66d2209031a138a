package engine

import (
	"errors"
	"log/slog"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/fault"
)

func TestARankThatCannotMakeALinkBlamesNoPeer(t *testing.T) {
	a, b := pair(t, slog.New(slog.DiscardHandler))
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_FSIZE, &limit); err != nil {
		t.Fatal(err)
	}
	if err := unix.Setrlimit(unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: 1 << 20, Max: limit.Max}); err != nil {
		t.Fatal(err)
	}
	defer unix.Setrlimit(unix.RLIMIT_FSIZE, &limit)
	var errs [2]error
	both(t, a, b, func(c *Comm) error {
		errs[c.Rank()] = c.Collective(t.Context(), sum(1))
		return nil
	})
	own := func(err error) bool { return errors.Is(err, unix.EFBIG) && !errors.As(err, new(*fault.PeerError)) }
	if !own(errs[0]) && !own(errs[1]) {
		t.Errorf("the ranks got the errors %q", errs)
	}
}
