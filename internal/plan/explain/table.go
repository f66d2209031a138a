package explain

import (
	"errors"
	"fmt"
	"io"
	"strconv"
	"time"

	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/plan/simulate"
)

// alternativeBudget is the most steps to simulate for an algorithm that was not chosen. It takes
// about a second.
const alternativeBudget = simulate.DefaultBudget / 10

// Table writes what the cost model and the simulation say of each algorithm that applies, a row as
// soon as it is known.
func (c *Call) Table(w io.Writer) error {
	chosen := c.build(0).Algorithm
	fmt.Fprintf(w, "%v: %s\n", c, chosen)
	if sliced(c.job.Request.Operation) && c.bytes > plan.Slice {
		fmt.Fprintf(w, "It runs as %d plans of up to %s. The figures are for the first.\n", (c.bytes-1)/plan.Slice+1, size(plan.Slice))
	}
	const row = "%1s %-28s %10v %10v %7v %6v %10v %10v %10v\n"
	fmt.Fprintf(w, "\n"+row, "", "algorithm", "predicted", "simulated", "steps", "peers", "sent", "on a link", "scratch")
	var symmetric, skipped bool
	for _, e := range c.estimates() {
		job, mark := c.job, "*"
		if job.Policy.Force = e.Algorithm; e.Algorithm != chosen {
			job.Budget, mark = alternativeBudget, ""
		}
		r, err := simulate.Run(job)
		switch {
		case errors.Is(err, simulate.ErrTooLarge):
			skipped = true
			fmt.Fprintf(w, row, mark, e.Algorithm, duration(e.Time), "-", "-", "-", "-", "-", "-")
		case err != nil:
			return fmt.Errorf("simulating %s: %w", e.Algorithm, err)
		default:
			simulated := duration(r.Time)
			if r.Symmetric {
				symmetric, simulated = true, "~"+simulated
			}
			fmt.Fprintf(w, row, mark, e.Algorithm, duration(e.Time), simulated, r.Steps, r.Peers, size(r.Sent), size(r.Wire), size(r.Scratch))
		}
	}
	fmt.Fprint(w, "\n* runs. Steps, peers and bytes are those of the busiest rank, or of the busiest host's link.\n")
	if symmetric {
		fmt.Fprint(w, "~ one host's plans, played against copies of themselves.\n")
	}
	if skipped {
		fmt.Fprint(w, "- too many steps to simulate; the one named by --algorithm may have ten times as many.\n")
	}
	return nil
}

// scaled writes a value with three digits, in the greatest unit that it reaches.
func scaled(value, step float64, units ...string) string {
	for ; value >= step && len(units) > 1; units = units[1:] {
		value /= step
	}
	if value >= 100 {
		return fmt.Sprintf("%.0f %s", value, units[0])
	}
	return strconv.FormatFloat(value, 'g', 3, 64) + " " + units[0]
}

func size(bytes int) string { return scaled(float64(bytes), 1024, "B", "KiB", "MiB", "GiB", "TiB") }

func duration(d time.Duration) string { return scaled(float64(d), 1000, "ns", "µs", "ms", "s") }
