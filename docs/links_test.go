package docs

import (
	"fmt"
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var (
	fenced  = regexp.MustCompile("(?ms)^ *```.*?^ *```$")
	inline  = regexp.MustCompile("`[^`]*`")
	link    = regexp.MustCompile(`\]\(([^)\s]+)\)`)
	heading = regexp.MustCompile(`(?m)^#+ (.*)`)
	dropped = regexp.MustCompile(`[^\pL\pN_ -]`)
)

// pages returns the text of each page, without its code blocks.
func pages(t *testing.T, tree fs.FS) map[string]string {
	all := map[string]string{}
	for _, pattern := range []string{"*.md", "docs/*.md", "docs/*/*.md", "examples/*/*.md", "bindings/*/*.md"} {
		names, _ := fs.Glob(tree, pattern)
		for _, name := range names {
			text, err := fs.ReadFile(tree, name)
			if err != nil {
				t.Fatal(err)
			}
			all[name] = fenced.ReplaceAllString(string(text), "")
		}
	}
	return all
}

// anchors returns the names that GitHub gives to a page's headings.
func anchors(text string) (names []string) {
	seen := map[string]int{}
	for _, m := range heading.FindAllStringSubmatch(text, -1) {
		name := strings.ReplaceAll(dropped.ReplaceAllString(strings.ToLower(m[1]), ""), " ", "-")
		if seen[name]++; seen[name] > 1 {
			name = fmt.Sprint(name, "-", seen[name]-1)
		}
		names = append(names, name)
	}
	return names
}

func TestLinksResolve(t *testing.T) {
	tree := os.DirFS("..")
	all := pages(t, tree)
	for name, text := range all {
		for _, m := range link.FindAllStringSubmatch(inline.ReplaceAllString(text, ""), -1) {
			if strings.Contains(m[1], "://") {
				continue
			}
			file, anchor, _ := strings.Cut(m[1], "#")
			target := name
			if file != "" {
				target = path.Join(path.Dir(name), file)
			}
			if _, err := fs.Stat(tree, target); err != nil {
				t.Errorf("%s links to %s, which does not exist", name, m[1])
			} else if anchor != "" && !slices.Contains(anchors(all[target]), anchor) {
				t.Errorf("%s links to %s, but that page has only %q", name, m[1], anchors(all[target]))
			}
		}
	}
}

func TestREADMEListsEveryPage(t *testing.T) {
	all := pages(t, os.DirFS(".."))
	_, table, found := strings.Cut(all["README.md"], "\n## Docs\n")
	if !found {
		t.Fatal("the README has no table of the docs")
	}
	for name := range all {
		if strings.HasPrefix(name, "docs/") && !strings.Contains(table, "("+name+")") {
			t.Errorf("the README's table lacks %s", name)
		}
	}
}
