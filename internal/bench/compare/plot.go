//go:build linux

package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/tutti/tutti/internal/bench"
	"github.com/tutti/tutti/internal/bench/chart"
)

// plotCommand makes the README's picture and ratios from what a comparison has printed, so that both are of one run.
type plotCommand struct {
	Picture string `arg:"" help:"The .svg, .png or .pdf file to draw."`
	Data    string `default:"training" enum:"training,unchanged,fresh" help:"Which rows to take: those of the suite training, or one kind of those of allreduce."`
}

func (p *plotCommand) Run() error {
	if err := chart.CheckPath(p.Picture); err != nil {
		return err
	}
	output, err := io.ReadAll(os.Stdin)
	if err != nil {
		return err
	}
	rows, ratios, err := headline(string(output), p.Data)
	if err != nil {
		return err
	}
	(&run{out: os.Stdout}).printTable("The best rival's time over tutti's", ratios)
	return chart.Draw(p.Picture, fmt.Sprintf("All-reduce of float32 between %d processes of one host", rows[0].Ranks), rows)
}

// headline reads the all-reduce tables. It returns the times of tutti and of its best rival, and their ratios.
func headline(output, data string) (rows []bench.Row, ratios [][]string, err error) {
	all := suites()
	s := all[slices.IndexFunc(all, func(s suite) bool { return s.training == (data == dataNames[training]) })]
	ratios = [][]string{nil}
	for i, t := range s.tables {
		_, memory, _ := strings.Cut(t.title, ", ")
		sizes, ratio := []string{"buffers"}, []string{memory}
		for _, cells := range readTable(output, t.title) {
			if !s.training && cells["data"] != data {
				continue
			}
			var size bench.Size
			ours, ourErr := strconv.ParseFloat(cells[t.subject.name], 64)
			theirs, theirErr := strconv.ParseFloat(cells[t.rivals.name], 64)
			if errors.Join(size.UnmarshalText([]byte(cells["size"])), ourErr, theirErr) != nil {
				return nil, nil, fmt.Errorf("a row of %q lacks its size, tutti's time or a rival's: %v", t.title, cells)
			}
			add := func(name string, us float64) {
				result := bench.NewResult(int(size), us, 2*float64(s.ranks-1)/float64(s.ranks), 0)
				rows = append(rows, bench.Row{Ranks: s.ranks, Bytes: int(size), Result: result, Extra: []bench.Field{{Value: name}}})
			}
			if i == 0 { // each table has the same rivals
				add("the best MPI", theirs)
			}
			add("tutti, "+strings.Trim(memory, "`"), ours)
			sizes, ratio = append(sizes, cells["size"]), append(ratio, strings.Trim(cells["ratio"], "*"))
		}
		if len(ratio) == 1 {
			return nil, nil, fmt.Errorf("the input has no table %q with %s data; give it the output of make compare ARGS=%s", t.title, data, s.name)
		} else if i > 0 && !slices.Equal(sizes, ratios[0]) {
			return nil, nil, errors.New("the tables have different sizes, so they are not of one run")
		}
		ratios[0] = sizes
		ratios = append(ratios, ratio)
	}
	return rows, ratios, nil
}

// readTable undoes printTable. It returns each row's cells, by the names of their columns.
func readTable(output, title string) (rows []map[string]string) {
	_, text, _ := strings.Cut(output, "### "+title+" (")
	text, _, _ = strings.Cut(text, "###")
	var head []string
	for line := range strings.Lines(text) {
		switch cells := strings.Split(line, "|"); {
		case len(cells) == 1 || strings.Contains(line, "-:"):
		case head == nil:
			head = cells
		default:
			row := map[string]string{}
			for i := range min(len(head), len(cells)) {
				row[strings.TrimSpace(head[i])] = strings.TrimSpace(cells[i])
			}
			rows = append(rows, row)
		}
	}
	return rows
}
