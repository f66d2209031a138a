package tutti_test

import (
	"os/exec"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/tutti/tutti"

// layers lists folders from the bottom up. A package may import its own layer and those below. It belongs
// to the longest entry that it lies in; "." is the root package.
var layers = [][]string{
	{"internal/after", "internal/list", "internal/elem", "internal/fault", "internal/machine", "internal/observe"},
	{"internal/buffer", "internal/plan", "internal/reduce"},
	{"internal/shared"},
	{"internal/transport", "internal/job"},
	{"internal/progress"},
	{"internal/p2p"},
	{"internal/coll"},
	{"internal/comm"},
	{"internal/gpu", "internal/elastic"},
	{"internal/remotegpu", "internal/gpu/gputest"},
	{"internal/devices"},
	{"."},
	{"internal/bridge"},
	{"cuda", "elastic", "kvstore", "internal/kv"},
	{"internal", "internal/kv/kvtest", "cmd", "bindings", "examples"},
}

func layerOf(folder string) (layer int) {
	longest := ""
	for i, entries := range layers {
		for _, entry := range entries {
			if len(entry) > len(longest) && strings.HasPrefix(folder+"/", entry+"/") {
				longest, layer = entry, i
			}
		}
	}
	return layer
}

func goList(t *testing.T, args ...string) []string {
	out, err := exec.Command("go", append([]string{"list"}, args...)...).Output()
	if err != nil {
		t.Fatal(err)
	}
	return strings.Split(strings.TrimSpace(string(out)), "\n")
}

func TestImportsPointDown(t *testing.T) {
	for _, line := range goList(t, "-f", `{{.ImportPath}} {{join .Imports " "}}`, "./...") {
		var folders []string
		for _, path := range strings.Fields(line) {
			if rest, ok := strings.CutPrefix(path, module); ok {
				folders = append(folders, strings.TrimPrefix("."+rest, "./"))
			}
		}
		from := folders[0]
		pure := from == "internal/plan" || from == "internal/reduce"
		for _, to := range folders[1:] {
			if layerOf(to) > layerOf(from) || pure && to != "internal/elem" {
				t.Errorf("%s imports %s", from, to)
			}
		}
	}
}

func TestRootPackageLinksLittle(t *testing.T) {
	allowed := []string{"", module, "golang.org/x/sys", "github.com/ebitengine/purego"}
	for _, name := range goList(t, "-deps", "-f", "{{with .Module}}{{.Path}}{{end}}", ".") {
		if !slices.Contains(allowed, name) {
			t.Errorf("the root package links %s", name)
		}
	}
}
