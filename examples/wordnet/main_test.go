package main

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/kv/kvtest"
	"github.com/tutti/tutti/internal/testenv"
	"github.com/tutti/tutti/kvstore"
)

func TestItLearnsLinksThatItHasNotSeen(t *testing.T) {
	if testing.Short() {
		t.Skip("it trains on all of WordNet's verbs")
	}
	if _, err := os.Stat(filepath.Join(defaultDir, "data.verb")); err != nil {
		testenv.Lacks(t, "Debian's wordnet-base")
	}
	g, err := load(defaultDir, "verb")
	if err != nil {
		t.Fatal(err)
	}
	for _, l := range g.heldOut {
		if slices.Contains(g.neighbours[l[0]], l[1]) || slices.Contains(g.neighbours[l[1]], l[0]) {
			t.Fatalf("the held-out link %x is trained on", l)
		}
	}
	servers := kvtest.Start(t, 2)
	err = tutti.Local(t.Context(), 2, func(ctx context.Context, c *tutti.Comm) error {
		scores, err := run(ctx, c, kvstore.Config{Servers: servers.Addrs, Token: servers.Token}, g, 50, t.Output())
		if len(scores) > 0 && (scores[0].auc > 0.55 || scores[len(scores)-1].auc < 0.7) {
			t.Errorf("the scores are %v", scores)
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
}

func TestLines(t *testing.T) {
	const line = "00000010 00 s 02 big 0 large 0 002 & 00000020 a 0000 + 00000030 n 0101 | above average\r"
	links, err := appendLinks(nil, line)
	if want := []link{{'a'<<32 | 10, 'a'<<32 | 20}, {'a'<<32 | 10, 'n'<<32 | 30}}; err != nil || !slices.Equal(links, want) {
		t.Errorf("got %x, %v", links, err)
	}
	for _, bad := range []string{line[:12], line[:50], "<html>", strings.Replace(line, "002", "999", 1)} {
		if _, err := appendLinks(nil, bad); err == nil {
			t.Errorf("%q is taken", bad)
		}
	}
	if _, err := load(t.TempDir(), "noun"); err == nil || !strings.Contains(err.Error(), "wordnet-base") {
		t.Errorf("an empty folder gives %v", err)
	}
}
