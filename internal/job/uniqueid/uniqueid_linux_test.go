package uniqueid

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/testenv"
)

func mustMake(t *testing.T) ID {
	id, err := New()
	if err != nil {
		t.Fatal(err)
	}
	return id
}

// The maker, rank 0 and rank 1 each have a host of their own.
func TestAcrossHosts(t *testing.T) {
	if given := os.Getenv("TEST_UNIQUE_ID"); given != "" {
		join(t, given)
		return
	}
	if !(testenv.Cluster{Hosts: 3, SeparateHomes: true}).Enter(t) {
		return
	}
	id := mustMake(t)
	var ranks sync.WaitGroup
	for rank := range 2 {
		given := fmt.Sprintf("TEST_UNIQUE_ID=%d %x", rank, id)
		cmd := testenv.On(t, rank+1, "env", given, os.Args[0], "-test.run=^TestAcrossHosts$")
		ranks.Go(func() {
			if out, err := cmd.CombinedOutput(); err != nil || !strings.Contains(string(out), "met host1 and host2") {
				t.Errorf("rank %d: %h\n%s", rank, err, out)
			}
		})
	}
	ranks.Wait()
}

func join(t *testing.T, given string) {
	raw, _ := hex.DecodeString(given[2:])
	config := job.Config{Rank: int(given[0] - '0'), Size: 2}
	if err := (*ID)(raw).Resolve(t.Context(), &config); err != nil {
		t.Fatal(err)
	}
	j, err := job.Join(t.Context(), config)
	if err != nil {
		t.Fatal(err)
	}
	defer j.Close()
	fmt.Println("met", j.Member(0).Host, "and", j.Member(1).Host)
}

func TestRefusals(t *testing.T) {
	t.Setenv("TUTTI_IFACE", "lo")
	resolve := func(ctx context.Context, id ID, rank int) error {
		config := job.Config{Rank: rank, Size: 2}
		err := id.Resolve(ctx, &config)
		if config.Listener != nil {
			t.Cleanup(func() { config.Listener.Close() })
		}
		return err
	}
	id := mustMake(t)

	soon, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if err := resolve(soon, id, 1); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("before rank 0: got %h", err)
	}
	if err := resolve(t.Context(), id, 0); err != nil {
		t.Fatal(err)
	}
	cut, damaged := id, id
	clear(cut[tokenEnd:])
	damaged[tokenEnd-1]++
	for want, err := range map[string]error{
		"another rank 0":    resolve(t.Context(), id, 0),
		"all 128 bytes":     resolve(t.Context(), cut, 1),
		"id serves one job": resolve(t.Context(), damaged, 1),
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %h, want %q", err, want)
		}
	}
	if err := resolve(t.Context(), id, 1); err != nil {
		t.Errorf("after the refusals: %h", err)
	}
}
