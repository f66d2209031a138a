package hostfile

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/tutti/tutti/internal/manual"
)

func show(hosts []Host) string {
	var words []string
	for _, h := range hosts {
		word := h.Name
		if h.User != "" {
			word = h.User + "@" + word
		}
		if h.Port != 0 {
			word += fmt.Sprint("#", h.Port)
		}
		if h.Counted {
			word += fmt.Sprint("*", h.Slots)
		}
		words = append(words, word)
	}
	return strings.Join(words, " ")
}

func TestTheManualsFile(t *testing.T) {
	hosts, err := parse([]byte(manual.Blocks(t, "docs/reference/command.md")["text"][0]))
	if want := "a*4 me@b*4 fd00::7*2 c d#2222*2 e*2 f*2 g*2 h*1"; err != nil || show(hosts) != want {
		t.Errorf("got %s, %v; want %s", show(hosts), err, want)
	}
}

func inUTF16(text string) string {
	var data []byte
	for _, unit := range utf16.Encode([]rune("\ufeff" + text)) {
		data = append(data, byte(unit), byte(unit>>8))
	}
	return string(data)
}

var good = []struct{ form, text, want string }{
	{"Open MPI", "a slots=4 max_slots=8\nb slots = 2 max-slots=2\nc max_slots=3\nd\n", "a*4 b*2 c*3 d"},
	{"Open MPI, a spared head node", "head slots=0\na count=2 username=me port=2222", "me@a#2222*2"},
	{"MPICH", "a:4\nb:2 binding=user:0,1 ifhn=b-ib\nc user=me\n", "a*4 b*2 me@c"},
	{"PBS", "a\na\nb\nA\nb\n", "a*2 b*1 A*1 b*1"},
	{"Open MPI, other comments", "// nodes\na slots=2 /* two\nb slots=9 */\n/* # */ c // d /*\ne", "a*2 c e"},
	{"SGE", "a.example 2 all.q@a.example UNDEFINED\nb 1 gpu.q@b 0,0:0,1\nb 2 all.q@b <NULL>\n", "a.example*2 b*3"},
	{"SGE, by address", "10.0.0.1 2 all.q@a UNDEFINED\n10.0.0.2 1 all.q@b 0,0:0,1\n", "10.0.0.1*2 10.0.0.2*1"},
	{"Torque's nodes", "a np=2 gpus=2 bigmem\nb:ts np=1\nc gpus=2 bigmem\nd NP=2 bigmem", "a*2 b*1 c d*2"},
	{"processors", "a cpu=2\nb cpus=3", "a*2 b*3"},
	{"LSF, with counts", "a 2 b 1\n", "a*2 b*1"},
	{"LSF, a name for each slot", "a a b\n", "a*2 b"},
	{"others' keywords", "a slots=2 type=A100\nb sockets=2 cores=8", "a*2 b"},
	{"containers of one machine", "a port=2201\na port=2202\nme@a", "a#2201 a#2202 me@a"},
	{"Torque", "a np=4\nb:ppn=2\n", "a*4 b*2"},
	{"columns", "a 4\nb\t2", "a*4 b*2"},
	{"commas", "a:4, b:2,\nc", "a*4 b*2 c"},
	{"repeated with slots", "a slots=2\nb:1\na:3", "a*2 b*1 a*3"},
	{"comments", "# nodes\n\n  a:2 # fast\n\t\nb#slow\n#c\n", "a*2 b"},
	{"Windows", "\ufeffa\tSlots=2\r\nb MAX_SLOTS=4  \r\n\r\n\x1a", "a*2 b*4"},
	{"old Mac", "a:1\rb:2\r", "a*1 b*2"},
	{"PowerShell", inUTF16("a slots=2\r\nb\r\n"), "a*2 b"},
	{"Latin-1 comment", "a:2 # caf\xe9\n", "a*2"},
	{"pasted from a page", "a\u00a0slots=2", "a*2"},
	{"users", "me@a:2\nme@corp.example@b", "me@a*2 me@corp.example@b"},
	{"IPv4", "10.0.0.1:4\n10.0.0.2 slots=1", "10.0.0.1*4 10.0.0.2*1"},
	{"IPv6", "[fd00::1]:4\nfd00::2\nme@[fd00::3]\nfd00::1:4 slots=2\nfe80::1%ib0\nfd00::1:a", "fd00::1*4 fd00::2 me@fd00::3 fd00::1:4*2 fe80::1%ib0 fd00::1:a"},
}

func TestFilesAsPeopleWriteThem(t *testing.T) {
	for _, c := range good {
		if hosts, err := parse([]byte(c.text)); err != nil || show(hosts) != c.want {
			t.Errorf("%s: got %q, %v; want %q", c.form, show(hosts), err, c.want)
		}
	}
}

var bad = map[string]string{
	"fd00::1:4":           "write [fd00::1]:4 or [fd00::1:4]",
	"a:4 slots=2":         "slots is both 2 and 4",
	"me@a user=you":       "user is both",
	"a slots=2 b":         "one host a line",
	"10.0.0.1 a":          "address and name",
	"a solts=4":           "did you mean slots?",
	"a /* b":              "not a host name",
	"a,4":                 "is a number",
	"a:":                  "not a number of slots",
	"a:2222":              "port=N",
	"a slots=-1":          "whole number",
	"a slots=2.5":         "whole number",
	"a slots=":            "whole number",
	"a slots=4 max_cpu=2": "more than its max_slots",
	"a sloths=4":          `"sloths" is unknown`,
	"a:2:3":               "too many colons",
	"node[1-4]":           "not expanded",
	"first:1024":          "limit is 1024",
	"-oProxyCommand=id":   "not a host name",
	"-x@a":                "not a user name",
	"@a":                  "not a user name",
	"a;id":                "not a host name",
	"$(id)":               "not a host name",
	"[fe80::1%$(id)]":     "too many colons",
	"me@":                 "not a host name",
}

func TestAmbiguousLinesAreNamed(t *testing.T) {
	for line, want := range bad {
		_, err := parse([]byte("first\r\n\r\n" + line + "\r\n"))
		if err == nil || !strings.Contains(err.Error(), want) || !strings.HasPrefix(err.Error(), fmt.Sprintf("line 3, %q", line)) {
			t.Errorf("%s: got %v, want line 3 and %q", line, err, want)
		}
	}
}

func TestWhatIsNoHostFile(t *testing.T) {
	for path, want := range map[string]string{"/dev/null": "no host", "/dev/zero": "larger than", "/": "cannot read"} {
		if _, err := Read(path); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", path, err, want)
		}
	}
}

func TestList(t *testing.T) {
	if hosts, err := ParseList("a:4, me@b,[::2]:2", "a"); err != nil || show(hosts) != "a*4 me@b ::2*2 a*1" {
		t.Errorf("got %q, %v", show(hosts), err)
	}
}

func TestAllocations(t *testing.T) {
	file := func(text string) string {
		path := filepath.Join(t.TempDir(), "nodes")
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		return path
	}
	for _, c := range []struct {
		env  []string
		want string
	}{
		{nil, ""},
		{[]string{"PBS_NODEFILE", file("a\na\nb\n")}, "a*2 b"},
		{[]string{"PE_HOSTFILE", file("a 2 all.q@a UNDEFINED\nb 1 all.q@b UNDEFINED\n")}, "a*2 b*1"},
		{[]string{"LSB_DJOB_HOSTFILE", file("a\nb\nb\n"), "LSB_MCPU_HOSTS", "a 1 b 2"}, "a b*2"},
		{[]string{"LSB_MCPU_HOSTS", "a 2 b 1 "}, "a*2 b*1"},
		{[]string{"SLURM_JOB_NODELIST", "10.0.0.[1-3]", "SLURM_TASKS_PER_NODE", "2(x2),1"}, "10.0.0.1*2 10.0.0.2*2 10.0.0.3*1"},
		{[]string{"SLURM_JOB_NODELIST", "10.0.0.2", "SLURM_JOB_NODELIST_HET_GROUP_0", "10.0.0.2", "SLURM_JOB_NODELIST_HET_GROUP_1", "10.0.0.1",
			"SLURM_TASKS_PER_NODE_HET_GROUP_1", "3"}, "10.0.0.2*1 10.0.0.1*3"},
		{[]string{"PBS_NODEFILE", "/no/such/file"}, "PBS_NODEFILE: cannot read"},
	} {
		t.Run("", func(t *testing.T) {
			for i := 0; i < len(c.env); i += 2 {
				t.Setenv(c.env[i], c.env[i+1])
			}
			if hosts, err := Allocation(t.Context()); show(hosts) != c.want && (err == nil || !strings.HasPrefix(err.Error(), c.want)) {
				t.Errorf("%q: got %q, %v; want %q", c.env, show(hosts), err, c.want)
			}
		})
	}
}

func FuzzParse(f *testing.F) {
	for _, c := range good {
		f.Add([]byte(c.text))
	}
	for line := range bad {
		f.Add([]byte(line))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		hosts, _ := parse(data)
		for _, h := range hosts {
			if h.Slots < 1 || h.Slots > MaxSlots || h.Name == "" || h.Name[0] == '-' || strings.HasPrefix(h.User, "-") ||
				strings.ContainsAny(h.Name+h.User, " \t\r\n'\"`$;&|<>()*?\\/") {
				t.Fatalf("accepted %+v", h)
			}
		}
	})
}
