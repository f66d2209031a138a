// Package chart draws the rows of a benchmark.
package chart

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"image/color"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/plotutil"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"

	"github.com/tutti/tutti/internal/bench"
)

var formats = []string{"svg", "png", "pdf"}

// palette stays apart for readers who confuse red and green. Shapes differ too.
var palette = []color.RGBA{
	{0, 114, 178, 255}, {213, 94, 0, 255}, {0, 0, 0, 255}, {0, 158, 115, 255}, {204, 121, 167, 255},
	{230, 159, 0, 255}, {86, 180, 233, 255}, {136, 34, 85, 255}, {153, 153, 51, 255}, {120, 120, 120, 255},
}

// CheckPath reports why Draw could not write path, so that nobody waits for a benchmark first.
func CheckPath(path string) error {
	if !slices.Contains(formats, format(path)) {
		return fmt.Errorf("cannot plot to %q: its name must end in .%s", path, strings.Join(formats, ", ."))
	}
	if info, err := os.Stat(filepath.Dir(path)); err != nil || !info.IsDir() {
		return fmt.Errorf("cannot plot to %q: there is no folder %q", path, filepath.Dir(path))
	}
	return nil
}

func format(path string) string { return strings.ToLower(strings.TrimPrefix(filepath.Ext(path), ".")) }

// Draw plots rows against their size, in two panels: time and bandwidth or, if the rows have both
// unchanged and fresh data, the bandwidth with each. An empty title stands for the first row's.
func Draw(path, title string, rows []bench.Row) error {
	rows = slices.DeleteFunc(slices.Clone(rows), func(r bench.Row) bool { return r.Bytes == 0 || r.Time <= 0 })
	if len(rows) == 0 {
		return errors.New("there is nothing to plot: no row has a size")
	}
	plots, err := panels(cmp.Or(title, rows[0].Title()), rows)
	if err != nil {
		return err
	}
	return Save(path, 4.8*vg.Inch, [][]*plot.Plot{plots})
}

// Save writes rows of panels, all equally long, as one picture. A nil panel leaves a gap.
func Save(path string, height vg.Length, grid [][]*plot.Plot) error {
	canvas, err := draw.NewFormattedCanvas(12*vg.Inch, height, format(path))
	if err != nil {
		return err
	}
	page := draw.New(canvas)
	page.SetColor(color.White)
	page.Fill(page.Rectangle.Path())
	const margin = 12
	tiles := draw.Tiles{
		Rows: len(grid), Cols: len(grid[0]), PadX: 2 * margin, PadY: margin,
		PadTop: margin, PadBottom: margin, PadLeft: margin, PadRight: margin,
	}
	for i, row := range plot.Align(grid, tiles, page) {
		for j, tile := range row {
			if p := grid[i][j]; p != nil {
				p.Draw(tile)
			}
		}
	}
	var image bytes.Buffer
	if _, err := canvas.WriteTo(&image); err != nil {
		return err
	}
	return os.WriteFile(path, image.Bytes(), 0o666)
}

func panels(title string, rows []bench.Row) ([]*plot.Plot, error) {
	with := func(data string) []bench.Row {
		return slices.DeleteFunc(slices.Clone(rows), func(r bench.Row) bool { return r.Data != data })
	}
	bandwidth := func(r bench.Result) float64 { return r.BusBW }
	if unchanged, fresh := with("unchanged"), with("fresh"); len(unchanged) > 0 && len(fresh) > 0 {
		left, leftErr := panel("Untouched data", "GB/s", unchanged, bandwidth)
		right, rightErr := panel("The sender writes, the receiver reads", "GB/s", fresh, bandwidth)
		left.Y.Min, right.Y.Min = 0, 0
		left.Y.Max *= 1.1
		right.Y.Max *= 1.1
		return []*plot.Plot{left, right}, errors.Join(leftErr, rightErr)
	}
	left, leftErr := panel(title, "time (µs)", rows, func(r bench.Result) float64 { return r.Time })
	left.Y.Scale, left.Y.Tick.Marker = plot.LogScale{}, plot.LogTicks{Prec: -1}
	left.Y.Min, left.Y.Max = left.Y.Min/2, left.Y.Max*2
	right, rightErr := panel("", "bus bandwidth (GB/s)", rows, bandwidth)
	right.Y.Min = 0
	return []*plot.Plot{left, right}, errors.Join(leftErr, rightErr)
}

func panel(title, label string, rows []bench.Row, value func(bench.Result) float64) (*plot.Plot, error) {
	p := plot.New()
	p.Title.Text, p.X.Label.Text, p.Y.Label.Text = title, "size", label
	p.X.Scale, p.X.Tick.Marker = plot.LogScale{}, sizeTicks(rows)
	p.Legend.Top, p.Legend.Left, p.Legend.TextStyle.Font.Size = true, true, 9
	grid := plotter.NewGrid()
	grid.Vertical.Color, grid.Horizontal.Color = color.Gray{Y: 225}, color.Gray{Y: 225}
	p.Add(grid)

	names, points := series(rows, value)
	for i, name := range names {
		line, marks, err := plotter.NewLinePoints(points[name])
		if err != nil {
			return p, err
		}
		line.Color, line.Width = palette[i%len(palette)], 1.5
		marks.Color, marks.Shape = line.Color, plotutil.Shape(i)
		p.Add(line, marks)
		p.Legend.Add(name, line, marks)
	}
	p.X.Min, p.X.Max = p.X.Min/1.2, p.X.Max*1.2
	return p, nil
}

// series sorts rows into lines, and returns their names in the order of the rows.
func series(rows []bench.Row, value func(bench.Result) float64) (names []string, points map[string]plotter.XYs) {
	points = map[string]plotter.XYs{}
	add := func(name string, row bench.Row, result bench.Result) {
		if points[name] == nil {
			names = append(names, name)
		}
		points[name] = append(points[name], plotter.XY{X: float64(row.Bytes), Y: value(result)})
	}
	for _, row := range rows {
		var words []string
		for _, field := range row.Extra {
			if word, ok := field.Value.(string); ok {
				words = append(words, word)
			}
		}
		if row.InPlace != nil {
			add(strings.Join(append(words, "out of place"), ", "), row, row.Result)
			add(strings.Join(append(words, "in place"), ", "), row, *row.InPlace)
			continue
		}
		if len(words) == 0 {
			words = []string{row.Operation}
		}
		add(strings.Join(words, ", "), row, row.Result)
	}
	return names, points
}

// sizeTicks marks each size, and labels as many as fit.
func sizeTicks(rows []bench.Row) (ticks plot.ConstantTicks) {
	var sizes []int
	for _, row := range rows {
		sizes = append(sizes, row.Bytes)
	}
	slices.Sort(sizes)
	sizes = slices.Compact(sizes)
	const gaps = 9 // between labels, at most
	apart, next := math.Pow(float64(sizes[len(sizes)-1])/float64(sizes[0]), 1.0/gaps), 0.0
	for _, size := range sizes {
		tick := plot.Tick{Value: float64(size)}
		if tick.Value >= next {
			tick.Label, next = bench.Size(size).String(), tick.Value*apart
		}
		ticks = append(ticks, tick)
	}
	return ticks
}
