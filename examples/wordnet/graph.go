package main

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// A link joins two synsets, the lower id first. An id is the letter of a part of speech, and under it the
// synset's offset in that part's file.
type link [2]uint64

// A graph is synsets and their links, whatever their kind and direction.
type graph struct {
	synsets    []uint64 // those with a link
	neighbours map[uint64][]uint64
	heldOut    []link // not among the neighbours
}

// load reads the given parts of speech, and holds out one link in twenty. It leaves no synset without a link,
// since nothing could be learned of that one.
func load(dir string, parts ...string) (*graph, error) {
	var links []link
	for _, part := range parts {
		path := filepath.Join(dir, "data."+part)
		text, err := os.ReadFile(path)
		if err != nil {
			return nil, fmt.Errorf("%w; install WordNet with `sudo apt install wordnet-base`, or name its folder with -data", err)
		}
		for n, line := range strings.Split(strings.TrimPrefix(string(text), "\ufeff"), "\n") {
			if links, err = appendLinks(links, line); err != nil {
				return nil, fmt.Errorf("%s, line %d: %w", path, n+1, err)
			}
		}
	}
	slices.SortFunc(links, func(a, b link) int { return cmp.Or(cmp.Compare(a[0], b[0]), cmp.Compare(a[1], b[1])) })
	links = slices.Compact(links)
	degree := map[uint64]int{}
	for _, l := range links {
		degree[l[0]]++
		degree[l[1]]++
	}
	g, random := &graph{neighbours: map[uint64][]uint64{}}, rand.New(rand.NewPCG(1, 1))
	for _, i := range random.Perm(len(links)) {
		l := links[i]
		if len(g.heldOut) < len(links)/20 && degree[l[0]] > 1 && degree[l[1]] > 1 {
			degree[l[0]], degree[l[1]], g.heldOut = degree[l[0]]-1, degree[l[1]]-1, append(g.heldOut, l)
			continue
		}
		for end, id := range l {
			if g.neighbours[id] == nil {
				g.synsets = append(g.synsets, id)
			}
			g.neighbours[id] = append(g.neighbours[id], l[1-end])
		}
	}
	if len(g.heldOut) == 0 {
		return nil, fmt.Errorf("%s has too few links to hold any out", dir)
	}
	return g, nil
}

var errLine = errors.New("it is not a synset as WordNet's data files have them")

// appendLinks reads a line: offset, file, part, a count in hexadecimal and two fields for each word, then a
// count and four fields for each pointer. The licence's lines begin with a space.
func appendLinks(links []link, line string) ([]link, error) {
	line, _, _ = strings.Cut(line, "|")
	fields := strings.Fields(line)
	if len(fields) == 0 || line[0] == ' ' {
		return links, nil
	}
	number := func(at, base int) (n uint64) {
		err := errLine
		if at < len(fields) {
			n, err = strconv.ParseUint(fields[at], base, 32)
		}
		if err != nil {
			fields = nil
		}
		return n
	}
	id := func(offsetAt, partAt int) uint64 {
		offset := number(offsetAt, 10)
		if partAt >= len(fields) {
			fields = nil
			return 0
		}
		return uint64(strings.Replace(fields[partAt], "s", "a", 1)[0])<<32 | offset // a satellite is an adjective
	}
	from, at := id(0, 2), 4+2*int(number(3, 16))
	for i := range int(min(number(at, 10), uint64(len(fields)))) {
		if to := id(at+2+4*i, at+3+4*i); to != from {
			links = append(links, link{min(from, to), max(from, to)})
		}
	}
	if fields == nil {
		return nil, errLine
	}
	return links, nil
}

// walk fills ids with a random walk from a random synset.
func (g *graph) walk(ids []uint64, random *rand.Rand) {
	choices := g.synsets
	for i := range ids {
		ids[i] = choices[random.IntN(len(choices))]
		choices = g.neighbours[ids[i]]
	}
}
