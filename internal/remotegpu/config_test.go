package remotegpu

import (
	"strings"
	"testing"
)

func TestParseAddr(t *testing.T) {
	for addr, want := range map[string]string{
		"c:7171": "c:7171", "c": "c:7070", "10.0.0.3": "10.0.0.3:7070", "fd00::1": "[fd00::1]:7070", "[fd00::1]": "[fd00::1]:7070", "[::1]:9": "[::1]:9",
		"": "", ":7070": "", "c:": "", "c:0": "", "c:65536": "", "c:gpu": "", "tcp://c:7070": "", "a,b": "", "a:1,b:2": "",
	} {
		if got, err := ParseAddr(addr); got != want || (err != nil) != (want == "") {
			t.Errorf("%q: got %q and %v, want %q", addr, got, err, want)
		}
	}
}

func TestWhichProcessesAreOneJob(t *testing.T) {
	t.Setenv("HOME", t.TempDir())
	name := func(env string) (name string) {
		t.Run("", func(t *testing.T) {
			for _, entry := range strings.Fields(env) {
				variable, value, _ := strings.Cut(entry, "=")
				t.Setenv(variable, value)
			}
			name = jobName()
		})
		return name
	}
	const run, mpi = "WORLD_SIZE=2 TUTTI_ADDR=a:1 TUTTI_TOKEN=x RANK=", "OMPI_COMM_WORLD_SIZE=2 PMIX_NAMESPACE=one OMPI_COMM_WORLD_RANK="
	const spread = "WORLD_SIZE=2 TUTTI_ADDR=a:1 RANK="
	stranger := " HOME=" + t.TempDir()
	for _, c := range []struct {
		a, b string
		same bool
	}{
		{"", "", false},
		{"TUTTI_GPU_JOB=x", "TUTTI_GPU_JOB=x", true},
		{"TUTTI_GPU_JOB=x", "TUTTI_GPU_JOB=y", false},
		{run + "0", run + "1", true},
		{run + "0", run + "1 TUTTI_TOKEN=y", false},
		{run + "0", run + "0 TUTTI_RESTART=1", false},
		{mpi + "0", mpi + "1", true},
		{mpi + "0", mpi + "1 PMIX_NAMESPACE=two", false},
		{spread + "0", spread + "1", true},
		{spread + "0", spread + "1" + stranger, false},
		{spread + "0 TUTTI_GPU_JOB=x", spread + "1 TUTTI_GPU_JOB=x" + stranger, true},
		{run + "0", run + "1" + stranger, true},
	} {
		if same := name(c.a) == name(c.b); same != c.same {
			t.Errorf("%q and %q are one job: %v", c.a, c.b, same)
		}
	}
}
