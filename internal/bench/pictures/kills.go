package main

import (
	"fmt"
	"image/color"
	"os"
	"strings"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg/draw"
)

// course draws the loss over time, with the kills marked, from what scripts/measure-kills has written.
func course(path string) (*plot.Plot, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	var losses, kills plotter.XYs
	_, rows, _ := strings.Cut(string(text), "\n")
	for row := range strings.Lines(rows) {
		var at plotter.XY
		var ranks, killed int
		if _, err := fmt.Sscanf(row, "%f,%f,%d,%d", &at.X, &at.Y, &ranks, &killed); err != nil {
			return nil, fmt.Errorf("%s: %q: %w", path, row, err)
		}
		at.X /= 1000
		if losses = append(losses, at); killed == 1 {
			kills = append(kills, at)
		}
	}
	line, err := plotter.NewLine(losses)
	if err != nil {
		return nil, err
	}
	marks, err := plotter.NewScatter(kills)
	if err != nil {
		return nil, err
	}
	line.Color, marks.Color, marks.Shape, marks.Radius = blue, color.RGBA{213, 94, 0, 255}, draw.CrossGlyph{}, 4

	p := plot.New()
	p.Title.Text, p.X.Label.Text, p.Y.Label.Text = fmt.Sprintf("Training through %d kills", len(kills)), "seconds", "loss"
	p.Add(line, marks)
	p.Y.Min, p.Legend.Top = 0, true
	p.Legend.Add("kill -9", marks)
	return p, nil
}
