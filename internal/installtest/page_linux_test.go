package installtest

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

// blocks returns the text of a page's blocks, by their language.
func blocks(t *testing.T, page string) map[string][]string {
	found := map[string][]string{}
	for _, b := range readPage(t, page) {
		found[b.language] = append(found[b.language], b.text)
	}
	return found
}

// follow does what a page says, from top to bottom. Each block has a shell of its own, which starts with setup.
//
// A block that opens with a file's name in a comment is saved, sh is run, console is replayed, and text is only read.
func (u *user) follow(page, setup string) {
	u.t.Helper()
	for _, b := range readPage(u.t, page) {
		switch name := fileName.FindStringSubmatch(b.text); {
		case b.language == "text":
		case name != nil:
			u.sh(setup+"\n"+`printf %s "$2" >"$1"`, name[1], b.text)
		case b.language == "sh":
			u.sh(setup + "\n" + b.text)
		case b.language == "console":
			u.replay(setup, b.text)
		default:
			u.t.Errorf("%s has a block that is neither a command nor a file with its name:\n%s", page, b.text)
		}
	}
}

// replay runs the lines of a transcript that begin with "$ ". Each other line must be printed, in any order, since
// ranks do not take turns. In those lines, "..." stands for any text.
func (u *user) replay(setup, transcript string) {
	u.t.Helper()
	script := setup + "\n"
	var want []string
	for line := range strings.Lines(transcript) {
		if command, ok := strings.CutPrefix(line, "$ "); ok {
			script += command
		} else if line = strings.TrimSuffix(line, "\n"); line != "..." && line != "" {
			want = append(want, line)
		}
	}
	if len(want) == 0 {
		u.t.Fatalf("the manual does not say what this prints:\n%s", transcript)
	}
	out := u.sh(script)
	for _, line := range want {
		if !regexp.MustCompile(strings.ReplaceAll(regexp.QuoteMeta(line), `\.\.\.`, ".*")).MatchString(out) {
			u.t.Errorf("%q is missing from the output of\n%s\n%s", line, script, out)
		}
	}
}
