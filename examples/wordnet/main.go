// Wordnet learns an embedding for each of WordNet's synsets in a sparse table, from random walks along their
// links. It is scored on links that it has never seen.
//
//	tutti run -n 2 --servers 1 -- wordnet
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"math"
	"math/rand/v2"
	"os"
	"slices"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/kvstore"
)

const (
	defaultDir = "/usr/share/wordnet"

	key        = "synsets"
	width      = 32
	walkLength = 8
	walks      = 1024 // in a step, of all workers together
	decoys     = 100  // that a held-out link is ranked among
)

func main() {
	log.SetFlags(0)
	data := flag.String("data", defaultDir, "the `folder` of WordNet's data.noun, data.verb, data.adj and data.adv")
	steps := flag.Uint("steps", 500, "how many batches of walks to train on")
	flag.Parse()
	g, err := load(*data, "noun", "verb", "adj", "adv")
	if err != nil {
		log.Fatal(err)
	}
	ctx := context.Background()
	c, err := tutti.Join(ctx)
	if err != nil {
		log.Fatal(err)
	}
	if _, err := run(ctx, c, kvstore.Config{}, g, int(*steps), os.Stdout); err != nil {
		log.Fatal(err)
	}
	if err := c.Close(); err != nil {
		log.Fatal(err)
	}
}

// run trains, and has rank 0 print and return the scores from start to end.
func run(ctx context.Context, c *tutti.Comm, config kvstore.Config, g *graph, steps int, out io.Writer) (scores []score, err error) {
	st, err := kvstore.Open(ctx, c, config)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, st.Close()) }()
	if err := st.InitTable(ctx, key, kvstore.Table{Width: width, Seed: 1, Normal: 0.05, Optimizer: kvstore.RowAdagrad(0.3)}); err != nil {
		return nil, err
	}
	ids := make([]uint64, max(walks/c.Size(), 2)*walkLength)
	rows, gradients := make([]float32, len(ids)*width), make([]float32, len(ids)*width)
	random := rand.New(rand.NewPCG(uint64(c.Rank()), 2))
	for step := 0; ; step++ {
		if c.Rank() == 0 && (step%max(steps/4, 1) == 0 || step == steps) {
			s, err := evaluate(ctx, st, g)
			if err != nil {
				return nil, err
			}
			scores = append(scores, s)
			fmt.Fprintf(out, "step %4d: %6d rows; %d held-out links: AUC %.3f, %4.1f%% in the top 10 of %d\n",
				step, s.rows, len(g.heldOut), s.auc, 100*s.top, decoys+1)
		}
		if step == steps {
			return scores, nil
		}
		for walk := range slices.Chunk(ids, walkLength) {
			g.walk(walk, random)
		}
		if err := st.PullRows(ctx, key, ids, tutti.Of(rows)); err != nil {
			return nil, err
		}
		differentiate(gradients, rows)
		if err := st.PushRows(ctx, key, ids, tutti.Of(gradients)); err != nil {
			return nil, err
		}
	}
}

func row(rows []float32, i int) *[width]float32 { return (*[width]float32)(rows[i*width:]) }

func dot(a, b *[width]float32) (sum float32) {
	for i := range a {
		sum += a[i] * b[i]
	}
	return sum
}

// differentiate takes the gradient of a logistic loss that pulls together the synsets of one walk, and pushes
// each away from as many of other walks.
func differentiate(gradients, rows []float32) {
	clear(gradients)
	pair := func(i, j int, label float64) {
		a, b, da, db := row(rows, i), row(rows, j), row(gradients, i), row(gradients, j)
		slope := float32(1/(1+math.Exp(float64(-dot(a, b)))) - label)
		for k := range a {
			da[k] += slope * b[k]
			db[k] += slope * a[k]
		}
	}
	n := len(rows) / width
	for i := range n {
		for ahead := 1; i%walkLength+ahead < walkLength; ahead++ {
			pair(i, i+ahead, 1)
			pair(i, (i+ahead*(walkLength+1))%n, 0)
		}
	}
}

// A score says how one end of a held-out link ranks the other among random synsets.
type score struct {
	auc  float64 // the share of those that it is ahead of
	top  float64 // how often it is among the first 10
	rows int     // in the table
}

func evaluate(ctx context.Context, st *kvstore.Store, g *graph) (s score, err error) {
	ids := slices.Clone(g.synsets)
	for _, l := range g.heldOut {
		ids = append(ids, l[:]...)
	}
	rows := make([]float32, len(ids)*width)
	if err := st.PeekRows(ctx, key, ids, tutti.Of(rows)); err != nil {
		return s, err
	}
	random := rand.New(rand.NewPCG(3, 3))
	for i := len(g.synsets); i < len(ids); i += 2 {
		ahead, own := 0, dot(row(rows, i), row(rows, i+1))
		for range decoys {
			if !(dot(row(rows, i), row(rows, random.IntN(len(g.synsets)))) < own) {
				ahead++
			}
		}
		if s.auc += 1 - float64(ahead)/decoys; ahead < 10 {
			s.top++
		}
	}
	stats, err := st.Stats(ctx, key)
	return score{s.auc / float64(len(g.heldOut)), s.top / float64(len(g.heldOut)), stats.Rows}, err
}
