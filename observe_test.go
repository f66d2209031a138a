package tutti_test

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/tutti/tutti"
)

func TestTraceHasEveryRank(t *testing.T) {
	path := filepath.Join(t.TempDir(), "trace.json")
	t.Setenv("TUTTI_TRACE", path)
	for range 2 { // the jobs of one process are one run
		onRanks(t, 3, func(ctx context.Context, c *tutti.Comm) error {
			return cmp.Or(sumsRight(ctx, c, 100), c.Send(ctx, floats(2), c.Rank(), 0), c.Recv(ctx, floats(2), c.Rank(), 0))
		})
	}
	text, err := os.ReadFile(path)
	var events []struct {
		Name, Ph string
		Pid      int
		Ts       float64
		Args     struct{ Bytes int }
	}
	if err = cmp.Or(err, json.Unmarshal(text, &events)); err != nil {
		t.Fatal(err)
	}
	got := make([]string, 3)
	for _, e := range events {
		if e.Ph == "X" && time.Since(time.UnixMicro(int64(e.Ts))) < patience {
			got[e.Pid] += fmt.Sprintf("%s:%d ", e.Name, e.Args.Bytes)
		}
	}
	for rank, calls := range got {
		if calls != strings.Repeat("AllReduce:400 Send:8 Recv:8 ", 2) {
			t.Errorf("the trace of rank %d is %q", rank, calls)
		}
	}
}

func TestTraceSparesOtherFiles(t *testing.T) {
	path := filepath.Join(t.TempDir(), "weights")
	if err := os.WriteFile(path, []byte("precious"), 0o600); err != nil {
		t.Fatal(err)
	}
	t.Setenv("TUTTI_TRACE", path)
	err := tutti.Local(t.Context(), 2, func(context.Context, *tutti.Comm) error { return nil })
	if text, _ := os.ReadFile(path); wantText(err, "TUTTI_TRACE", "not one of tutti's traces") != nil || string(text) != "precious" {
		t.Errorf("got the error %v, and the file holds %q", err, text)
	}
}

func TestMetrics(t *testing.T) {
	free, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	free.Close()
	t.Setenv("TUTTI_METRICS", free.Addr().String())
	onRanks(t, 1, func(ctx context.Context, c *tutti.Comm) error {
		if err := cmp.Or(sumsRight(ctx, c, 100), sumsRight(ctx, c, 1)); err != nil {
			return err
		}
		client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
		response, err := client.Get("http://" + free.Addr().String() + "/metrics")
		if err != nil {
			return err
		}
		defer response.Body.Close()
		text, err := io.ReadAll(response.Body)
		for _, line := range []string{
			"# TYPE tutti_calls_total counter",
			`tutti_calls_total{rank="0",call="AllReduce"} 2`,
			`tutti_call_bytes_total{rank="0",call="AllReduce"} 404`,
			`tutti_waiting_seconds{rank="0"} 0`,
		} {
			if !strings.Contains(string(text), "\n"+line+"\n") {
				t.Errorf("the metrics lack %q:\n%s", line, text)
			}
		}
		return err
	})
}
