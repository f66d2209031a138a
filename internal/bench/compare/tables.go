//go:build linux

package main

import (
	"fmt"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/tutti/tutti/internal/bench"
)

// judge counts a figure that has an aim, and returns it in bold if it misses that.
func (r *run) judge(figure string, met bool) string {
	if met {
		r.met++
		return figure
	}
	r.missed++
	return "**" + figure + "**"
}

// fastest returns the runs of the peer with the lowest median, or nil if none of them was timed.
func (res result) fastest(peers []*peer) (best []float64) {
	for _, p := range peers {
		if times := res.times[p]; times != nil && (best == nil || bench.Median(times) < bench.Median(best)) {
			best = times
		}
	}
	return best
}

func (r *run) printSuite(s suite, cores int, results []result) {
	setting := fmt.Sprintf("%d ranks on %d cores", s.ranks, cores)
	for _, t := range s.tables {
		if results[0].fastest(t.subject.peers) == nil {
			continue
		}
		head := []string{"operation", "size", "data"}
		for _, c := range r.columns(t) {
			head = append(head, c.name)
		}
		rows := [][]string{append(head, "ratio", "range", "aim")}
		for _, res := range results {
			rows = append(rows, slices.Concat(res.labels(len(s.operations) > 1), r.cells(t, res)))
		}
		r.printTable(t.title+" ("+setting+")", rows)
	}
	if r.Each {
		r.printEach(s, setting, results)
	}
}

func (res result) labels(withOperation bool) []string {
	labels := []string{"", res.order.size.String(), ""}
	if res.order.data != training {
		labels[2] = dataNames[res.order.data]
	}
	if withOperation {
		labels[0] = res.order.operation
	}
	return labels
}

// cells returns a table's times for one order and, if a rival was timed, how tutti compares.
func (r *run) cells(t table, res result) (cells []string) {
	for _, c := range r.columns(t) {
		cells = append(cells, median(res.fastest(c.peers)))
	}
	ours, theirs := res.fastest(t.subject.peers), res.fastest(t.rivals.peers)
	if theirs == nil {
		return append(cells, "", "", "")
	}
	var ratios []float64
	for i := range ours {
		ratios = append(ratios, theirs[i]/ours[i])
	}
	slices.Sort(ratios)
	quarter := len(ratios) / 4
	ratio, aim := bench.Median(theirs)/bench.Median(ours), t.aims.at(res.order.size)
	return append(cells, r.judge(fmt.Sprintf("%.2f", ratio), ratio >= aim),
		fmt.Sprintf("%.2f–%.2f", ratios[quarter], ratios[len(ratios)-1-quarter]), fmt.Sprintf("%.2g", aim))
}

func (r *run) printEach(s suite, setting string, results []result) {
	head := []string{"operation", "size", "data"}
	peers := r.peers(s)
	for _, p := range peers {
		head = append(head, p.name)
	}
	rows := [][]string{head}
	for _, res := range results {
		row := res.labels(true)
		for _, p := range peers {
			row = append(row, median(res.times[p]))
		}
		rows = append(rows, row)
	}
	r.printTable("Each program of "+s.name+" ("+setting+")", rows)
}

// median gives the middle of some times to three digits, or all that are before the point.
func median(times []float64) string {
	if times == nil {
		return ""
	}
	middle := bench.Median(times)
	return fmt.Sprintf("%.*f", max(0, min(3, 2-int(math.Floor(math.Log10(middle))))), middle)
}

// printTable prints rows under the first, aligned, and without the columns that are empty.
func (r *run) printTable(title string, rows [][]string) {
	lines := make([]string, len(rows)+1)
	for col := range rows[0] {
		if !slices.ContainsFunc(rows[1:], func(row []string) bool { return row[col] != "" }) {
			continue
		}
		width := 3
		for _, row := range rows {
			width = max(width, utf8.RuneCountInString(row[col]))
		}
		lines[0] += fmt.Sprintf("| %*s ", width, rows[0][col])
		lines[1] += "| " + strings.Repeat("-", width-1) + ": "
		for i, row := range rows[1:] {
			lines[i+2] += fmt.Sprintf("| %*s ", width, row[col])
		}
	}
	fmt.Fprintf(r.out, "\n### %s\n\n%s|\n", title, strings.Join(lines, "|\n"))
	r.tables++
}

// printMachine says what the figures belong to.
func (r *run) printMachine() {
	cpuinfo, _ := os.ReadFile("/proc/cpuinfo") // a fact that cannot be found is left out
	facts := []string{match(`model name\s*: (.*)`, cpuinfo), fmt.Sprintf("%d cores", len(r.CPUs)), runtime.Version()}
	for _, mpi := range [][3]string{{"Open MPI", r.OpenMPI, "ompi_info"}, {"MPICH", r.MPICH, "mpichversion"}} {
		out, _ := exec.Command(filepath.Join(mpi[1], "bin", mpi[2]), "--version").Output()
		if version := match(`(\d+\.\d+\.\d+)`, out); version != "" {
			facts = append(facts, mpi[0]+" "+version)
		}
	}
	fmt.Fprintf(r.out, "%s.\n", strings.Join(slices.DeleteFunc(facts, func(s string) bool { return s == "" }), ", "))
	fmt.Fprintf(r.out, "Microseconds on the slowest rank, median of %d runs. The ratio is the best rival's time over tutti's,\n"+
		"and its range is that of the middle half of the runs. A figure that misses its aim is bold.\n", r.Runs)
	for _, setting := range os.Environ() {
		if strings.HasPrefix(setting, "TUTTI_") && !strings.Contains(setting, "TOKEN=") {
			fmt.Fprintf(r.out, "**Not tutti's defaults:** `%s`.\n", setting)
		}
	}
}

func match(pattern string, text []byte) string {
	if found := regexp.MustCompile(pattern).FindSubmatch(text); found != nil {
		return string(found[1])
	}
	return ""
}
