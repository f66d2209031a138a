package ticket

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

func mustMake(t *testing.T) Ticket {
	ticket, err := New()
	if err != nil {
		t.Fatal(err)
	}
	return ticket
}

// The maker, rank 0 and rank 1 each have a host of their own.
func TestAcrossHosts(t *testing.T) {
	if given := os.Getenv("TEST_TICKET"); given != "" {
		join(t, given)
		return
	}
	if !(testenv.Cluster{Hosts: 3, SeparateHomes: true}).Enter(t) {
		return
	}
	ticket := mustMake(t)
	var ranks sync.WaitGroup
	for rank := range 2 {
		given := fmt.Sprintf("TEST_TICKET=%d %x", rank, ticket)
		cmd := testenv.On(t, rank+1, "env", given, os.Args[0], "-test.run=^TestAcrossHosts$")
		ranks.Go(func() {
			if out, err := cmd.CombinedOutput(); err != nil || !strings.Contains(string(out), "met host1 and host2") {
				t.Errorf("rank %d: %v\n%s", rank, err, out)
			}
		})
	}
	ranks.Wait()
}

func join(t *testing.T, given string) {
	raw, _ := hex.DecodeString(given[2:])
	config := job.Config{Rank: int(given[0] - '0'), Size: 2}
	if err := (*Ticket)(raw).Redeem(t.Context(), &config); err != nil {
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
	redeem := func(ctx context.Context, ticket Ticket, rank int) error {
		config := job.Config{Rank: rank, Size: 2}
		err := ticket.Redeem(ctx, &config)
		if config.Listener != nil {
			t.Cleanup(func() { config.Listener.Close() })
		}
		return err
	}
	ticket := mustMake(t)

	soon, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if err := redeem(soon, ticket, 1); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("before rank 0: got %v", err)
	}
	if err := redeem(t.Context(), ticket, 0); err != nil {
		t.Fatal(err)
	}
	cut, damaged := ticket, ticket
	clear(cut[tokenEnd:])
	damaged[tokenEnd-1]++
	for want, err := range map[string]error{
		"another rank 0":    redeem(t.Context(), ticket, 0),
		"all 128 bytes":     redeem(t.Context(), cut, 1),
		"id serves one job": redeem(t.Context(), damaged, 1),
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	if err := redeem(t.Context(), ticket, 1); err != nil {
		t.Errorf("after the refusals: %v", err)
	}
}
