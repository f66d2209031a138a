package bench

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"strings"
)

// A Row is the measurement of one size.
type Row struct {
	Operation string `json:"operation"`
	Ranks     int    `json:"ranks"`
	Bytes     int    `json:"bytes"`
	Count     int    `json:"count"` // elements in one rank's block
	Type      string `json:"type,omitempty"`
	Op        string `json:"op,omitempty"`
	Root      *int   `json:"root,omitempty"`
	Result
	InPlace   *Result `json:"in_place,omitempty"`
	Transport string  `json:"transport"`
	Algorithm string  `json:"algorithm,omitempty"`
	Memory    string  `json:"memory,omitempty"`
	Data      string  `json:"data,omitempty"` // "unchanged" or "fresh"
	Extra     []Field `json:"-"`
}

// A Field is a column that only some benchmarks have. Its value is a string, an int or a float64.
type Field struct {
	Name  string
	Value any
}

// A Result is the speed of a call, and how many wrong values it gave.
type Result struct {
	Time  float64 `json:"time_us"`
	AlgBW float64 `json:"algbw_gbs"`
	BusBW float64 `json:"busbw_gbs"`
	Wrong int     `json:"wrong"`
}

// NewResult works out the bandwidths of a call that took us microseconds.
func NewResult(bytes int, us, busFactor float64, wrong int) Result {
	r := Result{Time: us, Wrong: wrong}
	if us > 0 {
		r.AlgBW = float64(bytes) / us / 1e3
		r.BusBW = r.AlgBW * busFactor
	}
	return r
}

// A Report prints rows as they come: as a table with the columns of nccl-tests, or as JSON lines.
type Report struct {
	Out  io.Writer
	JSON bool
	Rows []Row // all that were added; none except on rank 0

	silent bool
	err    error
}

// Add prints a row. All rows of a report have the same extra fields.
func (r *Report) Add(row Row) {
	if r.silent {
		return
	}
	if r.JSON {
		r.printJSON(row)
	} else {
		r.printColumns(row)
	}
	r.Rows = append(r.Rows, row)
}

// Note prints a remark in the table.
func (r *Report) Note(text string) {
	if !r.silent && !r.JSON {
		r.printf("# %s\n", text)
	}
}

// finish sums up, and fails if a value was wrong.
func (r *Report) finish() error {
	if len(r.Rows) == 0 {
		return r.err
	}
	var wrong, results int
	var busBW float64
	for _, row := range r.Rows {
		for _, result := range row.results() {
			wrong, busBW, results = wrong+result.Wrong, busBW+result.BusBW, results+1
		}
	}
	verdict := "OK"
	if wrong > 0 {
		verdict = "FAILED"
	}
	r.Note(fmt.Sprintf("Out of bounds values : %d %s", wrong, verdict))
	r.Note(fmt.Sprintf("Avg bus bandwidth    : %.4g", busBW/float64(results)))
	if wrong > 0 {
		return fmt.Errorf("%s gave %d wrong values", r.Rows[0].Operation, wrong)
	}
	return r.err
}

func (row Row) results() []Result {
	if row.InPlace == nil {
		return []Result{row.Result}
	}
	return []Result{row.Result, *row.InPlace}
}

func (r *Report) printJSON(row Row) {
	if row.InPlace != nil {
		row.Wrong += row.InPlace.Wrong // one field tells whether the row is right
	}
	line, err := json.Marshal(row)
	for _, field := range row.Extra {
		if err == nil {
			var value []byte
			value, err = json.Marshal(field.Value)
			line = fmt.Appendf(line[:len(line)-1], ",%q:%s}", field.Name, value)
		}
	}
	if err != nil {
		r.err = cmp.Or(r.err, err)
		return
	}
	r.printf("%s\n", line)
}

// A column is one cell of a row, under its heading.
type column struct {
	name, unit string
	width      int
	value      any
}

func (row Row) columns() []column {
	root := -1
	if row.Root != nil {
		root = *row.Root
	}
	columns := []column{
		{"size", "(B)", 11, row.Bytes}, {"count", "(elements)", 11, row.Count},
		{"type", "", 9, cmp.Or(row.Type, "none")}, {"redop", "", 6, cmp.Or(row.Op, "none")}, {"root", "", 5, root},
	}
	for _, r := range row.results() {
		columns = append(columns, column{"time", "(us)", 10, r.Time}, column{"algbw", "(GB/s)", 8, r.AlgBW},
			column{"busbw", "(GB/s)", 8, r.BusBW}, column{"#wrong", "", 7, r.Wrong})
	}
	if row.Operation == "copy" {
		columns = append(columns, column{"data", "", 10, row.Data})
	}
	for _, field := range row.Extra {
		width := max(len(field.Name)+1, 9)
		if _, ok := field.Value.(string); ok {
			width = max(width, 16)
		}
		columns = append(columns, column{field.Name, "", width, field.Value})
	}
	return columns
}

func (r *Report) printColumns(row Row) {
	var names, units, values strings.Builder
	for _, c := range row.columns() {
		if f, ok := c.value.(float64); ok {
			c.value = fmt.Sprintf("%.*f", decimals(f), f)
		}
		fmt.Fprintf(&names, " %*s", c.width-1, c.name)
		fmt.Fprintf(&units, " %*s", c.width-1, c.unit)
		fmt.Fprintf(&values, " %*v", c.width-1, c.value)
	}
	if len(r.Rows) == 0 {
		r.Note(row.Title())
		if row.InPlace != nil {
			r.printf("#\n#%67s%31s\n", "out-of-place", "in-place")
		}
		r.printf("#%s\n#%s\n", names.String(), strings.TrimRight(units.String(), " "))
	}
	r.printf(" %s\n", values.String())
}

func decimals(f float64) int {
	if math.Abs(f) >= 1000 {
		return 1
	}
	return 2
}

// Title describes the run that a row belongs to.
func (row Row) Title() string {
	ranks := "ranks"
	if row.Ranks == 1 {
		ranks = "rank"
	}
	title := fmt.Sprintf("tutti bench %s: %d %s, transport %s", row.Operation, row.Ranks, ranks, row.Transport)
	if row.Data != "" && row.Operation != "copy" { // which has rows of each kind
		title += fmt.Sprintf(", %s memory, %s data", row.Memory, row.Data)
	}
	return title
}

func (r *Report) printf(format string, args ...any) {
	_, err := fmt.Fprintf(r.Out, format, args...)
	r.err = cmp.Or(r.err, err)
}
