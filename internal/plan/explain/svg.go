package explain

import (
	"bytes"
	"cmp"
	"fmt"
	"html"
	"slices"

	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/plan/simulate"
)

const (
	// A picture shows at most so many ranks, and their earliest events.
	drawnRanks  = 32
	drawnEvents = 4000

	// Its measures, in pixels.
	pictureWidth = 1100
	leftMargin   = 130
	rightMargin  = 40
	topMargin    = 70
	bottomMargin = 50
	rowHeight    = 32
)

const style = `<style>
text{font:12px sans-serif;fill:#222} .title{font-size:15px;font-weight:bold}
.host{fill:#f1f3f5} .row{stroke:#adb5bd} .tick{stroke:#dee2e6} .fold{fill:#2b8a3e} .copy{fill:#868e96}
.near{stroke:#1971c2;marker-end:url(#near)} .far{stroke:#e8590c;marker-end:url(#far)} line.near,line.far{opacity:.75}
</style>
<defs>
<marker id="near" viewBox="0 0 8 6" refX="8" refY="3" markerWidth="8" markerHeight="6" orient="auto"><path d="M0 0L8 3L0 6z" fill="#1971c2"/></marker>
<marker id="far" viewBox="0 0 8 6" refX="8" refY="3" markerWidth="8" markerHeight="6" orient="auto"><path d="M0 0L8 3L0 6z" fill="#e8590c"/></marker>
</defs>
`

// A picture has a row for each rank, and simulated time from left to right.
type picture struct {
	bytes.Buffer
	layout *plan.Layout
	rows   int // the last stands for all ranks past drawnRanks
	end    plan.Picoseconds
}

// SVG draws the simulated run of the chosen plans. Arrows are messages, and bars local work.
func (c *Call) SVG() ([]byte, error) {
	job := c.job
	job.Traced = drawnRanks
	r, err := simulate.Run(job)
	if err != nil {
		return nil, fmt.Errorf("%w; lower -n or --bytes for a picture", err)
	}
	title := fmt.Sprintf("%v: %s, %s", c, r.Algorithm, duration(r.Time))
	if r.Symmetric {
		title += " (what host 0 sends)"
	}
	events := r.Events
	slices.SortStableFunc(events, func(a, b simulate.Event) int { return cmp.Compare(a.End, b.End) })
	if len(events) > drawnEvents {
		events, title = events[:drawnEvents], title+" (the beginning)"
	}
	p := &picture{layout: job.Layout, rows: min(job.Layout.Ranks(), drawnRanks+1), end: 1000}
	if len(events) > 0 {
		p.end = max(p.end, events[len(events)-1].End)
	}
	p.printf(`<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d">`, pictureWidth, p.bottom()+bottomMargin)
	p.WriteString(style)
	p.printf(`<rect width="100%%" height="100%%" fill="#fff"/>`)
	p.printf(`<text class="title" x="10" y="24">%s</text>`, html.EscapeString(title))
	p.legend()
	p.ranks()
	p.axis()
	for _, e := range events {
		p.event(e)
	}
	p.printf(`</svg>`)
	return p.Bytes(), nil
}

func (p *picture) printf(format string, args ...any) { fmt.Fprintf(p, format+"\n", args...) }

func (p *picture) bottom() int    { return topMargin + p.rows*rowHeight }
func (p *picture) y(rank int) int { return topMargin + min(rank, drawnRanks)*rowHeight + rowHeight/2 }

func (p *picture) x(t plan.Picoseconds) float64 {
	return leftMargin + float64(float64(t)/float64(p.end)*(pictureWidth-leftMargin-rightMargin)) // never fused, so alike on all processors
}

func (p *picture) legend() {
	p.printf(`<path class="near" d="M10 46h30"/><text x="46" y="50">shared memory</text>`)
	p.printf(`<path class="far" d="M160 46h30"/><text x="196" y="50">network</text>`)
	p.printf(`<path class="fold" d="M270 42h30v8h-30z"/><text x="306" y="50">fold</text>`)
	p.printf(`<path class="copy" d="M360 42h30v8h-30z"/><text x="396" y="50">copy</text>`)
}

func (p *picture) ranks() {
	for rank := range p.rows {
		label, y := fmt.Sprintf("host %d, rank %d", p.layout.Host(rank), rank), p.y(rank)
		if rank == drawnRanks {
			label = "all other ranks"
		} else if p.layout.Host(rank)%2 == 0 {
			p.printf(`<rect class="host" y="%d" width="100%%" height="%d"/>`, y-rowHeight/2, rowHeight)
		}
		p.printf(`<text x="10" y="%d">%s</text>`, y+4, label)
		p.printf(`<path class="row" d="M%d %dH%d"/>`, leftMargin, y, pictureWidth-rightMargin)
	}
}

// axis marks round times, at most ten of them.
func (p *picture) axis() {
	step := plan.Picoseconds(1000)
	for i := 0; p.end/step > 9; i++ {
		step = step * [...]plan.Picoseconds{4, 5, 4}[i%3] / 2 // 1, 2, 5, 10
	}
	for t := plan.Picoseconds(0); t <= p.end; t += step {
		p.printf(`<path class="tick" d="M%.1f %dV%d"/>`, p.x(t), topMargin, p.bottom()+6)
		p.printf(`<text x="%.1f" y="%d" text-anchor="middle">%s</text>`, p.x(t), p.bottom()+22, duration(t.Duration()))
	}
}

func (p *picture) event(e simulate.Event) {
	from, to := p.x(e.Start), p.x(e.End)
	if e.Kind != plan.Send {
		class := map[plan.Kind]string{plan.Fold: "fold", plan.Copy: "copy"}[e.Kind]
		p.printf(`<rect class="%s" x="%.1f" y="%d" width="%.1f" height="8"><title>%[1]s %[5]s</title></rect>`,
			class, from, p.y(e.Rank)-4, max(to-from, 2), size(e.Bytes))
		return
	}
	class := "near"
	if p.layout.Host(e.Rank) != p.layout.Host(e.Peer) {
		class = "far"
	}
	p.printf(`<line class="%s" x1="%.1f" y1="%d" x2="%.1f" y2="%d"><title>%s from %d to %d</title></line>`,
		class, from, p.y(e.Rank), to, p.y(e.Peer), size(e.Bytes), e.Rank, e.Peer)
}
