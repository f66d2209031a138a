package launch_test

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"strings"
	"syscall"
	"testing"

	"github.com/creack/pty"
	"golang.org/x/term"

	"github.com/tutti/tutti/internal/testenv"
)

// checkDebug sits at a terminal, and talks to rank 1 as one does to a debugger.
func checkDebug(t *testing.T, flags string) {
	keyboard, terminal, err := pty.Open()
	must(t, err)
	defer keyboard.Close()
	must(t, pty.Setsize(keyboard, &pty.Winsize{Rows: 31, Cols: 97}))
	before, err := term.GetState(int(keyboard.Fd()))
	must(t, err)

	r := script(t, flags+" --debug 1 --grace 1m", `if [ $RANK = 0 ]; then
			trap 'echo interrupted' INT; until [ -e fail ]; do sleep 0.05; done; echo "timeout $TUTTI_TIMEOUT"; exit 3
		fi
		trap 'echo break; broken=1' INT; stty size; printf '(debug) ' >/dev/tty; read command; echo "got $command"
		until [ "$broken" ]; do sleep 0.05; done; touch fail; read command; echo "still here"`)
	r.Stdin, r.Stdout, r.Stderr = terminal, terminal, terminal
	r.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	must(t, r.Start())
	terminal.Close()

	var screen strings.Builder
	from := bufio.NewReader(keyboard)
	for _, step := range []struct{ see, press string }{
		{"31 97", ""}, {"(debug) ", "step\r"}, {"got step", "\x03"}, {"break", ""},
		{"[0] timeout off\r\n", ""}, {"the others go on", "quit\r"}, {"still here", ""},
	} {
		for !strings.Contains(screen.String(), step.see) {
			if _, err := io.CopyN(&screen, from, 1); err != nil {
				t.Fatalf("%q never came (%v); the screen has %q", step.see, err, &screen)
			}
		}
		_, err := io.WriteString(keyboard, step.press)
		must(t, err)
	}
	_, _ = io.Copy(&screen, from)
	if r.exits(3); strings.Contains(screen.String(), "interrupted") {
		t.Errorf("Ctrl-C reached rank 0: %q", &screen)
	}
	if after, err := term.GetState(int(keyboard.Fd())); err != nil || !reflect.DeepEqual(before, after) {
		t.Errorf("the terminal is left as %v (%v), and was %v", after, err, before)
	}
}

func TestGDBStopsAtNoSignalOfTuttis(t *testing.T) {
	if testing.Short() {
		t.Skip("starts gdb")
	}
	t.Parallel()
	// Rank 0 is killed in a call, so that rank 1 writes to sockets whose other end has gone.
	for _, transport := range []string{"shm", "tcp"} {
		r := script(t, "-n 2 --unmarked --keep-going -x TUTTI_TIMEOUT=20s -x TUTTI_TRANSPORT="+transport, fmt.Sprintf(
			`[ $RANK = 0 ] || exec %s -nx -batch -readnever -iex 'set auto-load off' -ex run --args %s forever; echo $$ >pid; exec %[2]s forever`,
			testenv.Program(t, "gdb"), sumProgram(t))).start()
		for seen := 0; seen < 2; {
			if strings.HasPrefix(r.read(1)[0], "rank ") {
				seen++
			}
		}
		pid, err := os.ReadFile(filepath.Join(r.Dir, "pid"))
		must(t, err)
		must(t, exec.Command("kill", "-9", strings.TrimSpace(string(pid))).Run())
		if out := r.exits(0, "exited; call Shrink").stdout.String(); !strings.Contains(out, "exited with code 01") {
			t.Errorf("over %s, gdb printed:\n%s", transport, out)
		}
	}
}

func TestDebugGivesARankTheTerminal(t *testing.T) { checkDebug(t, "-n 2") }

func TestDebugWithoutATerminalGivesARankTheInput(t *testing.T) {
	r := tutti(t, "-n 2 --debug 1", "cat")
	r.Stdin = strings.NewReader("continue\n")
	r.exits(0).prints("continue")
}
