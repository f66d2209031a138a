package slurm

import (
	"fmt"
	"strings"
	"testing"
)

func TestNodes(t *testing.T) {
	for list, want := range map[string]string{
		"node7": "node7", "a,b": "a b", "gpu[08-11]": "gpu08 gpu09 gpu10 gpu11", "gpu[3,5-6],login": "gpu3 gpu5 gpu6 login",
		"rack[1-2]-n[007,20]": "rack1-n007 rack1-n20 rack2-n007 rack2-n20", "n[9-10].example.org": "n9.example.org n10.example.org",
		"x[1-2][3-4]-ib": "x13-ib x14-ib x23-ib x24-ib", "10.0.0.[1-2]": "10.0.0.1 10.0.0.2", "n[1-99999999999999999999]": "",
		"": "", "n[": "", "n[]": "", "n[1-]": "", "n[a-b]": "", "n[[1]]": "", ",a": "", "a b": "",
	} {
		if got, err := Nodes(list); strings.Join(got, " ") != want || (err != nil) != (want == "") {
			t.Errorf("%q is %q (%v), want %q", list, got, err, want)
		}
	}
}

func TestCounts(t *testing.T) {
	for list, want := range map[string]string{
		"4(x2),3": "[4 4 3]", "1,2,3": "[1 2 3]", "2(x3)": "[2 2 2]", "2(x4)": "[]", "2": "[]", "": "[]", "1,2,-3": "[]", "2(x)": "[]",
	} {
		if got, err := Counts(list, 3); fmt.Sprint(got) != want || (err != nil) != (want == "[]") {
			t.Errorf("%q is %v (%v), want %s", list, got, err, want)
		}
	}
}
