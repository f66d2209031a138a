package docs

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// product returns the source of everything but the tests, with string literals that span lines joined.
func product(t *testing.T) string {
	var all strings.Builder
	tree := os.DirFS("..")
	err := fs.WalkDir(tree, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		} else if slices.Contains([]string{".git", "build", "testdata", "tests"}, entry.Name()) && entry.IsDir() {
			return fs.SkipDir
		} else if !slices.Contains([]string{".go", ".c", ".cpp", ".py"}, path.Ext(name)) || strings.HasSuffix(name, "_test.go") {
			return nil
		}
		text, err := fs.ReadFile(tree, name)
		all.Write(text)
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	return regexp.MustCompile(`" ?\+?\n\s*f?"`).ReplaceAllString(all.String(), "")
}

func TestTroubleshootingQuotesRealMessages(t *testing.T) {
	source := product(t)
	rows := regexp.MustCompile("(?m)^\\| (`.*?`) \\|").FindAllStringSubmatch(pages(t, os.DirFS(".."))["docs/troubleshooting.md"], -1)
	if len(rows) == 0 {
		t.Fatal("the page quotes no message")
	}
	for _, row := range rows {
		for _, message := range inline.FindAllString(row[1], -1) {
			pattern := strings.ReplaceAll(regexp.QuoteMeta(strings.Trim(message, "`… ")), "…", ".*")
			if !regexp.MustCompile(`"[^"\n]*` + pattern).MatchString(source) {
				t.Errorf("no source file has the message %s", message)
			}
		}
	}
}
