package doctor

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/bridge"
)

// Job is Host for all hosts of a job, followed by a table of the links between them. All ranks call it, and rank 0
// prints.
func Job(ctx context.Context, comm *tutti.Comm, w io.Writer) error {
	speakers := speakersOf(comm)
	var own report
	if slices.Contains(speakers, comm.Rank()) {
		own.Findings = examine()
	}
	var err error
	if own.Links, err = measureLinks(ctx, comm, speakers); err != nil {
		return err
	}
	reports, err := gather(ctx, comm, own)
	if err != nil || comm.Rank() != 0 {
		return err
	}
	name := func(rank int) string {
		return fmt.Sprintf("%s (rank %d)", bridge.Engine(comm).Member(rank).Host, rank)
	}
	var text strings.Builder
	var links []link
	for _, rank := range speakers {
		fmt.Fprintf(&text, "%s\n%s\n", name(rank), unlike(reports[rank].Findings, reports[0].Findings, rank == 0))
		links = append(links, reports[rank].Links...)
	}
	printLinks(&text, links, name)
	_, err = io.WriteString(w, text.String())
	return err
}

// report is what one rank has found.
type report struct {
	Findings string
	Links    []link
}

// speakersOf returns the first rank of each host or, in a job on one host, its first two ranks.
func speakersOf(comm *tutti.Comm) (ranks []int) {
	seen := map[int]bool{}
	for rank := range comm.Size() {
		if node := bridge.Engine(comm).Member(rank).Node; !seen[node] {
			seen[node], ranks = true, append(ranks, rank)
		}
	}
	if len(ranks) == 1 && comm.Size() > 1 {
		ranks = append(ranks, 1)
	}
	return ranks
}

// gather returns all ranks' reports on rank 0.
func gather(ctx context.Context, comm *tutti.Comm, own report) ([]report, error) {
	data, err := json.Marshal(own)
	if err != nil {
		return nil, err
	}
	sizes := make([]int, comm.Size())
	if err := comm.AllGather(ctx, tutti.Of(sizes), tutti.Of([]int{len(data)})); err != nil {
		return nil, err
	}
	if comm.Rank() != 0 {
		return nil, comm.GatherV(ctx, tutti.Buffer{}, tutti.Of(data), nil, 0)
	}
	total := 0
	for _, size := range sizes {
		total += size
	}
	all := make([]byte, total)
	err = comm.GatherV(ctx, tutti.Of(all), tutti.Of(data), sizes, 0)
	reports := make([]report, len(sizes))
	for i := 0; i < len(sizes) && err == nil; i++ {
		err = json.Unmarshal(all[:sizes[i]], &reports[i])
		all = all[sizes[i]:]
	}
	return reports, err
}

// unlike returns the lines of findings that rank 0's lack, so that the odd host of many stands out.
func unlike(findings, first string, isFirst bool) string {
	if isFirst {
		return findings
	}
	var lines strings.Builder
	for line := range strings.Lines(findings) {
		if !strings.Contains(first, line) {
			lines.WriteString(line)
		}
	}
	if lines.Len() == 0 {
		return "  as rank 0\n"
	}
	return lines.String() + "  the rest as rank 0\n"
}

// A link is slow if it falls this far behind the job's best.
const (
	slowBandwidth = 2 // times less
	slowLatency   = 5 // times more, and at least:
	slowFloor     = 200 * time.Microsecond
)

func printLinks(w io.Writer, links []link, name func(rank int) string) {
	if len(links) == 0 {
		return
	}
	fastest, quickest := 0.0, links[0].Latency
	for _, l := range links {
		fastest, quickest = max(fastest, l.Bandwidth), min(quickest, l.Latency)
	}
	slices.SortStableFunc(links, func(a, b link) int { return slices.Compare([]int{a.From, a.To}, []int{b.From, b.To}) })
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "from\tto\ttransport\tlatency\tbandwidth")
	for _, l := range links {
		mark := ""
		if l.Bandwidth*slowBandwidth < fastest {
			mark = fmt.Sprintf("\tSLOW: %.2g%% of the best bandwidth", 100*l.Bandwidth/fastest)
		} else if l.Latency > max(slowLatency*quickest, slowFloor) {
			mark = fmt.Sprintf("\tSLOW: %.0f times the best latency", float64(l.Latency)/float64(quickest))
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%.1f µs\t%.2f Gbit/s%s\n", name(l.From), name(l.To), l.Transport,
			l.Latency.Seconds()*1e6, l.Bandwidth*8/1e9, mark)
	}
	_ = table.Flush()
}
