package main

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/creack/pty"

	"github.com/tutti/tutti/internal/testenv"
)

// completions holds a line as it is typed, and as a tab leaves it.
var completions = [][2]string{
	{"tutti ben", "tutti bench"},
	{"tutti compl", "tutti completion"}, // and not the hidden command
	{"tutti completion z", "tutti completion zsh"},
	{"tutti kv exp", "tutti kv export"},
	{"tutti kv export che", "tutti kv export checkpoint.file"},
	{"tutti bench -n 4 --json all_r", "tutti bench -n 4 --json all_reduce"},
	{"tutti bench reduce -d bf", "tutti bench reduce -d bfloat16"},
	{"tutti bench reduce --memory al", "tutti bench reduce --memory alloc"},
	{"tutti plan reduce -o av", "tutti plan reduce -o avg"},
	{"tutti plan barrier --algorithm dis", "tutti plan barrier --algorithm dissemination"},
	{"tutti run --ela", "tutti run --elastic"},
	{"tutti run --hosts=a:4,b:4 --keep", "tutti run --hosts=a:4,b:4 --keep-going"},
	{"tutti run --hostfile che", "tutti run --hostfile checkpoint.file"},
	{"tutti run --hostfile=che", "tutti run --hostfile=checkpoint.file"},
	{"tutti run -n 2 -- my-tr", "tutti run -n 2 -- my-training"},
	{"tutti run my-training --keep", "tutti run my-training --keep"},
	{"tutti run -- my-training che", "tutti run -- my-training checkpoint.file"},
}

// shell returns a command that runs in a folder with a file and a program to complete.
func shell(t *testing.T, name string, args ...string) *exec.Cmd {
	if testing.Short() {
		t.Skip("starts shells")
	}
	home, bin := t.TempDir(), t.TempDir()
	for _, path := range []string{home + "/checkpoint.file", bin + "/my-training"} {
		if err := os.WriteFile(path, nil, 0o777); err != nil {
			t.Fatal(err)
		}
	}
	cmd := exec.CommandContext(t.Context(), testenv.Program(t, name), args...)
	cmd.Dir = home
	cmd.Env = []string{
		"HOME=" + home, "TERM=dumb", "PS1=ready>", "PATH=" + filepath.Dir(testenv.Build(t, "cmd/tutti")) + ":" + bin + ":/usr/bin:/bin",
	}
	return cmd
}

func TestCompletionAtATerminal(t *testing.T) {
	for name, c := range map[string]struct{ flags, setup string }{
		"bash":          {"bash --norc", "source <(tutti completion bash)"},
		"zsh":           {"zsh -f", "bindkey -e; autoload compinit; compinit -u -D; source <(tutti completion zsh)"},
		"zsh, by fpath": {"zsh -f", "bindkey -e; tutti completion zsh >_tutti; fpath+=$PWD; autoload compinit; compinit -u -D"},
	} {
		t.Run(name, func(t *testing.T) {
			argv := strings.Fields(c.flags)
			cmd := shell(t, argv[0], argv[1:]...)
			terminal, err := pty.StartWithSize(cmd, &pty.Winsize{Rows: 24, Cols: 500})
			if err != nil {
				t.Fatal(err)
			}
			t.Cleanup(func() { _, _ = terminal.Close(), cmd.Wait() }) // the test's context has killed it
			defer time.AfterFunc(time.Minute, func() { _ = cmd.Process.Kill() }).Stop()
			// enter types keys, and returns all that comes up to the next prompt.
			enter := func(keys string) (screen []byte) {
				fmt.Fprint(terminal, keys)
				for buf := make([]byte, 4096); !bytes.Contains(screen, []byte("\nready>")) && keys != "" || !bytes.Contains(screen, []byte("ready>")); {
					n, err := terminal.Read(buf)
					if screen = append(screen, buf[:n]...); err != nil {
						t.Fatalf("after %q: %v\n%q", keys, err, screen)
					}
				}
				return screen
			}
			enter("")
			enter("unsetopt prompt_cr 2>/dev/null; " + c.setup + "\n")
			for _, c := range completions {
				screen := enter(c[0] + "\t\x01echo got \n") // Ctrl-A goes to the start of the line
				if got := regexp.MustCompile(`\ngot (.*)\r`).FindSubmatch(screen); got == nil || string(got[1]) != c[1] {
					t.Errorf("%q should become %q: %q", c[0], c[1], screen)
				}
			}
		})
	}
}

func TestCompletionInFish(t *testing.T) {
	for _, c := range completions {
		out, err := shell(t, "fish", "--no-config", "-c", "tutti completion fish | source; complete -C $argv[1]", c[0]).CombinedOutput()
		got, _, _ := strings.Cut(strings.TrimSpace(string(out)), "\t")
		want := c[1][strings.LastIndex(c[1], " ")+1:]
		if c[0] == c[1] {
			want = ""
		}
		if err != nil || got != want || bytes.Count(out, []byte("\n")) > 1 {
			t.Errorf("%q: want %q, got %v: %s", c[0], want, err, out)
		}
	}
}
