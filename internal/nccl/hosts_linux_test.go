package nccl

import (
	"encoding/hex"
	"fmt"
	"os"
	"testing"

	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/job/uniqueid"
	"github.com/tutti/tutti/internal/testenv"
)

// A newcomer needs only the id: it shares no host and no home folder with the member.
func TestGrowAcrossHosts(t *testing.T) {
	if given := os.Getenv("TEST_GROW_ID"); given != "" {
		raw, _ := hex.DecodeString(given)
		grown, err := Enter(t.Context(), (*uniqueid.ID)(raw), configOf(t, 1, 2))
		if err != nil {
			t.Fatal(err)
		}
		expectRanks(t, grown, 2)
		return
	}
	if !(testenv.Cluster{Hosts: 2, SeparateHomes: true}).Enter(t) {
		return
	}
	comms, err := comm.Local(t.Context(), 1, job.Config{})
	if err != nil {
		t.Fatal(err)
	}
	defer comms[0].Close()
	var parent Parent
	id, err := parent.NewID(comms[0])
	if err != nil {
		t.Fatal(err)
	}
	newcomer := testenv.On(t, 1, "env", fmt.Sprintf("TEST_GROW_ID=%x", id), os.Args[0], "-test.run=^TestGrowAcrossHosts$")
	newcomer.Stdout, newcomer.Stderr = os.Stderr, os.Stderr
	if err := newcomer.Start(); err != nil {
		t.Fatal(err)
	}
	grown, err := parent.Grow(t.Context(), comms[0], &id, configOf(t, 0, 2))
	if err != nil {
		t.Fatal(err)
	}
	if grown.Member(0).Host == grown.Member(1).Host {
		t.Errorf("both ranks are on %s", grown.Member(0).Host)
	}
	expectRanks(t, grown, 2)
	if err := newcomer.Wait(); err != nil {
		t.Errorf("the newcomer: %v", err)
	}
}

func configOf(t *testing.T, rank, size int) job.Config {
	config, err := job.FromEnv(func(c *job.Config) { c.Rank, c.Size = rank, size })
	if err != nil {
		t.Fatal(err)
	}
	return config
}
