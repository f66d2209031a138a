package elastic_test

import (
	"errors"
	"io"
	"testing"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/elastic"
)

type noState struct{}

func (noState) Save(io.Writer) error { return nil }
func (noState) Load(io.Reader) error { return nil }

// A member that the others have excluded fails in this way too, and must not seem to have finished the job.
func TestCloseReturnsAFailureThatIsNoPeers(t *testing.T) {
	run, err := elastic.Join(t.Context(), noState{}, tutti.WithRank(0, 1))
	if err != nil {
		t.Fatal(err)
	}
	var comm *tutti.Comm
	if err := run.Do(t.Context(), func(c *tutti.Comm) error { comm = c; return nil }); err != nil {
		t.Fatal(err)
	}
	cause := errors.New("after the last step")
	comm.Abort(cause)
	if first, second := run.Close(), run.Close(); !errors.Is(first, cause) || second != nil {
		t.Errorf("Close returns %v and then %v, want the cause and then nil", first, second)
	}
}
