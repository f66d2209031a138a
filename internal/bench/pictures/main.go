// Command pictures draws the manual's pictures from the tables of docs/performance.md, so that the two cannot disagree.
// go generate runs it in the folder docs.
package main

import (
	"errors"
	"fmt"
	"log"
	"os"
	"strconv"
	"strings"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/vg"

	"github.com/tutti/tutti/internal/bench/chart"
)

func main() {
	log.SetFlags(0)
	if err := run(); err != nil {
		log.Fatal("pictures: ", err)
	}
}

func run() error {
	page, err := os.ReadFile("performance.md")
	if err != nil {
		return err
	}
	steps, errSteps := readTable(string(page), "training step, ms")
	ordinary, errOrdinary := readTable(string(page), "with Go slices")
	shared, errShared := readTable(string(page), "with `Alloc` memory")
	if err := errors.Join(errSteps, errOrdinary, errShared); err != nil {
		return err
	}
	againstMPI := func(call string) []series {
		return []series{{"ordinary memory", blue, ordinary.row(call)}, {"Alloc memory", green, shared.row(call)}}
	}

	left, errLeft := bars("A PyTorch training step (lower is better)", "milliseconds", "%.1f", steps.rows,
		series{"tutti", blue, steps.column("tutti")}, series{"Gloo", grey, steps.column("Gloo")})
	right, errRight := bars("tutti's all-reduce (higher is better)", "speed, relative to the best MPI", "%.2f",
		ordinary.columns, againstMPI("all_reduce")...)
	kills, errKills := course("images/kills.csv")
	if err := errors.Join(errLeft, errRight, errKills); err != nil {
		return err
	}
	right.Legend.Add("the best MPI", addParity(right))

	const across = 5
	var grid [][]*plot.Plot
	for i, call := range ordinary.rows {
		p, err := lines(call, ordinary.columns, i == 0, againstMPI(call)...)
		if err != nil {
			return err
		}
		if i%across == 0 {
			grid = append(grid, make([]*plot.Plot, across))
		}
		grid[i/across][i%across] = p
	}
	return errors.Join(
		chart.Save("images/headline.svg", 3.6*vg.Inch, [][]*plot.Plot{{left, right, kills}}),
		chart.Save("images/kills.svg", 3*vg.Inch, [][]*plot.Plot{{kills}}),
		chart.Save("images/collectives.svg", 4.6*vg.Inch, grid))
}

// A table is a Markdown table of numbers, with a name for each row and column.
type table struct {
	rows, columns []string
	cells         map[[2]string]float64
}

// readTable reads the table whose top left cell is corner.
func readTable(page, corner string) (table, error) {
	_, text, found := strings.Cut(page, "\n| "+corner+" |")
	if !found {
		return table{}, fmt.Errorf("no table begins with %q", corner)
	}
	split := func(line string) []string {
		return strings.Split(strings.Trim(strings.ReplaceAll(line, "`", ""), "| \n"), " | ")
	}
	text, _, _ = strings.Cut(text, "\n\n")
	header, text, _ := strings.Cut(text, "\n")
	_, text, _ = strings.Cut(text, "\n") // the rule
	t := table{columns: split(header), cells: map[[2]string]float64{}}
	for line := range strings.Lines(text) {
		cells := split(line)
		if len(cells) != 1+len(t.columns) {
			return table{}, fmt.Errorf("the table %q has a row of the wrong length: %s", corner, line)
		}
		t.rows = append(t.rows, cells[0])
		for i, column := range t.columns {
			value, err := strconv.ParseFloat(cells[1+i], 64)
			if err != nil {
				return table{}, fmt.Errorf("the table %q: %w", corner, err)
			}
			t.cells[[2]string{cells[0], column}] = value
		}
	}
	return t, nil
}

// row and column return nothing for a name that the table lacks.
func (t table) row(name string) []float64    { return t.pick([]string{name}, t.columns) }
func (t table) column(name string) []float64 { return t.pick(t.rows, []string{name}) }

func (t table) pick(rows, columns []string) (values []float64) {
	for _, row := range rows {
		for _, column := range columns {
			if value, ok := t.cells[[2]string{row, column}]; ok {
				values = append(values, value)
			}
		}
	}
	return values
}
