package explain

import (
	"bytes"
	"encoding/xml"
	"flag"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/plan"
)

var update = flag.Bool("update", false, "rewrite the files in testdata")

func question(operation string, ranks, hosts, bytes int) Question {
	return Question{Operation: operation, Ranks: ranks, Hosts: hosts, Bytes: bytes, Type: "float32", Op: "sum", Network: "tcp"}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func call(t *testing.T, q Question) *Call {
	t.Helper()
	c, err := q.Call()
	must(t, err)
	return c
}

func golden(t *testing.T, path string, got []byte) {
	t.Helper()
	if *update {
		must(t, os.WriteFile(path, got, 0o666))
	}
	want, err := os.ReadFile(path)
	must(t, err)
	if !bytes.Equal(got, want) {
		t.Errorf("%s has changed; rerun with -update, and read the difference", path)
	}
}

// Each file shows two ranks' steps in each algorithm of an operation.
func TestGoldenPlans(t *testing.T) {
	for operation := plan.Barrier; operation <= plan.Scatter; operation++ {
		var text bytes.Buffer
		q := question(OperationName(operation), 5, 3, 320)
		q.Type, q.Root = "bfloat16", 1
		for _, e := range plan.Estimates(call(t, q).job.Request, call(t, q).job.Layout, plan.Policy{}) {
			q.Algorithm = string(e.Algorithm)
			c := call(t, q)
			fmt.Fprintf(&text, "# %v: %s\n", c, e.Algorithm)
			must(t, c.Verify())
			must(t, c.Steps(&text, 1))
			must(t, c.Steps(&text, 2))
			fmt.Fprintln(&text)
			q.Algorithm = ""
		}
		golden(t, "testdata/"+OperationName(operation)+".txt", text.Bytes())
	}
}

func TestGoldenPipelines(t *testing.T) {
	var text bytes.Buffer
	for _, c := range []struct {
		Question
		algorithm string
	}{
		{question("all_reduce", 2, 1, 768<<10), "two-shot"},
		{question("all_reduce", 2, 1, 384<<10), "one-shot"},
		{question("all_reduce", 3, 3, 768<<10), "ring"},
		{question("alltoall", 2, 1, 3<<20), "one-shot"},
	} {
		c.Algorithm, c.InPlace = c.algorithm, true
		fmt.Fprintf(&text, "# %v: %s, in place\n", call(t, c.Question), c.algorithm)
		must(t, call(t, c.Question).Steps(&text, 0))
		fmt.Fprintln(&text)
	}
	golden(t, "testdata/pipelines.txt", text.Bytes())
}

func TestGoldenTables(t *testing.T) {
	var text bytes.Buffer
	for _, q := range []Question{
		question("AllReduce", 8, 4, 16<<20), question("broadcast", 3, 1, 100<<20), question("all-gather", 1, 1, 3),
	} {
		must(t, call(t, q).Table(&text))
		fmt.Fprintln(&text)
	}
	golden(t, "testdata/tables.txt", text.Bytes())
}

func TestTheManualsPictureIsCurrent(t *testing.T) {
	picture, err := call(t, question("all_reduce", 8, 4, 8<<10)).SVG()
	must(t, err)
	golden(t, "../../../docs/images/plan.svg", picture)
}

func TestPictureHasAnArrowForEachMessage(t *testing.T) {
	for _, c := range []struct{ ranks, hosts, near, far int }{{1, 1, 0, 0}, {8, 4, 8, 8}, {64, 64, 0, 32*6 + 32}} {
		q := question("all_reduce", c.ranks, c.hosts, 8)
		if c.hosts == 4 {
			q.Algorithm = "two-level-recursive-doubling"
		}
		text, err := call(t, q).SVG()
		must(t, err)
		var picture struct {
			Lines []struct {
				Class string `xml:"class,attr"`
			} `xml:"line"`
		}
		must(t, xml.Unmarshal(text, &picture))
		arrows := map[string]int{}
		for _, line := range picture.Lines {
			arrows[line.Class]++
		}
		if arrows["near"] != c.near || arrows["far"] != c.far || bytes.Contains(text, []byte("NaN")) {
			t.Errorf("%+v: got the arrows %v", c, arrows)
		}
	}
}

func TestBadQuestionsAreRefused(t *testing.T) {
	for want, spoil := range map[string]func(*Question){
		"-n is 0":                          func(q *Question) { q.Ranks = 0 },
		"from 1 to 16384":                  func(q *Question) { q.Ranks = 16385 },
		"--hosts is 5":                     func(q *Question) { q.Hosts = 5 },
		"--root is -1":                     func(q *Question) { q.Root = -1 },
		"use one of barrier, broadcast":    func(q *Question) { q.Operation = "sendrecv" },
		"use one of int8, uint8":           func(q *Question) { q.Type = "float" },
		"use one of tcp, rdma":             func(q *Question) { q.Network = "shm" },
		"Avg is not defined on bool":       func(q *Question) { q.Type, q.Op = "bool", "avg" },
		`unknown algorithm "star"`:         func(q *Question) { q.Algorithm = "star" },
		"ring does not apply to this call": func(q *Question) { q.Algorithm, q.Reproducible = "ring", true },
		"lower --bytes":                    func(q *Question) { q.Operation, q.Bytes = "reduce_scatter", 1<<40 },
	} {
		q := question("all_reduce", 4, 2, 1024)
		spoil(&q)
		if _, err := q.Call(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}
