package main

import (
	"fmt"
	"image/color"
	"strings"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/plotutil"
	"gonum.org/v1/plot/text"
	"gonum.org/v1/plot/vg"
)

var (
	blue  = color.RGBA{0, 114, 178, 255}
	green = color.RGBA{0, 158, 115, 255}
	grey  = color.Gray{Y: 110}
)

// A series has one value for each name on a panel's horizontal axis.
type series struct {
	name   string
	color  color.Color
	values []float64
}

func (s series) points(names []string) (points plotter.XYs, err error) {
	if len(s.values) != len(names) {
		return nil, fmt.Errorf("%s has %d figures for %q", s.name, len(s.values), names)
	}
	for i, value := range s.values {
		points = append(points, plotter.XY{X: float64(i), Y: value})
	}
	return points, nil
}

func newPanel(title string, names []string) *plot.Plot {
	p := plot.New()
	p.Title.Text = title
	p.Legend.Top, p.Legend.Left, p.Legend.Padding = true, true, 2
	p.NominalX(names...)
	p.X.Min, p.X.Max = -0.5, float64(len(names))-0.5
	return p
}

// bars draws a group of bars for each name, and writes each one's value into it.
func bars(title, unit, format string, names []string, all ...series) (*plot.Plot, error) {
	width := vg.Length(90 / len(names))
	p := newPanel(title, names)
	p.Y.Label.Text = unit
	for i, s := range all {
		labelled := plotter.XYLabels{}
		for _, value := range s.values {
			labelled.Labels = append(labelled.Labels, fmt.Sprintf(format, value))
		}
		var err error
		if labelled.XYs, err = s.points(names); err != nil {
			return nil, err
		}
		labels, err := plotter.NewLabels(labelled)
		if err != nil {
			return nil, err
		}
		chart, err := plotter.NewBarChart(plotter.Values(s.values), width)
		if err != nil {
			return nil, err
		}
		chart.Color, chart.LineStyle.Width, chart.Offset = s.color, 0, width*vg.Length(2*i-len(all)+1)/2
		labels.Offset = vg.Point{X: chart.Offset, Y: -13}
		for j := range labels.TextStyle {
			labels.TextStyle[j].XAlign, labels.TextStyle[j].Color = text.XCenter, color.White
			labels.TextStyle[j].Font.Size = 9
		}
		p.Add(chart, labels)
		p.Legend.Add(s.name, chart)
	}
	return p, nil
}

// lines draws ratios on a logarithmic scale, on which a gain and an equal loss look alike.
func lines(title string, names []string, legend bool, all ...series) (*plot.Plot, error) {
	short := strings.NewReplacer(" ", "", "iB", "").Replace(strings.Join(names, ",")) // 64 KiB becomes 64K
	p := newPanel(title, strings.Split(short, ","))
	p.Legend.TextStyle.Font.Size = 10
	p.Y.Scale, p.Y.Min, p.Y.Max = plot.LogScale{}, 0.2, 5
	var ticks plot.ConstantTicks
	for ratio := 0.25; ratio < p.Y.Max; ratio *= 2 {
		ticks = append(ticks, plot.Tick{Value: ratio, Label: fmt.Sprint(ratio, "×")})
	}
	p.Y.Tick.Marker = ticks
	if parity := addParity(p); legend {
		p.Legend.Top, p.Legend.Left = false, false
		p.Legend.Add("the best MPI", parity)
	}
	for i, s := range all {
		points, err := s.points(names)
		if err != nil {
			return nil, err
		}
		line, marks, err := plotter.NewLinePoints(points)
		if err != nil {
			return nil, err
		}
		line.Color, line.Width, marks.Color, marks.Shape = s.color, 1.5, s.color, plotutil.Shape(i)
		if p.Add(line, marks); legend {
			p.Legend.Add(s.name, line, marks)
		}
	}
	return p, nil
}

// addParity draws a dashed line where a ratio is 1.
func addParity(p *plot.Plot) *plotter.Function {
	line := plotter.NewFunction(func(float64) float64 { return 1 })
	line.Samples, line.Dashes = 2, []vg.Length{4, 3}
	p.Add(line)
	return line
}
