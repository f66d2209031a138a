// Package manual lets a test run the commands and examples of a page of the manual.
package manual

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/testenv"
)

// A block is a fenced code block of a page.
type block struct{ language, text string }

var (
	fenced   = regexp.MustCompile("(?ms)^```(\\w*)\n(.*?)^```$")
	fileName = regexp.MustCompile(`^(?://|#) (\w+\.\w+)\n`)
)

// A Shell runs a script in bash, which stops at the first error, and returns all that it prints. It ends the test if
// the script fails.
type Shell func(script string) string

func readPage(t *testing.T, page string) (all []block) {
	text, err := os.ReadFile(testenv.Path(t, page))
	if err != nil {
		t.Fatal(err)
	}
	for _, m := range fenced.FindAllStringSubmatch(string(text), -1) {
		all = append(all, block{language: m[1], text: m[2]})
	}
	return all
}

// Blocks returns the text of a page's blocks, by their language.
func Blocks(t *testing.T, page string) map[string][]string {
	found := map[string][]string{}
	for _, b := range readPage(t, page) {
		found[b.language] = append(found[b.language], b.text)
	}
	return found
}

// Follow does what a page says, from top to bottom, with one call of sh for each block.
//
// A block that opens with a file's name in a comment is saved, sh is run, console is replayed, and text is only read.
func Follow(t *testing.T, page string, sh Shell) {
	t.Helper()
	for _, b := range readPage(t, page) {
		switch name := fileName.FindStringSubmatch(b.text); {
		case b.language == "text":
		case name != nil:
			sh("cat >" + name[1] + " <<'END OF FILE'\n" + b.text + "END OF FILE")
		case b.language == "sh":
			sh(b.text)
		case b.language == "console":
			Replay(t, b.text, sh)
		default:
			t.Errorf("%s has a block that is neither a command nor a file with its name:\n%s", page, b.text)
		}
	}
}

// Replay runs the lines of a transcript that begin with "$ ". Each other line must be printed, in any order, since
// ranks do not take turns. In those lines, "..." stands for any text.
func Replay(t *testing.T, transcript string, sh Shell) {
	t.Helper()
	var script string
	var want []string
	for line := range strings.Lines(transcript) {
		if command, ok := strings.CutPrefix(line, "$ "); ok {
			script += command
		} else if line = strings.TrimSuffix(line, "\n"); line != "..." && line != "" {
			want = append(want, line)
		}
	}
	if len(want) == 0 {
		t.Fatalf("the manual does not say what this prints:\n%s", transcript)
	}
	out := sh(script)
	for _, line := range want {
		if !regexp.MustCompile(strings.ReplaceAll(regexp.QuoteMeta(line), `\.\.\.`, ".*")).MatchString(out) {
			t.Errorf("%q is missing from the output of\n%s\n%s", line, script, out)
		}
	}
}
