//go:build linux

package api

import (
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/testenv"
)

var (
	commandLine = regexp.MustCompile(`(?m)^  ([a-z]+(?: [a-z]+)*)  `)
	flagLine    = regexp.MustCompile(`(?m)^ {2,6}(-\w, )?(--[\w-]+)(=|  |\[|$)`)
	variable    = regexp.MustCompile(`"(TUTTI_[A-Z0-9_]+)"`)
)

// commandAPI reads the commands and their flags from the help texts.
func commandAPI(t *testing.T, program string) (api list) {
	_, commands, _ := strings.Cut(output(t, "", program, "--help"), "Commands:")
	for _, command := range commandLine.FindAllStringSubmatch(commands, -1) {
		api.addf("tutti %s", command[1])
		help := output(t, "", slices.Concat([]string{program}, strings.Fields(command[1]), []string{"--help"})...)
		for _, flag := range flagLine.FindAllStringSubmatch(help, -1) {
			short, long := strings.TrimSuffix(flag[1], ", "), flag[2]+strings.Trim(flag[3], " ")
			if long == "--help" {
				continue
			}
			if api.addf("tutti %s %s", command[1], long); short != "" {
				api.addf("tutti %s %s as %s", command[1], long, short)
			}
		}
	}
	return api
}

// variableAPI lists the variables that package job knows. It warns of all others.
func variableAPI(t *testing.T, root string) (api list) {
	for _, path := range must(filepath.Glob(root + "/internal/job/*.go")) {
		if !strings.HasSuffix(path, "_test.go") {
			for _, name := range variable.FindAllStringSubmatch(read(t, path), -1) {
				api.addf("variable %s", name[1])
			}
		}
	}
	slices.Sort(api)
	return slices.Compact(api)
}

func TestSettingsPageHasEachVariable(t *testing.T) {
	var page list
	for _, row := range regexp.MustCompile("(?m)^\\| `(TUTTI_[A-Z0-9_]+)`").FindAllStringSubmatch(read(t, testenv.Path(t, "docs/reference/settings.md")), -1) {
		page.addf("variable %s", row[1])
	}
	known := variableAPI(t, testenv.Path(t, "."))
	if differ := without(known, page) + without(page, known); differ != "" {
		t.Errorf("only one of docs/reference/settings.md and package job has:%s", differ)
	}
}
